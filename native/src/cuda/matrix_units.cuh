// The instructions of sm_80 and later that feed the matrix units. Older devices never run them.
#pragma once

#include "cuda/vector.cuh"

namespace fastbev::detail::cuda {

// Starts to copy 16 bytes from global to shared memory.
__device__ __forceinline__ void start_copy(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(to))),
      "l"(from)
      : "memory");
#endif
}

__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Four 8 x 8 matrices of 16-bit values, transposed. Each lane names one row in shared memory.
__device__ __forceinline__ uint4 load_transposed(const void* row) {
  uint4 result{};
#if __CUDA_ARCH__ >= 800
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(result.x), "=r"(result.y), "=r"(result.z), "=r"(result.w)
               : "r"(unsigned(__cvta_generic_to_shared(row)))
               : "memory");
#endif
  return result;
}

// sums (16 x 8, float32) += a (16 x 16) b (16 x 8).
template <class T>
__device__ __forceinline__ void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b0,
                                             unsigned b1) {
#if __CUDA_ARCH__ >= 800
#define FASTBEV_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    FASTBEV_MMA("f16");
  } else {
    FASTBEV_MMA("bf16");
  }
#undef FASTBEV_MMA
#endif
}

}  // namespace fastbev::detail::cuda
