// Which provider ran each node, from ONNX Runtime's profile of a session's first run.
#pragma once

#include "ort.hpp"

namespace fastbev::app {

class PlacementProbe {
 public:
  explicit PlacementProbe(OrtSessionOptions* options);
  PlacementProbe(const PlacementProbe&) = delete;
  PlacementProbe& operator=(const PlacementProbe&) = delete;
  ~PlacementProbe();

  // Ends the profiling, so later runs do not pay for it.
  Placement finish(OrtSession* session) const;

 private:
  std::string folder_;
};

}  // namespace fastbev::app
