#include "setup.hpp"

namespace fastbev::app {

Setup::Setup(const Arguments& arguments)
    : bundle(Bundle::open(arguments.bundle())),
      info(bundle.info()),
      engine(Provider(arguments, info.precision)),
      options(pipeline_options(engine.provider().device())) {
  if (options.device != FASTBEV_HOST) options.stream = stream_.emplace(options.device).get();
  options.cuda_graph = engine.provider().cuda_graph();
}

void Setup::print_placements() const {
  for (const auto& [graph, placement] : engine.placements()) {
    Texts parts;
    for (const auto& [provider, nodes] : placement) {
      parts.push_back(formatted("%s (%d node%s)", provider.c_str(), nodes, nodes == 1 ? "" : "s"));
    }
    std::fprintf(stderr, "graph %s ran on %s\n", graph.c_str(), joined(parts, ", ").c_str());
  }
}

std::string Setup::placements_json() const {
  JsonMembers graphs;
  for (const auto& [graph, placement] : engine.placements()) {
    JsonMembers providers;
    for (const auto& [name, nodes] : placement) providers.emplace_back(name, std::to_string(nodes));
    graphs.emplace_back(graph, json_object(providers));
  }
  return json_object(graphs);
}

}  // namespace fastbev::app
