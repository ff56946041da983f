// A graph, run by the caller's engine.
#pragma once

#include "pipeline/stage.hpp"

namespace fastbev::detail {

class LoadedGraph {
 public:
  LoadedGraph(const Surroundings& in, const GraphSpec& spec, const char* name)
      : in_(in), spec_(spec), name_(name) {}
  LoadedGraph(const LoadedGraph&) = delete;
  LoadedGraph& operator=(const LoadedGraph&) = delete;
  ~LoadedGraph();

  // Once the arena's addresses are final.
  void load();
  void run() const;
  // Later runs replay a CUDA graph.
  void capture();

 private:
  std::vector<fastbev_binding> bindings(const std::vector<TensorId>& ids) const;
  template <class Call>
  void ask(const char* verb, const Call& call) const;

  const Surroundings& in_;
  const GraphSpec& spec_;
  const char* name_;
  void* loaded_ = nullptr;
  bool is_loaded_ = false;
  Handle captured_ = no_handle();
};

}  // namespace fastbev::detail
