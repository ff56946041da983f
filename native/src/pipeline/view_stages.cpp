// From raw images to a bird's-eye view: preprocessing, projection and splat.
#include "pipeline/live_calibration.hpp"

namespace fastbev::detail {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

class Preprocess : public StageOf<PreprocessSpec> {
 public:
  using StageOf::StageOf;

  void run(const Moment& moment) override {
    const fastbev_tensor input = in_.maps(spec_.output);
    require_ok(fastbev_preprocess(&spec_.preprocessing, moment.images, in_.opened.fits.data(),
                                  &input, in_.device.stream));
  }

  bool steady() const override { return false; }
};

class Project : public StageOf<ProjectSpec> {
 public:
  Project(const Surroundings& in, const ProjectSpec& spec) : StageOf(in, spec) {
    const std::vector<int64_t>& shape = in.spec(spec.input).shape;
    const fastbev_grid grid = spec.grid.view();
    const fastbev_plan_options options{int32_t(shape[1]), int32_t(shape[2]), FASTBEV_BILINEAR,
                                       FASTBEV_OVERLAP_MEAN};
    fastbev_plan* plan = nullptr;
    require_ok(fastbev_plan_build(in.opened.input.view(), &grid, &options, &plan));
    plan_.reset(plan);
  }

  void run(const Moment& moment) override {
    const fastbev_tensor features = in_.camera_maps(spec_.input), bev = in_.maps(spec_.output);
    if (moment.planned) {
      return require_ok(fastbev_plan_project(plan_.get(), &features, &bev, in_.device.stream));
    }
    const fastbev_live_plan live{in_.calibration.view(), spec_.grid.view(), FASTBEV_BILINEAR,
                                 FASTBEV_OVERLAP_MEAN};
    require_ok(fastbev_live_project(&live, &features, &bev, in_.device.stream));
  }

 private:
  Owned<fastbev_plan> plan_{nullptr, fastbev_plan_destroy};
};

class Splat : public StageOf<SplatSpec> {
 public:
  Splat(const Surroundings& in, const SplatSpec& spec)
      : StageOf(in, spec),
        grid_(spec.grid.view()),
        frustum_{spec.depths.data(), int32_t(spec.depths.size()), spec.z[0], spec.z[1]},
        cells_(in.arena.on_device(in.spec(spec.depth).elements * sizeof(int32_t))) {
    std::vector<int32_t> fixed(in.spec(spec.depth).elements);
    const fastbev_tensor on_host = cells(fixed.data(), FASTBEV_HOST);
    require_ok(fastbev_rig_cells(in.opened.input.view(), &grid_, &frustum_, &on_host));
    fastbev_splat_plan* plan = nullptr;
    require_ok(
        fastbev_splat_plan_build(&on_host, spec.grid.layers(), grid_.rows, grid_.columns, &plan));
    plan_.reset(plan);
  }

  void reserve_scratch() override {
    scratch_ = in_.scratch_for([&](fastbev_workspace* none) { return splat(live(), none); });
  }

  void run(const Moment& moment) override {
    if (moment.planned) return require_ok(splat({plan_.get(), {}, 0}, nullptr));
    const fastbev_calibration calibration = in_.calibration.view();
    const fastbev_splatting splatting = live();
    fastbev_workspace workspace{scratch_.data(), scratch_.size()};
    require_ok(
        fastbev_live_cells(&calibration, &grid_, &frustum_, &splatting.cells, in_.device.stream));
    require_ok(splat(splatting, &workspace));
  }

 private:
  fastbev_tensor cells(void* data, int device) const {
    const std::vector<int64_t>& shape = in_.spec(spec_.depth).shape;
    return dense_tensor(data, FASTBEV_INT32, device, {1, shape[0], shape[3], shape[1], shape[2]});
  }

  fastbev_splatting live() const {
    return {nullptr, cells(cells_.data(), in_.device.index), spec_.grid.layers()};
  }

  fastbev_status splat(const fastbev_splatting& splatting, fastbev_workspace* workspace) const {
    const fastbev_tensor features = in_.camera_maps(spec_.features),
                         depth = in_.camera_maps(spec_.depth), bev = in_.maps(spec_.output);
    return fastbev_splat(&splatting, &features, &depth, &bev, workspace, in_.device.stream);
  }

  fastbev_grid grid_;
  fastbev_frustum frustum_;
  Block cells_, scratch_;
  Owned<fastbev_splat_plan> plan_{nullptr, fastbev_splat_plan_destroy};
};

}  // namespace

StagePointer make_stage(const Surroundings& in, const PreprocessSpec& spec, const char*) {
  return std::make_unique<Preprocess>(in, spec);
}

StagePointer make_stage(const Surroundings& in, const ProjectSpec& spec, const char*) {
  return std::make_unique<Project>(in, spec);
}

StagePointer make_stage(const Surroundings& in, const SplatSpec& spec, const char*) {
  return std::make_unique<Splat>(in, spec);
}

}  // namespace fastbev::detail
