// From raw images to a bird's-eye view: preprocessing, projection and splat.
#include "engine/resampling.hpp"
#include "geometry/plan.hpp"
#include "ops/arguments.hpp"
#include "ops/preprocess/stem_input.hpp"
#include "ops/splat/levels.hpp"
#include "pipeline/live_calibration.hpp"

namespace fastbev::detail {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

class Preprocess : public StageOf<PreprocessSpec> {
 public:
  using StageOf::StageOf;

  void run(const FrameState& frame_state) override {
    if (in_.native.recast(spec_.output)) {
      const std::vector<int64_t>& shape = in_.spec(spec_.output).shape;
      const bool levels = in_.type(spec_.output) == engine::Type::kInt8;
      return preprocess_for_stem(
          spec_.preprocessing, frame_state.images, in_.opened.fits.data(),
          {in_.tensors[spec_.output].data(), in_.device.index, int32_t(shape[0]), int32_t(shape[1]),
           int32_t(shape[2]), levels ? 1 / in_.scale(spec_.output) : 0},
          in_.device.stream);
    }
    const fastbev_tensor input = in_.maps(spec_.output);
    require_ok(fastbev_preprocess(&spec_.preprocessing, frame_state.images, in_.opened.fits.data(),
                                  &input, in_.device.stream));
  }

  bool steady() const override { return false; }
};

class Project : public StageOf<ProjectSpec> {
 public:
  Project(const Surroundings& in, const ProjectSpec& spec) : StageOf(in, spec) {
    if (spec.stored) return;
    const std::vector<int64_t>& shape = in.spec(spec.input).shape;
    const fastbev_grid grid = spec.grid.view();
    const fastbev_plan_options options{int32_t(shape[1]), int32_t(shape[2]), spec.sampling,
                                       spec.overlap};
    fastbev_plan* plan = nullptr;
    require_ok(fastbev_plan_build(in.opened.input.view(), &grid, &options, &plan));
    plan_.reset(plan);
  }

  void run(const FrameState& frame_state) override {
    const fastbev_plan* plan = spec_.stored ? spec_.stored.get() : plan_.get();
    const bool planned = frame_state.planned || spec_.stored;
    if (in_.native.recast(spec_.input) || in_.native.recast(spec_.output)) {
      return with_levels(plan->forward, planned);
    }
    const fastbev_tensor features = in_.camera_maps(spec_.input), bev = in_.maps(spec_.output);
    if (planned) return require_ok(fastbev_plan_project(plan, &features, &bev, in_.device.stream));
    const fastbev_live_plan live{in_.calibration.view(), spec_.grid.view(), spec_.sampling,
                                 spec_.overlap};
    require_ok(fastbev_live_project(&live, &features, &bev, in_.device.stream));
  }

 private:
  void with_levels(const Table& table, bool planned) const {
    const engine::Resampling job{
        in_.tensors[spec_.input].data(),
        in_.type(spec_.input),
        in_.scale(spec_.input),
        {{in_.tensors[spec_.output].data()}, in_.type(spec_.output), 1 / in_.scale(spec_.output)},
        table.from,
        table.to,
        int32_t(in_.spec(spec_.input).shape[3]),
        table.bilinear,
        nullptr,
        nullptr};
    if (planned) {
      return resample(in_.device.queue(), job, engine::plan_source(table, in_.device.index));
    }
    Inputs inputs;
    const fastbev_calibration cameras = in_.calibration.view();
    resample(
        in_.device.queue(), job,
        LiveSource{checked_calibration(cameras, 1, inputs), table.from, spec_.overlap,
                   table.bilinear, checked_ground<float>(spec_.grid.view(), cameras.footprint)});
  }

  Owned<fastbev_plan> plan_{nullptr, fastbev_plan_destroy};
};

// Its features and its view may be INT8. Only a plan's tiles on a GPU take those as they are, so
// any other splat works on copies in float16.
template <class Spec>
class SplatStage : public StageOf<Spec> {
 public:
  SplatStage(const Surroundings& in, const Spec& spec)
      : StageOf<Spec>(in, spec),
        features_(halves_of(spec.features)),
        bev_(halves_of(spec.output)) {}

 protected:
  using StageOf<Spec>::in_, StageOf<Spec>::spec_;

  // With a workspace that is too small, it only asks for one.
  fastbev_status splat_halves(const fastbev_splatting& splatting,
                              fastbev_workspace* workspace) const {
    fastbev_tensor features = in_.camera_maps(spec_.features), bev = in_.maps(spec_.output);
    const fastbev_tensor depth = in_.camera_maps(spec_.depth);
    features.data = features_.data(), bev.data = bev_.data();
    return fastbev_splat(&splatting, &features, &depth, &bev, workspace, in_.device.stream);
  }

