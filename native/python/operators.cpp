// The operators of fastbev_operators.h. Each takes a tuple for its description, then its tensors.
#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>

#include "fastbev_operators.h"
#include "scene.hpp"

namespace {

using Tensor = fastbev_tensor;
using Numbers = std::vector<double>;
using SplatPlan = Owned<fastbev_splat_plan, fastbev_splat_plan_destroy>;

// Placement, matrices, intrinsics, optics, masks, then image height, width and footprint.
using Calibration = std::tuple<int, Tensor, Tensor, Tensor, Tensor, std::array<double, 6>>;
using Live = std::tuple<Calibration, Numbers, int, int>;
using Motion = std::tuple<Tensor, Numbers, int>;
using Positions = std::tuple<Tensor, int, bool, bool>;
using Deformation = std::tuple<std::vector<std::array<int32_t, 3>>, Tensor, Tensor, Tensor, Tensor>;
using Splatting = std::tuple<nb::handle, Tensor, int>;
using Terms = std::tuple<Tensor, Tensor, Tensor, Tensor, bool>;

// x0, y0, cell, rows, columns, then the heights.
fastbev_grid grid_of(const Numbers& grid) {
  return {grid.at(0),
          grid.at(1),
          grid.at(2),
          int32_t(grid.at(3)),
          int32_t(grid.at(4)),
          grid.data() + 5,
          int32_t(grid.size() - 5)};
}

// z_min, z_max, then the depths.
fastbev_frustum frustum_of(const Numbers& frustum) {
  const double z_max = frustum.at(1);
  return {frustum.data() + 2, int32_t(frustum.size() - 2), frustum[0], z_max};
}

fastbev_calibration described(const Calibration& from) {
  const auto& [placement, matrices, intrinsics, optics, masks, n] = from;
  return {placement, matrices,      intrinsics,    optics,
          masks,     int32_t(n[0]), int32_t(n[1]), {n[2], n[3], n[4], n[5]}};
}

fastbev_live_plan described(const Live& from) {
  const auto& [calibration, grid, sampling, overlap] = from;
  return {described(calibration), grid_of(grid), sampling, overlap};
}

fastbev_motion described(const Motion& from) {
  const auto& [pose, grid, sampling] = from;
  return {pose, grid_of(grid), sampling};
}

fastbev_positions described(const Positions& from) {
  const auto& [xy, sampling, border, corners] = from;
  return {xy, sampling, border, corners};
}

fastbev_deformation described(const Deformation& from) {
  const auto& [levels, locations, weights, anchors, seen] = from;
  return {reinterpret_cast<const fastbev_level*>(levels.data()),
          int32_t(levels.size()),
          locations,
          weights,
          anchors,
          seen};
}

fastbev_splatting described(const Splatting& from) {
  const auto& [plan, cells, heights] = from;
  return {plan.is_none() ? nullptr : nb::cast<const SplatPlan&>(plan).handle, cells, heights};
}

fastbev_terms described(const Terms& from) {
  const auto& [sum_of, row_of, weight_of, weights, sorted] = from;
  return {sum_of, row_of, weight_of, weights, sorted};
}

// Binds function(description, tensors..., stream) as (description, (tensors...), stream).
template <class Description, size_t kTensors, class Function>
void bind(nb::module_& module, const char* name, Function function) {
  module.def(name, [function](const Description& from, const std::array<Tensor, kTensors>& tensors,
                              uintptr_t stream) {
    const auto description = described(from);
    std::apply(
        [&](const auto&... each) { call(function, &description, &each..., pointer(stream)); },
        tensors);
  });
}

// The same with a workspace. Returns 0, or the bytes that the workspace needs if it has too few.
template <class Description, size_t kTensors, class Function>
void bind_with_workspace(nb::module_& module, const char* name, Function function) {
  module.def(name, [function](const Description& from, const std::array<Tensor, kTensors>& tensors,
                              uintptr_t address, size_t size, uintptr_t stream) {
    const auto description = described(from);
    fastbev_workspace workspace{pointer(address), size};
    const nb::gil_scoped_release release;
    const fastbev_status status = std::apply(
        [&](const auto&... each) {
          return function(&description, &each..., &workspace, pointer(stream));
        },
        tensors);
    if (status == FASTBEV_SHORT_WORKSPACE) return workspace.size;
    check(status);
    return size_t{0};
  });
}

void bind_geometry(nb::module_& module) {
  module.def("optics", [](nb::handle rig, nb::handle grid) {
    const Scene scene(rig, grid);
    std::vector<std::array<float, FASTBEV_OPTICS>> optics(scene.rig.camera_count);
    for (size_t i = 0; i < optics.size(); ++i)
      check(fastbev_camera_optics(scene.rig.cameras + i, optics[i].data()));
    return optics;
  });
  module.def("rig_cells", [](nb::handle rig, nb::handle grid, const Numbers& depths, Tensor cells) {
    const Scene scene(rig, grid);
    const fastbev_frustum frustum = frustum_of(depths);
    call(fastbev_rig_cells, &scene.rig, &scene.grid, &frustum, &cells);
  });
  module.def("live_cells", [](const Calibration& cameras, const Numbers& ground,
                              const Numbers& depths, Tensor cells, uintptr_t stream) {
    const fastbev_calibration calibration = described(cameras);
    const fastbev_grid grid = grid_of(ground);
    const fastbev_frustum frustum = frustum_of(depths);
    call(fastbev_live_cells, &calibration, &grid, &frustum, &cells, pointer(stream));
  });
  nb::class_<SplatPlan>(module, "SplatPlan", nb::is_weak_referenceable())
      .def_static("build", [](Tensor cells, int heights, int rows, int columns) {
        return make<SplatPlan>(fastbev_splat_plan_build, &cells, heights, rows, columns);
      });
}

}  // namespace

void bind_operators(nb::module_& module) {
  bind_geometry(module);
  bind<Live, 2>(module, "live_project", fastbev_live_project);
  bind<Live, 1>(module, "live_seen", fastbev_live_seen);
  bind_with_workspace<Live, 2>(module, "live_project_backward", fastbev_live_project_backward);
  bind_with_workspace<Live, 3>(module, "live_calibration_backward",
                               fastbev_live_calibration_backward);
  bind<Motion, 2>(module, "warp", fastbev_warp);
  bind<Motion, 1>(module, "warp_seen", fastbev_warp_seen);
  bind_with_workspace<Motion, 2>(module, "warp_backward", fastbev_warp_backward);
  bind<Positions, 2>(module, "resample", fastbev_resample);
  bind_with_workspace<Positions, 2>(module, "resample_backward", fastbev_resample_backward);
  bind<Positions, 3>(module, "resample_positions_backward", fastbev_resample_positions_backward);
  bind<Deformation, 2>(module, "deform", fastbev_deform);
  bind_with_workspace<Deformation, 2>(module, "deform_backward", fastbev_deform_backward);
  bind<Deformation, 4>(module, "deform_points_backward", fastbev_deform_points_backward);
  bind_with_workspace<Splatting, 3>(module, "splat", fastbev_splat);
  bind<Splatting, 5>(module, "splat_backward", fastbev_splat_backward);
  bind_with_workspace<Terms, 3>(module, "pool", fastbev_pool);
  bind<Terms, 3>(module, "pool_dots", fastbev_pool_dots);
}
