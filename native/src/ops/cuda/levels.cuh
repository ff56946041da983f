// Between INT8 levels and float16, several values at a time.
#pragma once

#include "ops/cuda/vector.cuh"

namespace fastbev::detail::cuda {

// Four values, by way of float16. Ties go to the even level, and NaN gives 0.
__device__ __forceinline__ uint32_t levels_of(const float* values, float inverse_scale) {
  uint32_t packed = 0;
#pragma unroll
  for (int i = 2; i >= 0; i -= 2) {
    const float2 y = __half22float2(__floats2half2_rn(values[i], values[i + 1]));
    // It pushes the two lower bytes of its last operand up.
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
        : "+r"(packed)
        : "r"(__float2int_rn(y.y * inverse_scale)), "r"(__float2int_rn(y.x * inverse_scale)));
  }
  return packed;
}

// The first or second pair of four levels. Below the byte 0x64, a level plus 128 reads as 1152
// more.
template <int kPair>
__device__ __forceinline__ uint32_t halves_of(uint32_t levels) {
  const uint32_t raised = __byte_perm(levels ^ 0x80808080, 0x64, kPair == 0 ? 0x4140 : 0x4342);
  const __half2 pair = __hsub2(__half2(same_bits<__half2_raw>(raised)), __float2half2_rn(1152));
  return same_bits<uint32_t>(__half2_raw(pair));
}

}  // namespace fastbev::detail::cuda
