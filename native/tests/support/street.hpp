// A reuse toy's pipeline, whose network is a script that paints objects standing in the world.
#pragma once

#include "drive.hpp"

namespace test {

// Channels of the toy's maps. The BEV holds those, then the segmentation, then the signature.
enum { kCentre = 0, kOffset = 3, kFrameNumber = 8, kSine = 9, kCosine = 10, kVelocity = 11 };

using Point = std::array<double, 3>;
Point to_world(const Pose& pose, const Point& point);
Point to_ego(const Pose& pose, const Point& point);
// In the frame of pose_at(0).
Pose moved(double x, double y = 0, double yaw = 0);

struct Thing {
  double x, y;  // in the frame of pose_at(0), along whose x it heads
  double logit = 4, signature = 0, speed = 0;
};

struct Street {
  explicit Street(const Toy& toy = reuse_toy(), fastbev_pipeline_options options = {});

  // Each paints the frame first. `step` must succeed.
  const Shot& shoot(double seconds, const Pose& pose);
  Outcome step(double seconds, const Pose& pose = moved(0));

  Point centre(int64_t cell) const;
  // What the full graph makes of the latest frame: the maps, and the segmentation.
  std::vector<Values> whole() const;
  bool computed(int row, int column) const;  // in the latest frame

  Drive drive;
  std::vector<Thing> things;
  double wobble = 0;  // metres by which a thing's peak, but not its box, is off in a frame
  std::function<void(Values& bev)> retouch;
  int batches = 0, frames = 0, batches_until_failure = -1;

 private:
  void paint(const Pose& pose);
  std::vector<Values> run_tiles(const Values& bev, const Values& planes);

  Values bev_, mask_;
  std::vector<std::unique_ptr<Shot>> shots_;
};

}  // namespace test
