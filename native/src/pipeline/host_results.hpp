// A frame's results, which kernels write straight to the host: a copy would take longer to start.
#pragma once

#include "pipeline/stage.hpp"

namespace fastbev::detail {

class HostResults {
 public:
  HostResults(const Bundle& bundle, const Device& device, Arena& arena);

  void update_sight(const Viewpoint& viewpoint, int slot);

  // For the device.
  fastbev_detections detections(int slot) const;
  fastbev_tensor classes(int slot) const;
  int32_t* spoiled_map(int slot) const;
  fastbev_tensor sight() const;

  // Once the frame is done: takes out of its results what these cameras do not see.
  void narrow_to(const Viewpoint& viewpoint, int slot);
  // Once the frame is done. False if the network gave numbers that are not finite.
  bool read(int slot, fastbev_result& result) const;
  void scale_velocities(int slot, float scale) const;

 private:
  struct Parts {
    int32_t* summary;
    float *boxes, *scores;
    int32_t* labels;
    uint8_t* classes;
  };
  using SightKey = std::pair<uint64_t, uint64_t>;  // a mounting's revision, and the cameras

  Parts parts(int slot) const;

  Device device_;
  fastbev_grid grid_;
  int64_t boxes_, layers_, rows_, columns_;
  Block results_[kSlots];
  Mirrored sight_;
  SightKey on_device_{}, on_host_[kSlots] = {};
};

}  // namespace fastbev::detail
