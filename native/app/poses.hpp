// The poses file, which has a line for each frame.
#pragma once

#include "text.hpp"

namespace fastbev::app {

constexpr size_t kPoseValues = 12;

struct Pose {
  int64_t stamp_ns = 0;
  std::vector<double> world_from_ego, can, ego_from_camera;  // the last two may be empty
  bool negative_quaternion = false;
};

// Nothing for a blank line or a comment. A fault's message starts with `where`.
std::optional<Pose> parse_pose(std::string_view line, size_t cameras, const std::string& where);

}  // namespace fastbev::app
