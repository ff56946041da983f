// Lays arrays out in the caller's scratch memory.
#pragma once

#include "core/error.hpp"
#include "fastbev_operators.h"

namespace fastbev::detail {

class Workspace {
 public:
  Workspace(fastbev_workspace* given, int device) : given_(given), device_(device) {}

  // The array may be used once `commit` has returned.
  template <class T>
  T* take(size_t count) {
    const auto start = reinterpret_cast<uintptr_t>(given_ != nullptr ? given_->data : nullptr);
    const uintptr_t array = aligned(start) + size_;
    size_ += aligned(count * sizeof(T));
    return reinterpret_cast<T*>(array);
  }

  // Fails with FASTBEV_SHORT_WORKSPACE unless everything taken fits.
  void commit() const;

 private:
  static constexpr size_t kAlignment = 256;
  static size_t aligned(size_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

  fastbev_workspace* given_;
  int device_;
  size_t size_ = 0;
};

}  // namespace fastbev::detail
