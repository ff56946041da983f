#include <cmath>

#include "report/findings.hpp"

namespace fastbev::app {
namespace {

constexpr const char* kQuantityKeys[kQuantities] = {
    "gpu_mhz",     "memory_mhz",  "cpu_mhz",           "watts",           "gpu_percent",
    "gpu_celsius", "cpu_celsius", "throttled_percent", "host_memory_mib", "device_memory_mib"};

std::string json_of(bool value) { return value ? "true" : "false"; }
std::string json_of(const Reading& value) { return value ? json_number(*value, "%.6g") : "null"; }

std::string json_of(const Texts& texts) {
  Texts quoted;
  for (const std::string& text : texts) quoted.push_back(json_text(text));
  return json_list(quoted);
}

std::string json_of(const Spread& spread) {
  return json_object({{"median_ms", json_number(spread.median, "%.6g")},
                      {"p999_ms", json_number(spread.tail, "%.6g")},
                      {"max_ms", json_number(spread.most, "%.6g")}});
}

std::string json_of(const Range& range) {
  if (range.samples == 0) return "null";
  return json_object({{"min", json_number(range.least)},
                      {"mean", json_number(range.mean())},
                      {"max", json_number(range.most)},
                      {"samples", std::to_string(range.samples)}});
}

std::string json_of(const Findings& findings, const Phase& phase) {
  JsonMembers stages, sensors;
  for (size_t n = 0; n < phase.stages.size(); ++n) {
    stages.emplace_back(findings.stages[n], json_of(phase.stages[n]));
  }
  for (size_t n = 0; n < kQuantities; ++n) {
    sensors.emplace_back(kQuantityKeys[n], json_of(phase.readings[n]));
  }
  return json_object({{"frames", std::to_string(phase.frames)},
                      {"seconds", json_number(phase.seconds)},
                      {"stages", json_object(stages)},
                      {"bev_generation", json_of(phase.bev)},
                      {"frame", json_of(phase.frame)},
                      {"boxes", json_of(phase.boxes)},
                      {"tiles", json_of(phase.tiles)},
                      {"frames_with_history", std::to_string(phase.frames_with_history)},
                      {"host_sweep_bytes", std::to_string(phase.host_sweep_bytes)},
                      {"device_sweep_bytes", std::to_string(phase.device_sweep_bytes)},
                      {"host_load_gb_s", json_number(phase.host_load)},
                      {"device_load_gb_s", json_number(phase.device_load)},
                      {"sensors", json_object(sensors)}});
}

std::string json_of(const Comparison& comparison) {
  return json_object({{"tensor", json_text(comparison.tensor)},
                      {"stage", json_text(comparison.stage)},
                      {"against", json_text(comparison.against_cpu ? "cpu" : "reference")},
                      {"psnr_db", json_number(comparison.psnr, "%.2f")},
                      {"identical", json_of(comparison.psnr == INFINITY)}});
}

}  // namespace

std::string as_json(const Findings& findings, const Verdict& verdict) {
  JsonMembers system, conditions;
  Texts soak, comparisons;
  for (const Fact& fact : facts(findings)) {
    system.emplace_back(fact.key, fact.text.empty() ? "null" : json_text(fact.text));
  }
  for (const Phase& phase : findings.phases) {
    conditions.emplace_back(phase.condition.name, json_of(findings, phase));
  }
  for (const Phase& phase : findings.soak) soak.push_back(json_of(findings, phase));
  for (const Comparison& each : findings.accuracy.comparisons) comparisons.push_back(json_of(each));
  const auto limited = [](const Reading& most, double limit) {
    return json_object({{"max_ms", json_of(most)}, {"limit_ms", json_of(Reading(limit))}});
  };
  const auto first = findings.stages.begin();
  return json_object(
             {{"format", "1"},
              {"kind", json_text("report")},
              {"verdict", json_text(verdict.word())},
              {"claim", json_text("a measured worst case, not a proven bound")},
              {"networks_run", json_of(!findings.replayed)},
              {"failures", json_of(verdict.failures)},
              {"no_evidence", json_of(verdict.gaps)},
              {"bev_generation", limited(verdict.bev, findings.bev_limit)},
              {"frame", findings.replayed ? "null" : limited(verdict.frame, findings.frame_limit)},
              {"bev_stages", json_of(Texts(first, first + findings.bev_stages))},
              {"stream_held", json_of(findings.gated)},
              {"max_boxes", std::to_string(findings.max_boxes)},
              {"tile_count", std::to_string(findings.tile_count)},
              {"system", json_object(system)},
              {"providers", findings.placements},
              {"memory",
               json_object({{"peak_host_mib", json_of(verdict.host_memory)},
                            {"peak_device_mib", json_of(verdict.device_memory)},
                            {"arena_bytes", std::to_string(findings.arena_bytes)},
                            {"stand_in_bytes", std::to_string(findings.stand_in_bytes)}})},
              {"accuracy", json_list(comparisons)},
              {"soak", json_list(soak)},
              {"conditions", json_object(conditions)}}) +
         "\n";
}

}  // namespace fastbev::app
