// A discrete GPU's sensors, from the driver's NVML if it is there.
#include <dlfcn.h>

#include "report/board.hpp"

namespace fastbev::app {
namespace {

constexpr int kSmClock = 1, kRamClock = 2, kDie = 0;
// The power cap, and the hardware's and the driver's slowdowns for heat and power.
constexpr unsigned long long kThrottleReasons = 0x4 | 0x8 | 0x20 | 0x40 | 0x80;

struct Nvml {
  void* library;
  void* gpu = nullptr;

  template <class... Values>
  bool call(const char* name, Values... values) const {
    const auto function = reinterpret_cast<int (*)(Values...)>(dlsym(library, name));
    return function != nullptr && function(values...) == 0;
  }

  template <class... Values>
  Reading read(const char* name, double scale, Values... values) const {
    unsigned found[2] = {};  // the utilisation comes with that of the memory
    if (!call(name, gpu, values..., &found[0])) return std::nullopt;
    return found[0] * scale;
  }
};

}  // namespace

void add_nvml(Board& board, const std::string& bus_id) {
  Nvml nvml{dlopen("libnvidia-ml.so.1", RTLD_NOW)};
  if (nvml.library == nullptr || !nvml.call("nvmlInit_v2")) return;
  if (char text[96] = "";
      nvml.call("nvmlSystemGetDriverVersion", &text[0], unsigned{sizeof text})) {
    board.driver = text;
  }
  // NVML does not number the GPUs as CUDA does.
  if (!nvml.call("nvmlDeviceGetHandleByPciBusId_v2", bus_id.c_str(), &nvml.gpu)) return;
  if (const Reading watts = nvml.read("nvmlDeviceGetEnforcedPowerLimit", 1e-3)) {
    board.power_mode = formatted("a limit of %.0f W", *watts);
  }
  board.power_source = "the GPU's board";
  auto& sensors = board.sensors;
  sensors[kGpuClock] = [=] { return nvml.read("nvmlDeviceGetClockInfo", 1, kSmClock); };
  sensors[kMemoryClock] = [=] { return nvml.read("nvmlDeviceGetClockInfo", 1, kRamClock); };
  sensors[kPower] = [=] { return nvml.read("nvmlDeviceGetPowerUsage", 1e-3); };
  sensors[kGpuLoad] = [=] { return nvml.read("nvmlDeviceGetUtilizationRates", 1); };
  sensors[kGpuTemperature] = [=] { return nvml.read("nvmlDeviceGetTemperature", 1, kDie); };
  sensors[kThrottled] = [=]() -> Reading {
    unsigned long long reasons = 0;
    if (!nvml.call("nvmlDeviceGetCurrentClocksThrottleReasons", nvml.gpu, &reasons)) return {};
    return (reasons & kThrottleReasons) != 0 ? 100 : 0;
  };
}

}  // namespace fastbev::app
