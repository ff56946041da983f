#include "api/sampling.hpp"

using namespace fastbev::detail;

namespace {

WarpSource source_of(const fastbev_motion* motion, const fastbev_tensor* batched, Inputs& inputs) {
  FASTBEV_NOT_NULL(motion);
  FASTBEV_REQUIRE(batched != nullptr, "a tensor is null");
  fastbev_grid grid = motion->grid;
  grid.height_count = 0;
  require_grid(grid);
  const CheckedTensor pose =
      inputs.add(&motion->now_from_before, "now_from_before", "(B, 3, 4)", {kAnySize, 3, 4});
  pose.require_dtype(FASTBEV_FLOAT32);
  pose.require_batch(batched->shape[0]);
  return {{},
          numbers<3>(pose),
          {1, grid.rows, grid.columns},
          float(grid.x0 + grid.cell / 2),
          float(grid.y0 + grid.cell / 2),
          float(grid.cell),
          is_bilinear(motion->sampling)};
}

std::pair<CheckedTensor, CheckedTensor> add_maps(const fastbev_tensor* input, const char* name,
                                                 const fastbev_tensor* output, Extent grid,
                                                 Inputs& inputs) {
  constexpr const char* kAxes = "(B, C, Y, X)";
  const CheckedTensor from =
      inputs.add(input, name, kAxes, {kAnySize, kAnySize, grid.rows, grid.columns});
  return {from, inputs.output(output, "the output", kAxes,
                              {from->shape[0], from->shape[1], grid.rows, grid.columns})};
}

}  // namespace

fastbev_status fastbev_warp(const fastbev_motion* motion, const fastbev_tensor* before,
                            const fastbev_tensor* now, fastbev_stream stream) {
  return guarded([&] {
    Inputs inputs;
    const WarpSource source = source_of(motion, before, inputs);
    const auto [from, to] = add_maps(before, "the BEV", now, source.map, inputs);
    run_gather(from, to, source.map, source, stream);
  });
}

fastbev_status fastbev_warp_seen(const fastbev_motion* motion, const fastbev_tensor* seen,
                                 fastbev_stream stream) {
  return guarded([&] {
    Inputs inputs;
    const WarpSource source = source_of(motion, seen, inputs);
    const Extent grid = source.map;
    run_seen(inputs.output(seen, "seen", "(B, 1, Y, X)", {kAnySize, 1, grid.rows, grid.columns}),
             grid, source, stream);
  });
}

fastbev_status fastbev_warp_backward(const fastbev_motion* motion,
                                     const fastbev_tensor* now_gradient,
                                     const fastbev_tensor* before_gradient,
                                     fastbev_workspace* workspace, fastbev_stream stream) {
  return guarded([&] {
    Inputs inputs;
    const WarpSource source = source_of(motion, now_gradient, inputs);
    const auto [from, to] =
        add_maps(now_gradient, "the BEV gradient", before_gradient, source.map, inputs);
    run_spread(to, from, source.map, source, inputs.workspace(workspace), stream);
  });
}
