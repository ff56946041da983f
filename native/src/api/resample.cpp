// Sampling at positions from a tensor.
#include "api/sampling.hpp"

using namespace fastbev::detail;

namespace {

struct Resampling {
  Resampling(const fastbev_positions* positions, const fastbev_tensor* map_side,
             const fastbev_tensor* grid_side)
      : xy(add_positions(positions)),
        maps(inputs.add(map_side, "the input", "(B, C, h, w)",
                        {xy->shape[0], kAnySize, kAnySize, kAnySize})),
        result(inputs.add(grid_side, "the output", "(B, C, Y, X)",
                          {xy->shape[0], maps->shape[1], xy->shape[1], xy->shape[2]})),
        grid(plane_extent(result)) {
    xy.require_float32_or(maps->dtype);
    FASTBEV_REQUIRE(grid.size() <= FASTBEV_MAX_CELLS,
                    "there are %" PRId64 " positions for each sample, past the limit of %d",
                    grid.size(), FASTBEV_MAX_CELLS);
    const Extent map = plane_extent(maps);
    const bool corners = positions->corners != 0;
    source = {{},
              numbers<4>(xy),
              map,
              {float(map.columns - corners) / 2, float(map.rows - corners) / 2},
              is_bilinear(positions->sampling),
              positions->border != 0,
              corners};
  }

  CheckedTensor add_positions(const fastbev_positions* positions) {
    FASTBEV_NOT_NULL(positions);
    return inputs.add(&positions->xy, "the positions", "(B, Y, X, 2)",
                      {kAnySize, kAnySize, kAnySize, 2});
  }

  Inputs inputs;
  CheckedTensor xy, maps, result;
  Extent grid;
  PositionSource source{};
};

}  // namespace

fastbev_status fastbev_resample(const fastbev_positions* positions, const fastbev_tensor* input,
                                const fastbev_tensor* output, fastbev_stream stream) {
  return guarded([&] {
    const Resampling call(positions, input, output);
    call.inputs.require_output(call.result);
    run_gather(call.maps, call.result, call.grid, call.source, stream);
  });
}

fastbev_status fastbev_resample_backward(const fastbev_positions* positions,
                                         const fastbev_tensor* output_gradient,
                                         const fastbev_tensor* input_gradient,
                                         fastbev_workspace* workspace, fastbev_stream stream) {
  return guarded([&] {
    const Resampling call(positions, input_gradient, output_gradient);
    call.inputs.require_output(call.maps);
    run_spread(call.maps, call.result, call.grid, call.source, call.inputs.workspace(workspace),
               stream);
  });
}

fastbev_status fastbev_resample_positions_backward(const fastbev_positions* positions,
                                                   const fastbev_tensor* input,
                                                   const fastbev_tensor* output_gradient,
                                                   const fastbev_tensor* xy_gradient,
                                                   fastbev_stream stream) {
  return guarded([&] {
    Resampling call(positions, input, output_gradient);
    const CheckedTensor result =
        call.inputs.output(xy_gradient, "the positions' gradient", "(B, Y, X, 2)",
                           {call.xy->shape[0], call.grid.rows, call.grid.columns, 2});
    call.maps.require_floating();
    result.require_dtype(FASTBEV_FLOAT32);
    const PositionSource& source = call.source;
    const Numbers<4> xy = numbers<4>(result);
    const SlopeJob job{
        slope_job(gather_job(call.maps, source.map, call.result, call.grid, source.bilinear)),
        {xy.data, xy.dtype, xy.batch, {0, xy.steps[0], xy.steps[1], xy.steps[2]}},
        source.scale};
    if (result.empty()) return;
    FASTBEV_ON_DEVICE(result->device, stream, Sampling<PositionSource>::find_slopes, job, source);
  });
}
