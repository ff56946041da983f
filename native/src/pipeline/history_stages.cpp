// Keeping a frame's history, and giving an earlier one to the network.
#include <algorithm>

#include "pipeline/stage.hpp"

namespace fastbev::detail {
namespace {

double heading(const Pose& pose) {
  const double angle = std::atan2(pose.m[1][0], pose.m[0][0]);
  return angle < 0 ? angle + 2 * M_PI : angle;
}

// As in nn/bevformer/can_bus.py, quirks included.
void write_can_bus(const Moment& moment, float* can_bus) {
  const Pose &now = moment.world_from_ego, &before = moment.turn.world_from_before;
  std::fill_n(can_bus, kCanBusValues, 0.f);
  const double w = std::cos(angle_of(now) / 2);
  std::fill_n(can_bus + 3, 4, float(moment.negative_quaternion ? -w : w));
  if (moment.can != nullptr) std::copy_n(moment.can, FASTBEV_CAN_VALUES, can_bus + 7);
  can_bus[16] = float(heading(now));
  if (moment.turn.recalled == kNoPlace) return;
  for (int i = 0; i < 3; ++i) can_bus[i] = float(now.m[i][3] - before.m[i][3]);
  can_bus[17] = float((heading(now) - heading(before)) * 180 / M_PI);
}

class Recall : public StageOf<RecallSpec> {
 public:
  Recall(const Surroundings& in, const RecallSpec& spec) : StageOf(in, spec) {
    if (spec.motion != kNoTensor) {
      motion_ = in.arena.mirror(in.tensors[spec.motion]);
    } else if (spec.grid) {
      motion_ = in.arena.mirrored(16 * sizeof(float));
    }
    if (spec.flag != kNoTensor) flag_ = in.arena.mirror(in.tensors[spec.flag]);
    if (spec.can_bus != kNoTensor) can_bus_ = in.arena.mirror(in.tensors[spec.can_bus]);
  }

  void upload_inputs(const Moment& moment) const {
    const bool recalls = moment.turn.recalled != kNoPlace;
    if (spec_.motion != kNoTensor || (recalls && spec_.grid)) {
      float* const values = motion_.host[moment.slot].data<float>();
      for (int i = 0; i < 16; ++i) values[i] = i % 5 == 0;
      if (recalls) {
        const Pose motion = relative(moment.world_from_ego, moment.turn.world_from_before);
        for (int i = 0; i < 12; ++i) values[i] = float(motion.m[i / 4][i % 4]);
      }
      motion_.upload(in_.device, moment.slot);
    }
    if (spec_.flag != kNoTensor) *flag_.host[moment.slot].data<float>() = recalls;
    if (spec_.can_bus != kNoTensor) write_can_bus(moment, can_bus_.host[moment.slot].data<float>());
    flag_.upload(in_.device, moment.slot);
    can_bus_.upload(in_.device, moment.slot);
  }

  void run(const Moment& moment) override {
    upload_inputs(moment);
    const Block& output = in_.tensors[spec_.output];
    if (moment.turn.recalled == kNoPlace) return in_.device.clear(output.data(), output.size());
    void* const kept = in_.histories[moment.turn.recalled].data();
    if (!spec_.grid) return in_.device.copy_block(output.data(), kept, output.size());
    const fastbev_motion motion{
        dense_tensor(motion_.device.data(), FASTBEV_FLOAT32, in_.device.index, {1, 3, 4}),
        spec_.grid->view(), FASTBEV_BILINEAR};
    const fastbev_tensor now = in_.maps(spec_.output);
    fastbev_tensor before = now;
    before.data = kept;
    require_ok(fastbev_warp(&motion, &before, &now, in_.device.stream));
  }

  bool steady() const override { return false; }

 private:
  Mirrored motion_, flag_, can_bus_;
};

class Remember : public StageOf<RecallSpec> {
 public:
  using StageOf::StageOf;

  void run(const Moment& moment) override {
    if (moment.turn.kept == kNoPlace) return;
    const Block& history = in_.tensors[spec_.history];
    in_.device.copy_block(in_.histories[moment.turn.kept].data(), history.data(), history.size());
  }

  bool steady() const override { return false; }
};

}  // namespace

StagePointer make_stage(const Surroundings& in, const RecallSpec& spec, const char*) {
  return std::make_unique<Recall>(in, spec);
}

StagePointer make_stage(const Surroundings& in, const RememberSpec&, const char*) {
  return std::make_unique<Remember>(in, *in.bundle.program.find<RecallSpec>());
}

}  // namespace fastbev::detail
