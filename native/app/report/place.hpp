// Memory and copies that are the same to use on the host and on a GPU.
#pragma once

#include <cstring>

#include "fastbev.hpp"

namespace fastbev::app {

struct Place {
  int32_t device;
  fastbev_stream stream;

  bool is_host() const { return device == FASTBEV_HOST; }
  void synchronize() const {
    if (!is_host()) check(fastbev_stream_synchronize(device, stream));
  }
  // To or from the host, and complete on return.
  void transfer(void* to, const void* from, size_t size) const {
    if (is_host()) return static_cast<void>(std::memcpy(to, from, size));
    check(fastbev_cuda_copy(device, to, from, size, stream));
    synchronize();
  }
  // Within the device's memory, and only queued on a GPU.
  void copy(void* to, const void* from, size_t size) const {
    if (!is_host() && size % 16 != 0) {
      return check(fastbev_cuda_copy(device, to, from, size, stream));
    }
    const auto bytes = [&](const void* data) {
      return fastbev_tensor{
          const_cast<void*>(data), FASTBEV_UINT8, device, 1, {int64_t(size)}, {1}};
    };
    const fastbev_tensor source = bytes(from), destination = bytes(to);
    check(fastbev_copy_kernel(&source, &destination, stream));
  }
};

class Memory {
 public:
  Memory() = default;
  Memory(int32_t device, size_t size) : size_(size) {
    if (device == FASTBEV_HOST) {
      on_host_.assign(size, 1);
    } else {
      on_device_ = DeviceBuffer(device, size);
    }
  }
  Memory(const Place& place, const std::vector<uint8_t>& bytes)
      : Memory(place.device, bytes.size()) {
    place.transfer(data(), bytes.data(), size_);
  }

  uint8_t* data() {
    return on_host_.empty() ? static_cast<uint8_t*>(on_device_.get()) : on_host_.data();
  }
  size_t size() const { return size_; }

 private:
  size_t size_ = 0;
  std::vector<uint8_t> on_host_;
  DeviceBuffer on_device_;
};

inline size_t elements_of(const fastbev_tensor& tensor) {
  size_t count = 1;
  for (int32_t axis = 0; axis < tensor.rank; ++axis) count *= tensor.shape[axis];
  return count;
}

}  // namespace fastbev::app
