#include "commands.hpp"
#include "frames.hpp"
#include "output.hpp"
#include "percentile.hpp"
#include "setup.hpp"

namespace fastbev::app {
namespace {

// The milliseconds that a stage, or the whole frame, took each time.
struct Series {
  std::string name;
  std::vector<double> sorted;

  std::string json() const {
    return json_object({{"median_ms", json_number(percentile(sorted, 500))},
                        {"p99_ms", json_number(percentile(sorted, 990))},
                        {"max_ms", json_number(sorted.back())}});
  }
  std::string row() const {
    return formatted("%-12s %10.3f %10.3f %10.3f", name.c_str(), percentile(sorted, 500),
                     percentile(sorted, 990), sorted.back());
  }
};

struct Times {
  Series frame{"frame", {}};
  std::vector<Series> stages;
  size_t arena_bytes = 0;
  double work_share = 0;
};

Times measure(Setup& setup, const Arguments& arguments) {
  const int64_t count = arguments.whole("--frames", 100, 1, 1000000);
  const int64_t warm_up = arguments.whole("--warm-up", 5, 0, 1000000);
  const Cameras cameras(setup.info.rig, arguments);
  const auto source = open_source(arguments, setup.bundle, cameras, true);
  Frame frame(cameras, setup.options.device);
  fastbev_pipeline_options options = setup.options;
  options.rig = &cameras.rig();
  options.timers = 1;
  Pipeline pipeline(setup.bundle, *setup.engine, options);
  setup.print_placements();

  Times times;
  times.arena_bytes = pipeline.arena_bytes();
  for (int32_t n = 0; n < setup.info.stage_count; ++n)
    times.stages.push_back({setup.info.stages[n], {}});
  for (int64_t n = -warm_up; n < count && source->next(frame, [] {}); ++n) {
    const auto start = std::chrono::steady_clock::now();
    const Result result = pipeline.step(frame.described());
    const std::chrono::duration<double, std::milli> spent =
        std::chrono::steady_clock::now() - start;
    if (result.degraded) throw std::runtime_error(std::string("cannot time it: ") + result.message);
    if (n < 0) continue;
    times.frame.sorted.push_back(spent.count());
    times.work_share += result.work_share;
    const float* milliseconds = result.stage_milliseconds;
    for (Series& stage : times.stages) stage.sorted.push_back(*milliseconds++);
  }
  if (times.frame.sorted.empty()) throw std::runtime_error("no frame came after the warm-up");
  times.work_share /= double(times.frame.sorted.size());
  setup.print_work_share(times.work_share);
  std::sort(times.frame.sorted.begin(), times.frame.sorted.end());
  for (Series& stage : times.stages) std::sort(stage.sorted.begin(), stage.sorted.end());
  return times;
}

std::string as_json(const Setup& setup, const Times& times) {
  JsonMembers stages;
  for (const Series& stage : times.stages) stages.emplace_back(stage.name, stage.json());
  return json_object({{"format", "1"},
                      {"frames", std::to_string(times.frame.sorted.size())},
                      {"frame", times.frame.json()},
                      {"stages", json_object(stages)},
                      {"work_share", json_number(times.work_share)},
                      {"providers", setup.placements_json()},
                      {"precision", json_text(setup.info.precision)},
                      {"arena_bytes", std::to_string(times.arena_bytes)},
                      {"onnxruntime", json_text(onnxruntime_version())}});
}

std::string as_table(const Times& times) {
  Texts lines = {formatted("%-12s %10s %10s %10s", "ms", "median", "99%", "maximum")};
  for (const Series& stage : times.stages) lines.push_back(stage.row());
  lines.push_back(times.frame.row());
  lines.push_back(formatted("over %zu frames", times.frame.sorted.size()));
  return joined(lines, "\n");
}

int time_frames(const Arguments& arguments) {
  Setup setup(arguments);
  Output output("-", {arguments.bundle()});
  const Times times = measure(setup, arguments);
  output.write_line(arguments.has("--json") ? as_json(setup, times) : as_table(times));
  return 0;
}

}  // namespace

Command time_command() {
  const Options options = {{"--frames", "N", "how many to time; default 100"},
                           {"--warm-up", "N", "how many to run first; default 5"},
                           {"--json", nullptr, "print JSON"}};
  return {"time", "Gives the median, 99th percentile and maximum of the frame and of each stage.",
          options + source_options() + reuse_options() + provider_options(), time_frames};
}

}  // namespace fastbev::app
