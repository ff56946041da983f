// Cameras whose calibration is in tensors, with their geometry in plain float64.
#pragma once

#include <optional>

#include "operands.hpp"
#include "oracle.hpp"

namespace test {

using Point = std::array<double, 3>;

struct LiveCamera {
  // Each holds only where the lens is valid. A pixel may lie off the image.
  std::optional<Pixel> project(Point point) const;
  std::optional<Point> point_at(Pixel pixel, double depth) const;
  bool shows(Pixel pixel) const;

  fastbev_camera camera;  // for its lens, size, padding and mask
  int32_t placement;
  std::array<std::array<double, 4>, 5> rows;  // the matrix and the intrinsics, as their gradient is
};

struct RigOptions {
  int32_t placement = FASTBEV_PLACED_BY_POSE;
  int64_t batch = 2, cameras = 4;
  bool optics = true, intrinsics = true, masks = false;
  bool wide = false;  // lenses of the other models, all past 90 degrees
};

// Overlapping cameras. With optics they are in turn plain, distorted, a fisheye and padded. The
// first sample is the scene's own rig, and later ones are turned, scaled, mirrored and sheared.
struct LiveRig {
  LiveRig(const RigOptions& options, Scene ground);
  LiveRig(const LiveRig&) = delete;

  const LiveCamera& camera(size_t sample, size_t index) const;
  bool under_vehicle(Point point) const;

  RigOptions options;
  Scene scene;
  std::vector<LiveCamera> cameras;  // (B, N)
  std::vector<uint8_t> masks;
};

struct Calibration {
  Calibration(const LiveRig& rig, const Format& format);

  std::vector<Array> arrays;
  fastbev_calibration tensors{};
};

}  // namespace test
