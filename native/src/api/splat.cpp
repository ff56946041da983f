#include "ops/arguments.hpp"
#include "ops/cuda/operators.hpp"

using namespace fastbev::detail;

namespace {

constexpr const char *kFeatureAxes = "(B, cameras, C, h, w)", *kDepthAxes = "(B, cameras, D, h, w)";

// The sizes that cells and a grid settle.
Splat shape_of(const CheckedTensor& cells, Extent grid) {
  cells.require_dtype(FASTBEV_INT32);
  Splat job{};
  job.cells = numbers<5>(cells);
  job.map = {int32_t(cells->shape[1]), int32_t(cells->shape[3]), int32_t(cells->shape[4])};
  job.grid = grid;
  job.depths = int32_t(cells->shape[2]);
  require_map_extent(job.map);
  require_grid_extent(grid);
  FASTBEV_REQUIRE(job.depths >= 1 && job.depths <= FASTBEV_MAX_DEPTHS,
                  "there are %d depths, expected 1 to the limit of %d", job.depths,
                  FASTBEV_MAX_DEPTHS);
  FASTBEV_REQUIRE(job.map.size() * job.depths <= FASTBEV_MAX_SAMPLES,
                  "there are %" PRId64 " points for each sample, past the limit of %d",
                  job.map.size() * job.depths, FASTBEV_MAX_SAMPLES);
  job.by_rows = Divisor(job.map.rows);
  job.by_columns = Divisor(job.map.columns);
  job.by_depths = Divisor(job.depths);
  job.by_grid_rows = Divisor(grid.rows);
  job.by_grid_columns = Divisor(grid.columns);
  return job;
}

Splat shape_of(const fastbev_splatting* splatting, const CheckedTensor& bev, Inputs& inputs) {
  FASTBEV_NOT_NULL(splatting);
  FASTBEV_REQUIRE((splatting->plan != nullptr) != given(&splatting->cells),
                  "give either a plan or cells");
  if (splatting->plan != nullptr) return splatting->plan->shape;
  const CheckedTensor cells = inputs.add(&splatting->cells, "cells", kDepthAxes,
                                         {kAnySize, kAnySize, kAnySize, kAnySize, kAnySize});
  cells.require_batch(bev->shape[0]);
  return shape_of(cells, {splatting->heights, int32_t(bev->shape[2]), int32_t(bev->shape[3])});
}

struct Splatting {
  Splatting(const fastbev_splatting* splatting, const fastbev_tensor* feature_side,
            const fastbev_tensor* depth_side, const fastbev_tensor* bev_side)
      : bev(inputs.add(bev_side, "the BEV", "(B, Z * C, Y, X)",
                       {kAnySize, kAnySize, kAnySize, kAnySize})),
        job(shape_of(splatting, bev, inputs)) {
    job.batch = int32_t(bev->shape[0]);
    const Extent map = job.map, grid = job.grid;
    const CheckedTensor features =
        inputs.add(feature_side, "features", kFeatureAxes,
                   {job.batch, map.layers, kAnySize, map.rows, map.columns});
    const CheckedTensor depth =
        inputs.add(depth_side, "depth", kDepthAxes,
                   {job.batch, map.layers, job.depths, map.rows, map.columns});
    job.channels = int32_t(features->shape[2]);
    CheckedTensor(bev_side, "the BEV", "(B, Z * C, Y, X)",
                  {job.batch, int64_t{grid.layers} * job.channels, grid.rows, grid.columns})
        .require_dtype(features->dtype);
    features.require_floating();
    features.require_rows(2);
    depth.require_float32_or(features->dtype);
    bev.require_rows(1);
    bev.require_narrow();
    job.features = numbers<5>(features);
    job.depth = numbers<5>(depth);
    job.bev = bev_maps(bev, grid.layers);
  }

  Inputs inputs;
  CheckedTensor bev;
  Splat job;
};

}  // namespace

fastbev_status fastbev_splat_plan_build(const fastbev_tensor* cells, int32_t heights, int32_t rows,
                                        int32_t columns, fastbev_splat_plan** plan) {
  return guarded([&] {
    FASTBEV_NOT_NULL(plan);
    *plan = nullptr;
    const CheckedTensor checked(cells, "cells", kDepthAxes,
                                {1, kAnySize, kAnySize, kAnySize, kAnySize});
    FASTBEV_REQUIRE(cells->device == FASTBEV_HOST, "a plan's cells must be on the host");
    *plan = new SplatPlan(shape_of(checked, {heights, rows, columns}));
  });
}

void fastbev_splat_plan_destroy(fastbev_splat_plan* plan) { delete plan; }

fastbev_status fastbev_splat(const fastbev_splatting* splatting, const fastbev_tensor* features,
                             const fastbev_tensor* depth, const fastbev_tensor* bev,
                             fastbev_workspace* scratch, fastbev_stream stream) {
  return guarded([&] {
    const Splatting call(splatting, features, depth, bev);
    call.inputs.require_output(call.bev);
    if (call.bev.empty()) return;
    Workspace workspace = call.inputs.workspace(scratch);
    FASTBEV_ON_DEVICE(bev->device, stream, splat, call.job, splatting->plan, workspace);
  });
}

bool fastbev::detail::splat_levels(const fastbev_splatting& splatting,
                                   const fastbev_tensor& features, const fastbev_tensor& depth,
                                   const fastbev_tensor& bev, SplatLevels levels,
                                   fastbev_stream stream) {
  const Splatting call(&splatting, &features, &depth, &bev);
  bool done = false;
  FASTBEV_ON_CUDA(
      done = splat_levels_by_tiles({bev.device, stream}, call.job, *splatting.plan, levels));
  return done;
}

fastbev_status fastbev_splat_backward(const fastbev_splatting* splatting,
                                      const fastbev_tensor* features, const fastbev_tensor* depth,
                                      const fastbev_tensor* bev_gradient,
                                      const fastbev_tensor* feature_gradient,
                                      const fastbev_tensor* depth_gradient, fastbev_stream stream) {
  return guarded([&] {
    Splatting call(splatting, features, depth, bev_gradient);
    const Splat& job = call.job;
    const Extent map = job.map;
    Numbers<5> by_features{}, by_depth{};
    if (given(feature_gradient)) {
      const CheckedTensor result =
          call.inputs.output(feature_gradient, "the feature gradient", kFeatureAxes,
                             {job.batch, map.layers, job.channels, map.rows, map.columns});
      result.require_dtype(features->dtype);
      result.require_rows(2);
      if (!result.empty()) by_features = numbers<5>(result);
    }
    if (given(depth_gradient)) {
      const CheckedTensor result =
          call.inputs.output(depth_gradient, "the depth gradient", kDepthAxes,
                             {job.batch, map.layers, job.depths, map.rows, map.columns});
      result.require_float32_or(features->dtype);
      by_depth = numbers<5>(result);
    }
    if (job.batch == 0) return;
    FASTBEV_ON_DEVICE(features->device, stream, splat_backward, job, splatting->plan, by_features,
                      by_depth);
  });
}
