#include "precision.hpp"

namespace fastbev::app {

void keep_quantisation(OrtSessionOptions* session, bool for_tensorrt) {
  if (for_tensorrt) {
    // TensorRT gets the graph after the basic optimisations, and takes a convolution for INT8 only
    // if its weights still come from a DequantizeLinear.
    ort_check(ort().SetSessionGraphOptimizationLevel(session, ORT_DISABLE_ALL));
  } else {
    // ONNX Runtime's own fusions of Q/DQ saturate on processors without VNNI.
    ort_check(ort().AddSessionConfigEntry(session, "session.disable_quant_qdq", "1"));
  }
}

std::map<std::string, std::string> tensorrt_precision(GraphPrecision graph, bool strong_typing,
                                                      bool dla) {
  if (dla && graph.quantised) {
    throw std::runtime_error("the DLA takes no Q/DQ nodes: export with --target dla");
  }
  // Either flag turns strong typing off, but the provider offers the DLA only with one. INT8 needs
  // scales, so a graph with no Q/DQ would not build with it.
  const bool flags = dla || !strong_typing;
  return {{"trt_fp16_enable", flags && graph.float16 ? "1" : "0"},
          {"trt_int8_enable", flags && graph.quantised ? "1" : "0"}};
}

}  // namespace fastbev::app
