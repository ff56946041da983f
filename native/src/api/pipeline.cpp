#include <algorithm>

#include "pipeline/verify.hpp"

using namespace fastbev::detail;

namespace {

Device checked_device(const fastbev_bundle* bundle, const fastbev_engine* engine,
                      const fastbev_pipeline_options* options) {
  FASTBEV_NOT_NULL(bundle);
  FASTBEV_NOT_NULL(engine);
  FASTBEV_NOT_NULL(engine->load);
  FASTBEV_NOT_NULL(engine->run);
  FASTBEV_NOT_NULL(options);
  FASTBEV_REQUIRE(options->min_score >= 0 && options->min_score <= 1,
                  "min_score is %g, expected 0 to 1", options->min_score);
  const int32_t kept = options->history_frames;
  FASTBEV_REQUIRE(
      kept == 0 || (kept >= FASTBEV_MIN_HISTORY_FRAMES && kept <= FASTBEV_MAX_HISTORY_FRAMES),
      "history_frames is %d, expected %d to the limit of %d", kept, FASTBEV_MIN_HISTORY_FRAMES,
      FASTBEV_MAX_HISTORY_FRAMES);
  const Device device{options->device, options->stream};
  if (!device.is_host()) FASTBEV_ON_CUDA(require_device(device.index));
  FASTBEV_REQUIRE(options->cuda_graph == 0 || (!device.is_host() && device.stream != nullptr),
                  "cuda_graph needs a CUDA device, and a stream other than the default one");
  return device;
}

template <class Body>
fastbev_status with(fastbev_pipeline* pipeline, const Body& body) {
  return guarded([&] {
    FASTBEV_NOT_NULL(pipeline);
    const Selected selected(pipeline->device());
    body();
  });
}

}  // namespace

fastbev_status fastbev_pipeline_open(const fastbev_bundle* bundle, const fastbev_engine* engine,
                                     const fastbev_pipeline_options* options,
                                     fastbev_pipeline** pipeline) {
  return guarded([&] {
    FASTBEV_NOT_NULL(pipeline);
    *pipeline = nullptr;
    const Selected selected(checked_device(bundle, engine, options));
    *pipeline = new fastbev_pipeline(bundle->shared, *engine, *options);
  });
}

void fastbev_pipeline_close(fastbev_pipeline* pipeline) {
  if (pipeline == nullptr) return;
  std::optional<Selected> selected;
  guarded([&] { selected.emplace(pipeline->device()); });
  delete pipeline;
}

fastbev_status fastbev_pipeline_submit(fastbev_pipeline* pipeline, const fastbev_frame* frame) {
  return with(pipeline, [&] {
    FASTBEV_NOT_NULL(frame);
    pipeline->submit(*frame);
  });
}

fastbev_status fastbev_pipeline_collect(fastbev_pipeline* pipeline, fastbev_result* result) {
  const char* lacks = "";
  if (result != nullptr) *result = {};
  const fastbev_status status = with(pipeline, [&] {
    FASTBEV_NOT_NULL(result);
    lacks = pipeline->collect(*result);
  });
  return *lacks != '\0' ? record_failure(FASTBEV_DEGRADED, lacks) : status;
}

fastbev_status fastbev_pipeline_step(fastbev_pipeline* pipeline, const fastbev_frame* frame,
                                     fastbev_result* result) {
  if (result != nullptr) *result = {};
  const fastbev_status status = with(pipeline, [&] {
    FASTBEV_NOT_NULL(frame);
    FASTBEV_NOT_NULL(result);
    if (pipeline->in_flight() > 0) {
      fail(FASTBEV_OUT_OF_ORDER, "a frame is in flight: collect it before a step");
    }
    pipeline->submit(*frame);
  });
  return status == FASTBEV_OK ? fastbev_pipeline_collect(pipeline, result) : status;
}

fastbev_status fastbev_pipeline_output(const fastbev_pipeline* pipeline, const char* name,
                                       fastbev_tensor* output) {
  return guarded([&] {
    FASTBEV_NOT_NULL(output);
    *output = {};
    FASTBEV_NOT_NULL(pipeline);
    FASTBEV_NOT_NULL(name);
    *output = pipeline->output(name);
  });
}

fastbev_status fastbev_pipeline_reset(fastbev_pipeline* pipeline) {
  return with(pipeline, [&] { pipeline->reset(); });
}

fastbev_status fastbev_pipeline_set_rig(fastbev_pipeline* pipeline, const fastbev_rig* rig) {
  return with(pipeline, [&] {
    FASTBEV_NOT_NULL(rig);
    pipeline->set_rig(*rig);
  });
}

fastbev_status fastbev_pipeline_tensor(const fastbev_pipeline* pipeline, const char* name,
                                       fastbev_tensor* tensor) {
  return guarded([&] {
    FASTBEV_NOT_NULL(pipeline);
    FASTBEV_NOT_NULL(name);
    FASTBEV_NOT_NULL(tensor);
    const TensorId id = pipeline->surroundings().bundle.program.find_tensor(name);
    FASTBEV_REQUIRE(id != kNoTensor, "the bundle has no tensor %.100s", name);
    *tensor = pipeline->surroundings().tensor(id);
  });
}

size_t fastbev_pipeline_arena_bytes(const fastbev_pipeline* pipeline) {
  return pipeline != nullptr ? pipeline->surroundings().arena.device_bytes() : 0;
}

fastbev_status fastbev_bundle_verify(const fastbev_bundle* bundle, const fastbev_engine* engine,
                                     const fastbev_pipeline_options* options,
                                     fastbev_verification* verification) {
  return guarded([&] {
    FASTBEV_NOT_NULL(verification);
    *verification = {{}, 0, -1};
    std::fill_n(verification->errors, FASTBEV_MAX_STAGES, -1.0);
    const Selected selected(checked_device(bundle, engine, options));
    const References& references = bundle->shared->references;
    if (references.frames.empty()) fail(FASTBEV_BAD_FORMAT, "the bundle has no reference frames");
    verification->tolerance = references.tolerance;
    fastbev_pipeline_options own{};
    own.device = options->device;
    own.stream = options->stream;
    own.cuda_graph = options->cuda_graph;
    own.history_frames = greater(int32_t(references.frames.size()), FASTBEV_MIN_HISTORY_FRAMES);
    verify(*std::make_unique<Pipeline>(bundle->shared, *engine, own), *verification);
  });
}
