#pragma once

#include "arguments.hpp"
#include "fastbev_pipeline.h"

namespace fastbev::app {

// The bundle's cameras at the sizes and in the formats that the command line gives.
class Cameras {
 public:
  Cameras(const fastbev_rig& rig, const Arguments& arguments);
  Cameras(const Cameras&) = delete;
  Cameras& operator=(const Cameras&) = delete;

  const Texts& names() const { return names_; }
  const fastbev_rig& rig() const { return rig_; }
  // On the host, and with no data yet.
  const std::vector<fastbev_image>& images() const { return images_; }

 private:
  Texts names_;
  std::vector<fastbev_camera> cameras_;
  std::vector<std::vector<uint8_t>> masks_;
  std::vector<fastbev_image> images_;
  fastbev_rig rig_;
};

Texts format_names();  // in the order of FASTBEV_RGB and the rest
size_t image_bytes(const fastbev_image& image);

}  // namespace fastbev::app
