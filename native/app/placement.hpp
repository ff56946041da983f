// Which provider ran each node, from ONNX Runtime's profile of a session's first run.
#pragma once

#include <map>

#include "ort.hpp"

namespace fastbev::app {

// For each provider, its number of nodes. A whole TensorRT engine is one node.
using Placement = std::map<std::string, int>;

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
