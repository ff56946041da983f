// A frame's calibration on the device, for frames that the opening's plans do not fit.
#pragma once

#include "pipeline/stage.hpp"

namespace fastbev::detail {

class LiveCalibration {
 public:
  // It takes no memory unless the bundle projects or splats.
  LiveCalibration(const Bundle& bundle, const Mounting& opened, const Device& device, Arena& arena);

  void update(const Viewpoint& viewpoint, int slot);
  fastbev_calibration view() const;

 private:
  void update_lenses(const Mounting& mounting, int slot);

  Device device_;
  const double* footprint_;
  int64_t cameras_, height_ = 0, width_ = 0;
  Mirrored matrices_, lenses_, masks_;
  uint64_t lens_revision_ = 0;
};

}  // namespace fastbev::detail
