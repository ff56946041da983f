// Projection with calibration that changes on every call.
#include "api/sampling.hpp"

using namespace fastbev::detail;

namespace {

constexpr const char *kFeatureAxes = "(B, cameras, C, h, w)", *kBevAxes = "(B, Z * C, Y, X)";

// Its map has one pixel until the features are known.
LiveSource source_of(const fastbev_live_plan* plan, const fastbev_tensor* batched, Inputs& inputs) {
  FASTBEV_NOT_NULL(plan);
  FASTBEV_REQUIRE(batched != nullptr, "a tensor is null");
  FASTBEV_REQUIRE(plan->overlap >= FASTBEV_OVERLAP_MEAN && plan->overlap <= FASTBEV_OVERLAP_LAST,
                  "overlap is %d, expected mean, first or last: blending needs a fixed plan",
                  plan->overlap);
  const Calibration calibration = checked_calibration(plan->calibration, batched->shape[0], inputs);
  const LiveSource source{calibration,
                          {calibration.cameras, 1, 1},
                          plan->overlap,
                          is_bilinear(plan->sampling),
                          checked_ground<float>(plan->grid, plan->calibration.footprint)};
  for (const float height : source.ground.heights) {
    FASTBEV_REQUIRE(height == 0 || calibration.placement != FASTBEV_PLACED_BY_HOMOGRAPHY,
                    "a homography serves height 0 only, not %g: give poses or projections", height);
  }
  return source;
}

CheckedTensor add_features(const fastbev_tensor* tensor, const char* name, LiveSource& source,
                           Inputs& inputs) {
  const CheckedTensor features = inputs.add(
      tensor, name, kFeatureAxes, {kAnySize, source.map.layers, kAnySize, kAnySize, kAnySize});
  source.map = {source.map.layers, int32_t(features->shape[3]), int32_t(features->shape[4])};
  return features;
}

CheckedTensor add_bev(const fastbev_tensor* tensor, const char* name, const CheckedTensor& features,
                      Extent grid, Inputs& inputs) {
  return inputs.add(
      tensor, name, kBevAxes,
      {features->shape[0], grid.layers * features->shape[2], grid.rows, grid.columns});
}

}  // namespace

fastbev_status fastbev_live_project(const fastbev_live_plan* plan, const fastbev_tensor* features,
                                    const fastbev_tensor* bev, fastbev_stream stream) {
  return guarded([&] {
    Inputs inputs;
    LiveSource source = source_of(plan, features, inputs);
    const CheckedTensor from = add_features(features, "features", source, inputs);
    const CheckedTensor to = add_bev(bev, "the output", from, source.ground.extent, inputs);
    inputs.require_output(to);
    run_gather(from, to, source.ground.extent, source, stream);
  });
}

fastbev_status fastbev_live_seen(const fastbev_live_plan* plan, const fastbev_tensor* seen,
                                 fastbev_stream stream) {
  return guarded([&] {
    Inputs inputs;
    const LiveSource source = source_of(plan, seen, inputs);
    const Extent grid = source.ground.extent;
    run_seen(inputs.output(seen, "seen", "(B, Z, Y, X)",
                           {kAnySize, grid.layers, grid.rows, grid.columns}),
             grid, source, stream);
  });
}

fastbev_status fastbev_live_project_backward(const fastbev_live_plan* plan,
                                             const fastbev_tensor* bev_gradient,
                                             const fastbev_tensor* feature_gradient,
                                             fastbev_workspace* workspace, fastbev_stream stream) {
  return guarded([&] {
    Inputs inputs;
    LiveSource source = source_of(plan, feature_gradient, inputs);
    const Extent grid = source.ground.extent;
    const CheckedTensor to = add_features(feature_gradient, "the feature gradient", source, inputs);
    const CheckedTensor from = add_bev(bev_gradient, "the BEV gradient", to, grid, inputs);
    inputs.require_output(to);
    run_spread(to, from, grid, source, inputs.workspace(workspace), stream);
  });
}

fastbev_status fastbev_live_calibration_backward(const fastbev_live_plan* plan,
                                                 const fastbev_tensor* features,
                                                 const fastbev_tensor* bev_gradient,
                                                 const fastbev_tensor* calibration_gradient,
                                                 fastbev_workspace* scratch,
                                                 fastbev_stream stream) {
  return guarded([&] {
    Inputs inputs;
    LiveSource source = source_of(plan, features, inputs);
    const Extent grid = source.ground.extent;
    const CheckedTensor maps = add_features(features, "features", source, inputs);
    const CheckedTensor bev = add_bev(bev_gradient, "the BEV gradient", maps, grid, inputs);
    const CheckedTensor result =
        inputs.output(calibration_gradient, "the calibration's gradient", "(B, cameras, 5, 4)",
                      {maps->shape[0], source.map.layers, 5, 4});
    maps.require_floating();
    result.require_dtype(FASTBEV_FLOAT32);
    const int64_t floats = 2 * grid.size() * source.map.layers;
    FASTBEV_REQUIRE(floats <= INT32_MAX, "cameras times cells is past the limit of 2^30");
    const Gather job = slope_job(gather_job(maps, source.map, bev, grid, source.bilinear));
    if (result.empty()) return;
    Workspace workspace = inputs.workspace(scratch);
    const SlopeJob slopes{job,
                          {workspace.take<float>(job.batch * floats),
                           FASTBEV_FLOAT32,
                           floats,
                           {int32_t(2 * grid.size()), 2 * grid.columns, 2, 1}},
                          {1, 1}};
    workspace.commit();
    FASTBEV_ON_DEVICE(inputs.device(), stream, Sampling<LiveSource>::find_slopes, slopes, source);
    FASTBEV_ON_DEVICE(inputs.device(), stream, sum_slopes, slopes, source, numbers<4>(result));
  });
}
