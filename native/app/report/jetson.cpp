// A Jetson's sensors, where JetPack 5 and 6 keep them.
#include <algorithm>
#include <map>

#include "report/system_files.hpp"

namespace fastbev::app {
namespace {

std::string power_mode(const std::string& root) {
  const Reading mode = number_in(root + "/var/lib/nvpmodel/status", 1, "pmode");
  if (!mode) return "";
  const std::string name =
      text_in(root + "/etc/nvpmodel.conf", formatted("POWER_MODEL ID=%.0f NAME=", *mode));
  return formatted("nvpmodel %.0f", *mode) +
         (name.empty() ? "" : ", " + name.substr(0, name.find_first_of(" >")));
}

// An Orin NX or Nano measures its whole input. An AGX Orin has three rails, and others within them.
void add_power(Board& board, const Texts& monitors) {
  std::map<std::string, std::pair<std::string, std::string>> rails;
  for (const std::string& monitor : labelled(monitors, "name", {"ina3221"})) {
    for (const std::string channel : {"1", "2", "3"}) {
      rails[text_in(monitor + "/in" + channel + "_label")] = {
          monitor + "/in" + channel + "_input", monitor + "/curr" + channel + "_input"};
    }
  }
  const Texts names = rails.count("VDD_IN") != 0
                          ? Texts{"VDD_IN"}
                          : Texts{"VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"};
  if (!std::all_of(names.begin(), names.end(), [&](auto& name) { return rails.count(name); }))
    return;
  board.power_source = joined(names, " + ");
  board.sensors[kPower] = [=]() -> Reading {
    double watts = 0;
    for (const std::string& name : names) {
      const auto& [voltage, current] = rails.at(name);
      const Reading volts = number_in(voltage, 1e-3), amperes = number_in(current, 1e-3);
      if (!volts || !amperes) return std::nullopt;
      watts += *volts * *amperes;
    }
    return watts;
  };
}

// Heat engages a cooling device that caps a clock. Too much current only shows in a counter.
void add_throttling(Board& board, const std::string& root, const Texts& monitors) {
  Texts caps;
  for (const std::string& device : entries(root + "/sys/class/thermal", "cooling_device")) {
    const std::string type = text_in(device + "/type");
    const auto has = [&](const char* part) { return type.find(part) != type.npos; };
    if (has("throttle-alert") || has("cpufreq") || has("devfreq")) caps.push_back(device);
  }
  const auto surges = [counters = labelled(monitors, "name", {"soctherm_oc"})] {
    Reading total;
    for (const char* file : {"oc1_event_cnt", "oc2_event_cnt", "oc3_event_cnt"}) {
      if (const Reading count = greatest(counters, file, 1)()) total = total.value_or(0) + *count;
    }
    return total;
  };
  board.sensors[kThrottled] = [capped = greatest(caps, "cur_state", 1), surges,
                               before = surges()]() mutable -> Reading {
    const Reading state = capped(), now = surges();
    const bool surged = before && now > before;
    if (now) before = now;
    if (!state && !now) return std::nullopt;
    return surged || state > 0.0 ? 100 : 0;
  };
}

}  // namespace

bool add_jetson(Board& board, const std::string& root) {
  // 17000000.ga10b in JetPack 5, and 17000000.gpu in JetPack 6.
  const Texts gpus = entries(root + "/sys/class/devfreq", "17000000.");
  board.release = text_in(root + "/etc/nv_tegra_release", "# ");
  if (gpus.empty() && board.release.empty()) return false;
  board.power_mode = power_mode(root);
  board.sensors[kGpuClock] = greatest(gpus, "cur_freq", 1e-6);
  board.sensors[kGpuLoad] = greatest(gpus, "device/load", 0.1);
  board.sensors[kMemoryClock] =
      greatest({root + "/sys/kernel/debug/bpmp/debug/clk/emc"}, "rate", 1e-6);
  const Texts monitors = entries(root + "/sys/class/hwmon", "hwmon");
  add_power(board, monitors);
  add_throttling(board, root, monitors);
  return true;
}

}  // namespace fastbev::app
