// What makes a frame slower without changing its input.
#pragma once

#include <atomic>
#include <future>

#include "report/place.hpp"

namespace fastbev::app {

// Pushes the last frame's data out of the caches.
class Sweeper {
 public:
  explicit Sweeper(const Place& place);
  // Complete on return.
  void sweep();
  size_t host_bytes() const { return on_host_.size(); }
  size_t device_bytes() const { return on_device_.size(); }

 private:
  Place place_;
  Memory on_host_, on_device_;
};

// Copies memory without a pause while it lives: on half of the cores, and on a second stream.
class Load {
 public:
  struct Rates {
    double host = 0, device = 0;  // GB/s, read and written
  };

  explicit Load(int32_t device);
  ~Load() { stopping_ = true; }
  // Throws what a worker threw.
  Rates stop();

  static int threads();

 private:
  template <class Round>
  double repeat(const Round& round);
  double load_host();
  double load_device(int32_t device);

  std::atomic<bool> stopping_{false};
  std::atomic<int> started_{0};
  std::vector<std::future<double>> on_host_;
  std::future<double> on_device_;
};

}  // namespace fastbev::app
