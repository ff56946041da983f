#pragma once

#include "fastbev_pipeline.hpp"
#include "placement.hpp"
#include "provider.hpp"

namespace fastbev::app {

class OrtEngine : public Engine {
 public:
  explicit OrtEngine(Provider provider);
  std::unique_ptr<Loaded> load(const fastbev_graph& graph) override;

  const Provider& provider() const { return provider_; }
  // Of each graph that has run, in the order of their first runs.
  const std::vector<std::pair<std::string, Placement>>& placements() const { return placements_; }

 private:
  class Session;

  void record(const std::string& graph, const Placement& placement);

  Provider provider_;
  Owned<OrtEnv> environment_;
  std::vector<std::pair<std::string, Placement>> placements_;
};

}  // namespace fastbev::app
