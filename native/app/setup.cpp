#include "setup.hpp"

#include <algorithm>

#include "internals.hpp"

namespace fastbev::app {
namespace {

std::unique_ptr<Networks> open_engine(const Arguments& arguments, const char* precision,
                                      Replay replay) {
  Texts providers = {"cpu", "cuda", "tensorrt"};
  if (replay == Replay::kAllowed) providers.push_back("replay");
  if (providers[choice("--provider", arguments.text("--provider"), providers)] != "replay") {
    return open_onnxruntime(arguments, precision);
  }
  arguments.refuse({"--conv-search", "--engine-cache", "--builder-effort", "--dla-core"},
                   "has no use with --provider replay");
  if (!arguments.has("--device")) arguments.refuse({"--cuda-graph"}, "needs --device");
  return nullptr;
}

}  // namespace

Setup::Setup(const Arguments& arguments, Replay replay)
    : bundle(Bundle::open(arguments.bundle())),
      info(bundle.info()),
      engine(open_engine(arguments, info.precision, replay)),
      options(pipeline_options(
          engine ? engine->device()
                 : static_cast<int32_t>(arguments.whole("--device", FASTBEV_HOST, 0, 255)))) {
  if (options.device != FASTBEV_HOST) options.stream = stream_.emplace(options.device).get();
  // Unless export waived the check, it stays, since `--size` may stretch the cameras past it.
  options.any_rig = has_untrained_rig(*bundle.get());
  options.cuda_graph = arguments.has("--cuda-graph");
  options.reuse = arguments.has("--no-reuse") ? FASTBEV_REUSE_OFF : FASTBEV_REUSE_ON;
}

Options provider_options(Replay replay) {
  return {
      {"--provider", "NAME",
       replay == Replay::kAllowed ? "cpu (the default), cuda, tensorrt, or replay to run no network"
                                  : "cpu (the default), cuda or tensorrt"},
      {"--device", "N",
       replay == Replay::kAllowed ? "the GPU; default 0, or the CPU for replay"
                                  : "the GPU; default 0"},
      {"--cuda-graph", nullptr, "capture the frame's work once, and replay it"},
      {"--conv-search", "NAME",
       "how cuDNN picks convolutions: exhaustive (the default), heuristic"},
      {"--engine-cache", "FOLDER", "keep TensorRT's engines there"},
      {"--builder-effort", "N", "TensorRT's optimisation level, from 0 to 5; default 3"},
      {"--dla-core", "N", "give TensorRT this DLA core"}};
}

Options reuse_options() {
  return {{"--no-reuse", nullptr, "run the whole decoder and heads on every frame"}};
}

bool Setup::reuses() const {
  const auto is_reuse = [](const char* kind) { return std::string_view(kind) == "reuse"; };
  return options.reuse == FASTBEV_REUSE_ON &&
         std::any_of(info.stage_kinds, info.stage_kinds + info.stage_count, is_reuse);
}

void Setup::print_work_share(double mean) const {
  if (!reuses()) return;
  (void)std::fprintf(stderr, "reuse left %.1f%% of the work in decoder and heads\n", 100 * mean);
}

void Setup::print_placements() const {
  for (const auto& [graph, placement] : engine->placements) {
    Texts parts;
    for (const auto& [provider, nodes] : placement) {
      parts.push_back(formatted("%s (%d node%s)", provider.c_str(), nodes, nodes == 1 ? "" : "s"));
    }
    (void)std::fprintf(stderr, "graph %s ran on %s\n", graph.c_str(), joined(parts, ", ").c_str());
  }
}

std::string Setup::placements_json() const {
  if (!engine) return "null";
  JsonMembers graphs;
  for (const auto& [graph, placement] : engine->placements) {
    JsonMembers providers;
    for (const auto& [name, nodes] : placement) providers.emplace_back(name, std::to_string(nodes));
    graphs.emplace_back(graph, json_object(providers));
  }
  return json_object(graphs);
}

}  // namespace fastbev::app
