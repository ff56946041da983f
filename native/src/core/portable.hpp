// Helpers shared by host code, the per-instruction-set CPU kernels and CUDA kernels.
#pragma once

#include <cstdint>

// Always inlined, so that the linker never picks an AVX-512 copy for baseline code.
#ifdef __CUDACC__
#define FASTBEV_INLINE __host__ __device__ __forceinline__
#else
#define FASTBEV_INLINE inline __attribute__((always_inline))
#endif

namespace fastbev::detail {

template <class T>
FASTBEV_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FASTBEV_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FASTBEV_INLINE constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

FASTBEV_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The smallest n with 2^n >= count.
FASTBEV_INLINE constexpr int bits_for(int64_t count) {
  int bits = 0;
  while ((int64_t{1} << bits) < count) ++bits;
  return bits;
}

FASTBEV_INLINE int count_bits(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  int count = 0;
  for (; bits != 0; bits &= bits - 1) ++count;
  return count;
#endif
}

// `bits` is not 0.
FASTBEV_INLINE int lowest_bit(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __ffsll(int64_t(bits)) - 1;
#else
  return __builtin_ctzll(bits);
#endif
}

// `bits` is not 0.
FASTBEV_INLINE int highest_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(int(bits));
#else
  return 31 - __builtin_clz(bits);
#endif
}

}  // namespace fastbev::detail
