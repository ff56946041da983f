#pragma once

#include "cameras.hpp"
#include "fastbev_pipeline.hpp"
#include "report/place.hpp"

namespace fastbev::app {

// The frames that are timed: the first reference frame's pictures, in the cameras' formats and
// sizes, from a vehicle that drives in a circle. Every other frame has its lowest bits flipped, or
// the cameras would count as frozen.
class Drive {
 public:
  Drive(const Bundle& bundle, const Cameras& cameras, const Place& place, bool on_device,
        bool moving_cameras);

  // It lasts until the next call.
  const fastbev_frame& next();
  // How many frames pass before one has a history.
  int frames_without_history() const { return steps_; }

 private:
  const fastbev_rig& rig_;
  std::vector<fastbev_image> images_[2];
  std::vector<Memory> memories_;
  std::vector<PinnedBuffer> pinned_;
  std::vector<double> mounts_;
  int steps_;
  int64_t period_ns_;
  fastbev_frame frame_{};
};

}  // namespace fastbev::app
