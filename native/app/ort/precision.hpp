// The settings that decide in which precision ONNX Runtime and TensorRT run a graph.
#pragma once

#include <map>

#include "ort.hpp"

namespace fastbev::app {

// Keeps a graph's Q/DQ nodes in the form that the provider needs.
void keep_quantisation(OrtSessionOptions* session, bool for_tensorrt);

struct GraphPrecision {
  bool float16;    // of its layers that are not quantised
  bool quantised;  // it has Q/DQ nodes
};

// The provider's options. From TensorRT 10 on, a network can take its types from the graph.
std::map<std::string, std::string> tensorrt_precision(GraphPrecision graph, bool strong_typing,
                                                      bool dla);

}  // namespace fastbev::app
