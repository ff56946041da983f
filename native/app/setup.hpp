#pragma once

#include "ort_engine.hpp"

namespace fastbev::app {

Options reuse_options();

// What every command starts from: the bundle, the engine, and a stream on its device.
class Setup {
 public:
  explicit Setup(const Arguments& arguments);

  // Both tell where the graphs ran, so they follow a run. The first prints to standard error.
  void print_placements() const;
  std::string placements_json() const;
  // To standard error, if reuse is on.
  void print_work_share(double mean) const;

  const Bundle bundle;
  const fastbev_bundle_info info;
  OrtEngine engine;
  fastbev_pipeline_options options;

 private:
  std::optional<Stream> stream_;
};

}  // namespace fastbev::app
