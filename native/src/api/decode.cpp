#include "ops/decode/calls.hpp"

#include "ops/arguments.hpp"
#include "ops/decode/decode_cuda.hpp"

using namespace fastbev::detail;

namespace {

Numbers<2> add_sight(const fastbev_tensor* sight, int64_t rows, int64_t columns, Inputs& inputs) {
  if (!given(sight)) return {};
  const CheckedTensor added = inputs.add(sight, "sight", "(Y, X)", {rows, columns});
  added.require_dtype(FASTBEV_UINT8);
  return numbers<2>(added);
}

Decode settings_of(const fastbev_decoding& decoding) {
  fastbev_grid grid = decoding.grid;
  grid.height_count = 0;
  require_grid(grid);
  Decode job{};
  job.head = decoding.head;
  job.classes = decoding.classes;
  job.doubled = decoding.upsample != 0;
  job.min_score = decoding.min_score;
  job.x0 = float(grid.x0);
  job.y0 = float(grid.y0);
  job.cell = float(grid.cell);
  job.grid_rows = grid.rows;
  job.grid_columns = grid.columns;
  FASTBEV_REQUIRE(job.head >= FASTBEV_HEAD_SHARED_CENTRES && job.head <= FASTBEV_HEAD_QUERIES,
                  "unknown head %d", job.head);
  FASTBEV_REQUIRE(job.classes >= 1 && job.classes <= FASTBEV_MAX_CLASSES,
                  "the head has %d classes, expected 1 to %d", job.classes, FASTBEV_MAX_CLASSES);
  FASTBEV_REQUIRE(job.min_score >= 0 && job.min_score <= 1, "min_score is %g, expected 0 to 1",
                  job.min_score);
  FASTBEV_REQUIRE(!job.has_queries() || !job.doubled, "queries cannot be upsampled");
  return job;
}

void add_maps(const fastbev_tensor* maps, Decode& job, Inputs& inputs) {
  const int64_t channels = job.first_code() + kCodes;
  const CheckedTensor added =
      job.has_queries()
          ? inputs.add(maps, "maps", "(C, 1, Q)", {channels, 1, kAnySize})
          : inputs.add(maps, "maps", "(C, Y, X)", {channels, job.grid_rows, job.grid_columns});
  added.require_floating();
  FASTBEV_REQUIRE(!added.empty(), "maps has no queries");
  const int64_t rows = added->shape[1] << job.doubled, columns = added->shape[2] << job.doubled;
  FASTBEV_REQUIRE(rows * columns * job.classes <= FASTBEV_MAX_CELLS,
                  "maps has %" PRId64 " cells times classes, past the limit of %d",
                  rows * columns * job.classes, FASTBEV_MAX_CELLS);
  job.maps = numbers<3>(added);
  job.rows = int32_t(rows);
  job.columns = int32_t(columns);
}

void add_detections(const fastbev_detections& to, Decode& job, Inputs& inputs) {
  const auto output = [&](const fastbev_tensor& tensor, const char* name, const char* axes,
                          std::initializer_list<int64_t> shape, int32_t dtype) {
    const CheckedTensor added = inputs.output(&tensor, name, axes, shape);
    added.require_dtype(dtype);
    return numbers<2>(added);
  };
  job.boxes = output(to.boxes, "boxes", "(K, 9)", {kAnySize, FASTBEV_BOX_VALUES}, FASTBEV_FLOAT32);
  job.count = int32_t(to.boxes.shape[0]);
  FASTBEV_REQUIRE(job.count >= 1 && job.count <= FASTBEV_MAX_BOXES,
                  "there is room for %d boxes, expected 1 to %d", job.count, FASTBEV_MAX_BOXES);
  job.scores = output(to.scores, "scores", "(K)", {job.count}, FASTBEV_FLOAT32);
  job.labels = output(to.labels, "labels", "(K)", {job.count}, FASTBEV_INT32);
  job.summary = output(to.summary, "summary", "(2)", {2}, FASTBEV_INT32);
}

Decode decode_job(const fastbev_decoding& decoding, const fastbev_tensor* maps,
                  const fastbev_detections& detections, Inputs& inputs) {
  Decode job = settings_of(decoding);
  add_maps(maps, job, inputs);
  job.sight = add_sight(&decoding.sight, job.grid_rows, job.grid_columns, inputs);
  add_detections(detections, job, inputs);
  return job;
}

// With no channels if there is nothing to do.
ClassMap map_job(const fastbev_tensor* logits, const fastbev_tensor* sight,
                 const fastbev_tensor* classes, Inputs& inputs) {
  constexpr const char* kAxes = "(S, Y, X)";
  const CheckedTensor from = inputs.add(logits, "logits", kAxes, {kAnySize, kAnySize, kAnySize});
  from.require_floating();
  const int64_t channels = from->shape[0], rows = from->shape[1], columns = from->shape[2];
  const Numbers<2> seen = add_sight(sight, rows, columns, inputs);
  const CheckedTensor to = inputs.output(classes, "classes", kAxes, {channels, rows, columns});
  to.require_dtype(FASTBEV_UINT8);
  if (to.empty()) return {};
  FASTBEV_REQUIRE(channels * rows * columns <= INT32_MAX,
                  "logits has more than the limit of 2^31 - 1 elements");
  return {numbers<3>(from),  numbers<3>(to), seen,
          int32_t(channels), int32_t(rows),  int32_t(columns)};
}

}  // namespace

fastbev_status fastbev_decode(const fastbev_decoding* decoding, const fastbev_tensor* maps,
                              const fastbev_detections* detections, fastbev_workspace* workspace,
                              fastbev_stream stream) {
  return guarded([&] {
    FASTBEV_NOT_NULL(decoding);
    FASTBEV_NOT_NULL(detections);
    Inputs inputs;
    const Decode job = decode_job(*decoding, maps, *detections, inputs);
    Workspace scratch = inputs.workspace(workspace);
    FASTBEV_ON_DEVICE(inputs.device(), stream, decode, job, scratch);
  });
}

fastbev_status fastbev_class_map(const fastbev_tensor* logits, const fastbev_tensor* sight,
                                 const fastbev_tensor* classes, fastbev_stream stream) {
  return guarded([&] {
    Inputs inputs;
    const ClassMap job = map_job(logits, sight, classes, inputs);
    if (job.channels > 0) FASTBEV_ON_DEVICE(inputs.device(), stream, class_map, job);
  });
}

fastbev_status fastbev::detail::decode_frame(const fastbev_decoding& decoding,
                                             const fastbev_tensor& maps,
                                             const fastbev_detections& detections,
                                             const fastbev_tensor* logits,
                                             const fastbev_tensor& classes, int32_t* spoiled_map,
                                             fastbev_workspace* workspace, fastbev_stream stream) {
  return guarded([&] {
    Inputs inputs, map_inputs;
    const Decode job = decode_job(decoding, &maps, detections, inputs);
    ClassMap map =
        logits != nullptr ? map_job(logits, &decoding.sight, &classes, map_inputs) : ClassMap{};
    map.spoiled = spoiled_map;
    Workspace scratch = inputs.workspace(workspace);
    if (inputs.device() != FASTBEV_HOST) {
      FASTBEV_ON_CUDA(cuda::decode_frame({inputs.device(), stream}, job, map, scratch));
      return;
    }
    cpu::decode(job, scratch);
    if (map.channels > 0) cpu::class_map(map);
  });
}
