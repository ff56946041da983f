// Takes frames in, and gives their results back in order.
#pragma once

#include <mutex>

#include "pipeline/camera_watch.hpp"
#include "pipeline/host_results.hpp"
#include "pipeline/intake.hpp"
#include "pipeline/live_calibration.hpp"
#include "pipeline/outputs.hpp"
#include "pipeline/schedule.hpp"
#include "pipeline/tracker.hpp"
#include "pipeline/uploads.hpp"

namespace fastbev::detail {

// Its device must be current for every call.
class Pipeline {
 public:
  // With `native`, `engine` gets only the graphs that are not in the layer list.
  Pipeline(std::shared_ptr<const Bundle> bundle, const fastbev_engine& engine, bool native,
           const fastbev_pipeline_options& options);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline() { drain(); }

  void submit(const fastbev_frame& frame);
  // Returns what a usable result lacks, or an empty text.
  const char* collect(fastbev_result& result);
  // Of the frame collected last.
  fastbev_tensor output(const char* name) const;
  const Tracker& tracker() const;
  fastbev_tensor probabilities() const;
  void keep_probabilities();
  void reset();
  void set_rig(const fastbev_rig& rig);

  // A tensor in the manifest's form, to the host.
  void read(TensorId id, void* to) const;
  const std::vector<fastbev_launch>& profile(const fastbev_frame& frame);

  // For timing the worst input, before the first frame. `from` stays on the device.
  void substitute(TensorId id, const void* from);

  // For verifying, with no frame in flight. Later frames run the full graph in place of tiles.
  void stop_reusing() { reuse_ = FASTBEV_REUSE_OFF; }
  // Reference frames repeat their pictures.
  void stop_watching() { watch_.stop(); }
  // Both work on what the tensors hold now.
  void run_tiles_again();
  fastbev_result decode_again();

  const Device& device() const { return device_; }
  const Surroundings& surroundings() const { return surroundings_; }
  int in_flight() const { return int(submitted_ - collected_); }

 private:
  struct Ticket {
    Handle done = no_handle();
    int64_t stamp_ns = 0;
    uint64_t cameras = 0;  // in the model's order
    double history_age = 0;
    float velocity_scale = 1;
    Faults faults;
    // For the tracker, which sees a frame only once it is collected.
    std::optional<Pose> world_from_ego;  // none if the frame's place or time is unknown
    bool follows_reset = false, follows_break = false;
  };

  // Boxes do not wait for their tracks. Those are found when they are asked for, or else while the
  // device works on the next frame.
  struct Untracked {
    FrameBoxes seen;
    int64_t stamp_ns;
    std::optional<Pose> world_from_ego;
  };

  void catch_up_tracks() const;
  void warm_up();
  void capture(FrameState frame_state);
  void queue(const FrameState& frame_state);
  template <class Spec>
  void run_again(int32_t reuse);
  void require_result() const;
  void drain() noexcept;
  Viewpoint mounted(const Mounting& mounting, uint64_t revision) const;

  // In an order in which graphs are destroyed before what they use.
  const std::shared_ptr<const Bundle> bundle_;
  const fastbev_engine engine_;
  Device device_;
  const bool any_rig_;
  const Mounting opened_;
  std::unique_ptr<const Mounting> remounted_;
  Viewpoint mounted_, last_{};
  Timeline timeline_;
  Arena arena_;
  NativeEngine native_;
  const std::vector<Block> histories_;
  Uploads uploads_;
  CameraWatch watch_;
  LiveCalibration calibration_;
  HostResults host_results_;
  const Outputs outputs_;
  const Surroundings surroundings_;
  Schedule schedule_;
  mutable std::mutex tracking_;  // another thread may ask for tracks during a submit
  mutable Tracker tracker_;
  mutable std::optional<Untracked> untracked_;
  std::optional<Probabilities> probabilities_;
  Ticket tickets_[kSlots];
  uint64_t submitted_ = 0, collected_ = 0;
  int result_slot_ = -1;     // while a collected result lasts
  bool has_tracks_ = false;  // which outlast it, until the next is collected
  int32_t reuse_;
  int history_place_ = kNoPlace;  // where the last frame kept its own
  bool profiling_ = false;
  std::vector<fastbev_launch> launches_;
  bool reusable_ = false, had_history_ = false;  // of the last frame
  bool was_reset_ = false;                       // since then
};

}  // namespace fastbev::detail

struct fastbev_pipeline : fastbev::detail::Pipeline {
  using Pipeline::Pipeline;
};
