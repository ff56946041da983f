#pragma once

#include "frames.hpp"

namespace fastbev::app {

// The files or FIFOs that --camera and --poses name.
std::unique_ptr<Source> open_recording(const Arguments& arguments, const Cameras& cameras);

}  // namespace fastbev::app