  void splat(const fastbev_splatting& splatting) const {
    const bool reads = in_.native.recast(spec_.features), writes = in_.native.recast(spec_.output);
    const SplatLevels levels{reads ? in_.scale(spec_.features) : 0,
                             writes ? 1 / in_.scale(spec_.output) : 0};
    if ((reads || writes) && splatting.plan != nullptr && !in_.device.is_host() &&
        splat_levels(splatting, in_.camera_maps(spec_.features), in_.camera_maps(spec_.depth),
                     in_.maps(spec_.output), levels, in_.device.stream)) {
      return;
    }
    using engine::Type;
    if (reads) {
      convert(spec_.features, in_.tensors[spec_.features], Type::kInt8, levels.feature_scale,
              {{features_.data()}, Type::kFloat16, 1});
    }
    fastbev_workspace workspace{scratch_.data(), scratch_.size()};
    require_ok(splat_halves(splatting, &workspace));
    if (writes) {
      convert(spec_.output, bev_, Type::kFloat16, 1,
              {{in_.tensors[spec_.output].data()}, Type::kInt8, levels.inverse_scale});
    }
  }

  Block scratch_;
  Owned<fastbev_splat_plan> plan_{nullptr, fastbev_splat_plan_destroy};

 private:
  Block halves_of(TensorId id) const {
    return in_.native.recast(id) ? in_.arena.on_device(in_.spec(id).bytes()) : in_.tensors[id];
  }

  // As one cell, which stays in its place.
  void convert(TensorId id, const Block& from, engine::Type type, float scale,
               const engine::Writing& to) const {
    const Extent cell{1, 1, 1};
    const auto values = int32_t(in_.spec(id).elements);
    engine::resample(in_.device.queue(),
                     {from.data(), type, scale, to, cell, cell, values, false, nullptr, nullptr},
                     engine::ShiftSource{{}, cell, {}, {}});
  }

  const Block features_, bev_;
};

class Splat : public SplatStage<SplatSpec> {
 public:
  Splat(const Surroundings& in, const SplatSpec& spec)
      : SplatStage(in, spec),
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
    scratch_ = in_.scratch_for([&](fastbev_workspace* none) { return splat_halves(live(), none); });
  }

  void run(const FrameState& frame_state) override {
    if (frame_state.planned) return splat({plan_.get(), {}, 0});
    const fastbev_calibration calibration = in_.calibration.view();
    const fastbev_splatting splatting = live();
    require_ok(
        fastbev_live_cells(&calibration, &grid_, &frustum_, &splatting.cells, in_.device.stream));
    splat(splatting);
  }

 private:
  fastbev_tensor cells(void* data, int device) const {
    const std::vector<int64_t>& shape = in_.spec(spec_.depth).shape;
    return dense_tensor(data, FASTBEV_INT32, device, {1, shape[0], shape[3], shape[1], shape[2]});
  }

  fastbev_splatting live() const {
    return {nullptr, cells(cells_.data(), in_.device.index), spec_.grid.layers()};
  }

  fastbev_grid grid_;
  fastbev_frustum frustum_;
  Block cells_;
};

class CellSplat : public SplatStage<CellSplatSpec> {
 public:
  using SplatStage::SplatStage;

  void reserve_scratch() override {
    scratch_ = in_.scratch_for([&](fastbev_workspace* none) { return splat_halves(live(), none); });
  }

  void run(const FrameState& frame_state) override {
    splat(frame_state.planned && plan_ ? fastbev_splatting{plan_.get(), {}, 0} : live());
  }

  // The first run has left the opening's cells, which need then be sorted only once.
  void rehearse(const FrameState& frame_state, bool) override {
    const TensorSpec &cells = in_.spec(spec_.cells), &bev = in_.spec(spec_.output);
    if (!cells.of_calibration) return;
    std::vector<int32_t> fixed(cells.elements);
    in_.device.transfer(fixed.data(), in_.tensors[spec_.cells].data(), cells.bytes());
    in_.device.synchronize();
    fastbev_tensor on_host = batched_cells();
    on_host.data = fixed.data();
    on_host.device = FASTBEV_HOST;
    fastbev_splat_plan* plan = nullptr;
    require_ok(fastbev_splat_plan_build(&on_host, spec_.heights, int32_t(bev.shape[1]),
                                        int32_t(bev.shape[2]), &plan));
    plan_.reset(plan);
    run(frame_state);
  }

 private:
  fastbev_tensor batched_cells() const {
    return permuted(in_.tensor(spec_.cells), {kNewAxis, 0, 1, 2, 3});
  }

  fastbev_splatting live() const { return {nullptr, batched_cells(), spec_.heights}; }
};

}  // namespace

StagePointer make_stage(const Surroundings& in, const CellSplatSpec& spec, const char*) {
  return std::make_unique<CellSplat>(in, spec);
}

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
