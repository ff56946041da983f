#include "report/disturbances.hpp"

#include <sched.h>

#include <map>

#include "report/contents.hpp"
#include "report/gpu.hpp"
#include "report/system_files.hpp"

namespace fastbev::app {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20, kLine = 64, kSlice = 16 * kMebibyte;

size_t l2_bytes(int32_t device) {
  fastbev_device_info info{};
  check(fastbev_cuda_device_info(device, &info));
  return info.l2_bytes;
}

// Of every cache that this process's cores have, since one level need not hold what another does.
size_t host_cache_bytes() {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::map<std::string, size_t> kibibytes;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const std::string folder = formatted("/sys/devices/system/cpu/cpu%d/cache", cpu);
    for (const std::string& cache : entries(folder, "index")) {
      const std::string size = text_in(cache + "/size");
      kibibytes[cache.substr(folder.size()) + " " + text_in(cache + "/shared_cpu_list")] =
          to_whole(size.substr(0, size.find('K'))).value_or(0);
    }
  }
  size_t total = 0;
  for (const auto& [cache, size] : kibibytes) total += size * 1024;
  return total;
}

// Linux lists no system cache, such as an Orin's 4 MiB, and on some machines no cache at all.
size_t host_sweep_bytes() {
  return std::max<size_t>((2 * host_cache_bytes() + kMebibyte - 1) / kMebibyte, 32) * kMebibyte;
}

// A load from each line. A large copy would not do, since it may write past the caches.
void read_lines(const volatile uint8_t* bytes, size_t size) {
  for (size_t i = 0; i < size; i += kLine) (void)bytes[i];
}

}  // namespace

Sweeper::Sweeper(const Place& place)
    : place_(place),
      on_host_(FASTBEV_HOST, host_sweep_bytes()),
      on_device_(place.is_host() ? Memory() : Memory(place.device, 2 * l2_bytes(place.device))) {}

void Sweeper::sweep() {
  if (!place_.is_host()) {
    // The copy kernel would not do: it marks its lines as the first to be evicted.
    gpu::queue_clear(place_.device, place_.stream, on_device_.data(), on_device_.size());
  }
  // By libfastbev's threads, each of which has caches of its own, and last by this one.
  const uint8_t* const bytes = on_host_.data();
  in_parallel(int64_t(on_host_.size() / kMebibyte),
              [&](int64_t part) { read_lines(bytes + part * kMebibyte, kMebibyte); });
  read_lines(bytes, 4 * kMebibyte);
  place_.synchronize();
}

int Load::threads() { return std::max(fastbev_cpu_threads() / 2, 1); }

Load::Load(int32_t device) {
  try {
    for (int n = 0; n < threads(); ++n) {
      on_host_.push_back(std::async(std::launch::async, &Load::load_host, this));
    }
    if (device != FASTBEV_HOST) {
      on_device_ = std::async(std::launch::async, &Load::load_device, this, device);
    }
  } catch (...) {
    stopping_ = true;
    throw;
  }
  // No frame is timed before every worker is at work, or has failed.
  const auto ended = [](const std::future<double>& worker) {
    return worker.valid() &&
           worker.wait_for(std::chrono::milliseconds(1)) == std::future_status::ready;
  };
  while (started_ < threads() + int{on_device_.valid()}) {
    if (ended(on_device_) || std::any_of(on_host_.begin(), on_host_.end(), ended)) stop();
  }
}

Load::Rates Load::stop() {
  stopping_ = true;
  Rates rates;
  for (std::future<double>& worker : on_host_) rates.host += worker.get();
  if (on_device_.valid()) rates.device = on_device_.get();
  return rates;
}

// `round` gives the bytes that it copied.
template <class Round>
double Load::repeat(const Round& round) {
  const auto start = std::chrono::steady_clock::now();
  double bytes = round();
  ++started_;
  while (!stopping_) bytes += round();
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
  return 2 * bytes / spent.count() / 1e9;
}

double Load::load_host() {
  Memory from(FASTBEV_HOST, kSlice), to(FASTBEV_HOST, kSlice);
  return repeat([&] {
    std::memcpy(to.data(), from.data(), kSlice);
    asm volatile("" : : "r"(to.data()) : "memory");  // or the copy could be optimised away
    return double{kSlice};
  });
}

double Load::load_device(int32_t device) {
  constexpr size_t kLaunches = 64;
  const size_t slices = l2_bytes(device) / kSlice + 2;
  Memory from(device, slices * kSlice), to(device, slices * kSlice);
  const Stream stream(device);
  const Place place{device, stream.get()};
  gpu::queue_clear(device, place.stream, from.data(), from.size());
  return repeat([&] {
    for (size_t n = 0; n < kLaunches; ++n) {
      place.copy(to.data() + n % slices * kSlice, from.data() + n % slices * kSlice, kSlice);
    }
    place.synchronize();
    return double{kLaunches * kSlice};
  });
}

}  // namespace fastbev::app
