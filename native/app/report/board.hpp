// What the machine says about itself.
#pragma once

#include <array>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "text.hpp"

namespace fastbev::app {

enum Quantity {
  kGpuClock,
  kMemoryClock,
  kCpuClock,
  kPower,
  kGpuLoad,
  kGpuTemperature,
  kCpuTemperature,
  kThrottled,  // 0 or 100, so that its mean is the share of the samples
  kHostMemory,
  kDeviceMemory,
  kQuantities
};

using Reading = std::optional<double>;

// A text that cannot be read is empty, and a sensor that is missing is null.
struct Board {
  std::string model, processor, kernel, release, gpu, driver, cuda, power_mode, power_source;
  std::array<std::function<Reading()>, kQuantities> sensors;
};

// The system's files lie under `root`.
Board find_board(const std::string& root, int32_t device);
// False if it is not a Jetson.
bool add_jetson(Board& board, const std::string& root);
void add_nvml(Board& board, const std::string& bus_id);

struct Range {
  int64_t samples = 0;
  double least = 0, most = 0, sum = 0;

  void add(double value);
  double mean() const { return sum / double(samples); }
};
using Readings = std::array<Range, kQuantities>;

// Reads every sensor on a thread of its own: at the start, at intervals, and at the end.
class Sampler {
 public:
  explicit Sampler(const Board& board);
  ~Sampler() { stop(); }
  const Readings& stop();

 private:
  void sample();

  const Board& board_;
  Readings readings_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace fastbev::app
