// Values made on first use. There is no lock, so a fork cannot catch one held.
#pragma once

#include <atomic>
#include <memory>

namespace fastbev::detail {

template <class T>
class Lazy {
 public:
  Lazy() = default;
  Lazy(const Lazy&) = delete;
  Lazy& operator=(const Lazy&) = delete;
  ~Lazy() { delete value_.load(); }

  // Threads that race may each call make; one result is kept.
  template <class Make>
  T& get(Make&& make) const {
    T* present = value_.load(std::memory_order_acquire);
    if (present != nullptr) return *present;
    std::unique_ptr<T> made = make();
    return value_.compare_exchange_strong(present, made.get()) ? *made.release() : *present;
  }

 private:
  mutable std::atomic<T*> value_{nullptr};
};

constexpr int kMaxDevices = 32;

// What a handle keeps on a CUDA device. Host code owns it without knowing its type.
struct DeviceResource {
  virtual ~DeviceResource() = default;
};

class PerDevice {
 public:
  template <class Resource, class... Arguments>
  Resource& get(int device, const Arguments&... arguments) const {
    return static_cast<Resource&>(
        slots_[device].get([&] { return std::make_unique<Resource>(arguments...); }));
  }

 private:
  Lazy<DeviceResource> slots_[kMaxDevices];
};

}  // namespace fastbev::detail
