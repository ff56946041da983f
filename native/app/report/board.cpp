#include "report/board.hpp"

#include <sys/utsname.h>

#include "fastbev.hpp"
#include "report/gpu.hpp"
#include "report/system_files.hpp"

namespace fastbev::app {
namespace {

constexpr std::chrono::milliseconds kSamplePeriod{200};

// Some sandboxes keep no high-water mark.
Reading host_mebibytes() {
  const auto field = [](const char* key) { return number_in("/proc/self/status", 0x1p-10, key); };
  return std::max(field("VmHWM"), field("VmRSS"));
}

void add_gpu(Board& board, int32_t device) {
  fastbev_device_info info{};
  check(fastbev_cuda_device_info(device, &info));
  board.gpu =
      formatted("%s, sm_%d, %d SMs", info.name, info.compute_capability, info.multiprocessors);
  board.cuda = gpu::versions();
  board.sensors[kDeviceMemory] = [device, before = gpu::used_bytes(device)]() -> Reading {
    const Reading now = gpu::used_bytes(device);
    if (!before || !now) return std::nullopt;
    return (*now - *before) * 0x1p-20;
  };
}

}  // namespace

Board find_board(const std::string& root, int32_t device) {
  Board board;
  // /proc/device-tree is an absolute link to this, and would lead out of `root`.
  board.model = text_in(root + "/sys/firmware/devicetree/base/model");
  if (board.model.empty()) board.model = text_in(root + "/sys/class/dmi/id/product_name");
  board.processor = text_in(root + "/proc/cpuinfo", "model name");
  if (utsname system{}; uname(&system) == 0) {
    board.kernel = joined({system.sysname, system.release, system.machine}, " ");
  }
  board.sensors[kCpuClock] = greatest(entries(root + "/sys/devices/system/cpu/cpufreq", "policy"),
                                      "scaling_cur_freq", 1e-3);
  const Texts zones = entries(root + "/sys/class/thermal", "thermal_zone");
  // JetPack 5's name comes first, then JetPack 6's.
  board.sensors[kCpuTemperature] =
      greatest(labelled(zones, "type", {"CPU-therm", "cpu-thermal", "x86_pkg_temp"}), "temp", 1e-3);
  board.sensors[kGpuTemperature] =
      greatest(labelled(zones, "type", {"GPU-therm", "gpu-thermal"}), "temp", 1e-3);
  board.sensors[kHostMemory] = host_mebibytes;
  const bool is_jetson = add_jetson(board, root);
  if (device == FASTBEV_HOST) return board;
  add_gpu(board, device);
  if (!is_jetson) add_nvml(board, gpu::bus_id(device));
  return board;
}

void Range::add(double value) {
  least = samples == 0 ? value : std::min(least, value);
  most = samples == 0 ? value : std::max(most, value);
  sum += value;
  ++samples;
}

Sampler::Sampler(const Board& board) : board_(board) {
  thread_ = std::thread([this] {
    for (bool last = false; !last;) {
      sample();
      std::unique_lock lock(mutex_);
      last = wake_.wait_for(lock, kSamplePeriod, [this] { return stopping_; });
    }
    sample();
  });
}

const Readings& Sampler::stop() {
  if (!thread_.joinable()) return readings_;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
  return readings_;
}

void Sampler::sample() {
  constexpr double kSwitchedOff = -200;  // a Jetson's zone without power reads -256 degrees
  for (size_t quantity = 0; quantity < kQuantities; ++quantity) {
    const Reading value = board_.sensors[quantity] ? board_.sensors[quantity]() : std::nullopt;
    const bool is_temperature = quantity == kGpuTemperature || quantity == kCpuTemperature;
    if (value && !(is_temperature && *value < kSwitchedOff)) readings_[quantity].add(*value);
  }
}

}  // namespace fastbev::app
