// Checks on callers' tensors. A kernel may index anything that passed them.
#pragma once

#include <initializer_list>

#include "core/error.hpp"

namespace fastbev::detail {

constexpr int64_t kAnySize = -1;

int element_size(int32_t dtype);
const char* dtype_name(int32_t dtype);

class CheckedTensor {
 public:
  // axes, such as "(B, N, C, h, w)", is for messages.
  CheckedTensor(const fastbev_tensor* tensor, const char* name, const char* axes,
                std::initializer_list<int64_t> shape);

  const fastbev_tensor* operator->() const { return tensor_; }
  // The same argument of a call, even if the caller gave one tensor for two.
  bool is(const CheckedTensor& other) const { return name_ == other.name_; }
  bool empty() const { return begin_ == end_; }
  bool overlaps(const void* data, size_t size) const {
    const auto start = reinterpret_cast<uintptr_t>(data);
    return size > 0 && start < end_ && (start >= begin_ || begin_ - start < size);
  }

  void require_dtype(int32_t dtype) const;
  void require_floating() const;
  void require_data() const;  // floating or uint8
  void require_float32_or(int32_t dtype) const;
  void require_rows(int channel_axis) const;
  void require_narrow() const;              // offsets within one sample fit 32 bits
  void require_batch(int64_t batch) const;  // or 1, which serves any
  void require_device_of(const CheckedTensor& other) const;
  void require_writable() const;
  // On the input's device, and apart from it.
  void require_output_for(const CheckedTensor& input) const;

 private:
  void require_shape(const char* axes, std::initializer_list<int64_t> shape) const;
  void find_extent();

  const fastbev_tensor* tensor_;
  const char* name_;
  uintptr_t begin_ = 0, end_ = 0;
};

fastbev_tensor dense_tensor(void* data, int32_t dtype, int device, const int64_t* shape, int rank);

}  // namespace fastbev::detail
