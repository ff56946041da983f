// A graph, run by the caller's engine.
#include "pipeline/stage.hpp"

namespace fastbev::detail {
namespace {

class Graph : public StageOf<GraphSpec> {
 public:
  Graph(const Surroundings& in, const GraphSpec& spec, const char* name)
      : StageOf(in, spec), name_(name) {}
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  ~Graph() override {
    if (is_loaded_ && in_.engine.unload != nullptr) in_.engine.unload(in_.engine.context, loaded_);
  }

  void bind() override {
    const std::vector<fastbev_binding> inputs = bindings(spec_.inputs),
                                       outputs = bindings(spec_.outputs);
    const fastbev_graph graph{name_,
                              spec_.onnx.data(),
                              spec_.onnx.size(),
                              inputs.data(),
                              outputs.data(),
                              int32_t(inputs.size()),
                              int32_t(outputs.size()),
                              in_.device.index,
                              in_.device.stream};
    ask("load",
        [&](char* why) { return in_.engine.load(in_.engine.context, &graph, &loaded_, why); });
    is_loaded_ = true;
  }

  void run(const Moment&) override {
    ask("run", [&](char* why) { return in_.engine.run(in_.engine.context, loaded_, why); });
  }

 private:
  std::vector<fastbev_binding> bindings(const std::vector<TensorId>& ids) const {
    std::vector<fastbev_binding> result;
    for (const TensorId id : ids) result.push_back({in_.spec(id).name.c_str(), in_.tensor(id)});
    return result;
  }

  template <class Call>
  void ask(const char* verb, const Call& call) const {
    char why[FASTBEV_MESSAGE_SIZE] = "";
    if (call(why) == 0) return;
    why[sizeof why - 1] = '\0';
    fail(FASTBEV_ENGINE_ERROR, "the engine could not %s the graph %s: %s", verb, name_,
         why[0] != '\0' ? why : "it gave no reason");
  }

  const char* name_;
  void* loaded_ = nullptr;
  bool is_loaded_ = false;
};

}  // namespace

StagePointer make_stage(const Surroundings& in, const GraphSpec& spec, const char* name) {
  return std::make_unique<Graph>(in, spec, name);
}

}  // namespace fastbev::detail
