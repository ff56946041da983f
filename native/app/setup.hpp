#pragma once

#include "networks.hpp"

namespace fastbev::app {

enum class Replay { kRefused, kAllowed };

Options provider_options(Replay replay = Replay::kRefused);
Options reuse_options();

// What every command starts from: the bundle, the engine, and a stream on its device.
class Setup {
 public:
  explicit Setup(const Arguments& arguments, Replay replay = Replay::kRefused);

  bool reuses() const;

  // Both tell where the graphs ran, so they follow a run. The first prints to standard error.
  void print_placements() const;
  std::string placements_json() const;
  // To standard error, if reuse is on.
  void print_work_share(double mean) const;

  const Bundle bundle;
  const fastbev_bundle_info info;
  const std::unique_ptr<Networks> engine;  // null with --provider replay
  fastbev_pipeline_options options;

 private:
  std::optional<Stream> stream_;
};

}  // namespace fastbev::app
