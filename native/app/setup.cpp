#include "setup.hpp"

#include <algorithm>

namespace fastbev::app {

Setup::Setup(const Arguments& arguments)
    : bundle(Bundle::open(arguments.bundle())),
      info(bundle.info()),
      engine(Provider(arguments, info.precision)),
      options(pipeline_options(engine.provider().device())) {
  if (options.device != FASTBEV_HOST) options.stream = stream_.emplace(options.device).get();
  options.cuda_graph = engine.provider().cuda_graph();
  options.reuse = arguments.has("--no-reuse") ? FASTBEV_REUSE_OFF : FASTBEV_REUSE_ON;
}

Options reuse_options() {
  return {{"--no-reuse", nullptr, "run the whole decoder and heads on every frame"}};
}

void Setup::print_work_share(double mean) const {
  const auto is_reuse = [](const char* kind) { return std::string_view(kind) == "reuse"; };
  if (options.reuse == FASTBEV_REUSE_ON &&
      std::any_of(info.stage_kinds, info.stage_kinds + info.stage_count, is_reuse)) {
    std::fprintf(stderr, "reuse left %.1f%% of the work in decoder and heads\n", 100 * mean);
  }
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
