// Which of ONNX Runtime's execution providers runs the graphs, and with what settings.
#pragma once

#include "arguments.hpp"
#include "fastbev_pipeline.h"
#include "ort.hpp"

namespace fastbev::app {

class Provider {
 public:
  // Throws if this ONNX Runtime lacks the provider that is asked for.
  Provider(const Arguments& arguments, const std::string& precision);

  const std::string& name() const { return name_; }
  int32_t device() const { return device_; }
  bool cuda_graph() const { return cuda_graph_; }
  void add_to(OrtSessionOptions* session, const fastbev_graph& graph) const;

 private:
  using Settings = std::map<std::string, std::string>;

  std::string cache_folder(const fastbev_graph& graph, const Settings& tensorrt) const;
  Settings tensorrt_settings(const fastbev_graph& graph) const;

  std::string name_, cache_;
  int32_t device_ = FASTBEV_HOST;
  bool cuda_graph_ = false, float16_ = false;
  Settings tensorrt_, cuda_;
};

// "cuda" for "CUDAExecutionProvider".
std::string short_name(std::string provider);

}  // namespace fastbev::app
