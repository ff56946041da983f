// Prints TensorRT's precision options for each case. Then writes the graph argv[1] as a session
// leaves it for TensorRT, to argv[2], and for the other providers, to argv[3].
#include <cstdio>

#include "ort/precision.hpp"

using namespace fastbev::app;

std::string fastbev::app::onnxruntime_version() { return OrtGetApiBase()->GetVersionString(); }

namespace {

void print(const char* name, GraphPrecision graph, bool strong_typing, bool dla) {
  std::printf("%s:", name);
  try {
    for (const auto& [key, value] : tensorrt_precision(graph, strong_typing, dla)) {
      if (value == "1") std::printf(" %s", key.c_str());
    }
  } catch (const std::runtime_error&) {
    std::printf(" refused");
  }
  std::printf("\n");
}

}  // namespace

int main(int, char** argv) {
  print("float32 on 8", {false, false}, false, false);
  print("float16 on 8", {true, false}, false, false);
  print("Q/DQ on 8", {true, true}, false, false);
  print("float16 on 10", {true, false}, true, false);
  print("Q/DQ on 10", {true, true}, true, false);
  print("float16 on a DLA", {true, false}, true, true);
  print("Q/DQ on a DLA", {true, true}, true, true);

  const OrtApi& api = ort();
  const auto environment = created(api.ReleaseEnv, api.CreateEnv, ORT_LOGGING_LEVEL_FATAL, "test");
  for (const bool for_tensorrt : {true, false}) {
    const auto options = created(api.ReleaseSessionOptions, api.CreateSessionOptions);
    // Higher levels come after a provider has taken its nodes.
    ort_check(api.SetSessionGraphOptimizationLevel(options.get(), ORT_ENABLE_BASIC));
    keep_quantisation(options.get(), for_tensorrt);
    ort_check(api.SetOptimizedModelFilePath(options.get(), argv[for_tensorrt ? 2 : 3]));
    created(api.ReleaseSession, api.CreateSession, environment.get(), argv[1], options.get());
  }
}
