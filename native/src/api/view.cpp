#include "plan/view.hpp"

#include <algorithm>

#include "api/maps.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"

using namespace fastbev::detail;

namespace {

Image image_of(const CheckedTensor& tensor) {
  tensor.require_dtype(FASTBEV_UINT8);
  return {static_cast<uint8_t*>(tensor->data), step(tensor, 0), step(tensor, 1), step(tensor, 2),
          int32_t(tensor->shape[1])};
}

}  // namespace

fastbev_status fastbev_view_build(const fastbev_rig* rig, const fastbev_grid* grid,
                                  const fastbev_view_options* options, fastbev_view** view) {
  return guarded([&] {
    FASTBEV_NOT_NULL(view);
    *view = nullptr;
    FASTBEV_NOT_NULL(options);
    *view = build_view(rig, grid, *options).release();
  });
}

void fastbev_view_destroy(fastbev_view* view) { delete view; }

fastbev_status fastbev_view_render(const fastbev_view* view, const fastbev_tensor* images,
                                   int32_t image_count, const fastbev_tensor* picture,
                                   fastbev_stream stream) {
  return guarded([&] {
    FASTBEV_NOT_NULL(view);
    FASTBEV_NOT_NULL(images);
    FASTBEV_REQUIRE(image_count == int32_t(view->inputs.size()),
                    "got %d images, but the rig has %zu cameras", image_count, view->inputs.size());
    const Extent size = view->table->to;
    const CheckedTensor output(picture, "the picture", "(height, width, channels)",
                               {size.rows, size.columns, 3});
    output.require_writable();
    Render job{};
    job.picture = image_of(output);
    job.camera_count = image_count;
    job.rows = size.rows;
    std::copy_n(view->options.unseen_color, 3, job.unseen_color);
    for (int i = 0; i < image_count; ++i) {
      job.any_dropped |= images[i].data == nullptr;
      if (images[i].data == nullptr) continue;
      const View::Input& expected = view->inputs[i];
      const CheckedTensor image(images + i, expected.label.c_str(), "its calibration's size",
                                {expected.height, expected.width, 3});
      output.require_output_for(image);
      job.cameras[i] = image_of(image);
    }
    if (output->device == FASTBEV_HOST) return cpu::render(job, *view);
    FASTBEV_ON_CUDA(render({output->device, stream}, job, *view));
  });
}

fastbev_status fastbev_view_seen(const fastbev_view* view, uint64_t cameras, uint8_t* seen,
                                 size_t size) {
  return guarded([&] {
    FASTBEV_NOT_NULL(view);
    FASTBEV_NOT_NULL(seen);
    const Table& table = *view->table;
    FASTBEV_REQUIRE(size == size_t(table.to.size()),
                    "size is %zu, but the picture has %" PRId64 " pixels", size, table.to.size());
    const auto chosen = [&](const Sample& sample) {
      return (cameras >> table.packing.unpack(sample.pixel).layer & 1) != 0;
    };
    const auto samples = table.samples.begin();
    for (size_t i = 0; i < size; ++i) {
      seen[i] = std::any_of(samples + table.starts[i], samples + table.starts[i + 1], chosen);
    }
  });
}
