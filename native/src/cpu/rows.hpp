// Sums, dot products and scatters of rows of channels.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd.hpp"

namespace fastbev::detail::cpu::FASTBEV_ISA {

// Few vectors would wait on each other's sums, so those take alternate terms in two sets.
template <int kVectors, class T>
FASTBEV_INLINE void sum_vectors(const T* from, const Term* terms, int count, const float* carry,
                                T* out, float* sums) {
  constexpr int kSets = kVectors <= 4 ? 2 : 1;
  Floats total[kSets][kVectors] = {};
  const auto add = [&](int set, Term term) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v)
      total[set][v] += term.weight * load(from + term.offset + v * kLanes);
  };
  int i = 0;
  for (; i + kSets <= count; i += kSets) {
    add(0, terms[i]);
    if constexpr (kSets == 2) add(1, terms[i + 1]);
  }
  if (i < count) add(0, terms[i]);
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) {
    if constexpr (kSets == 2) total[0][v] += total[1][v];
    if (carry != nullptr) total[0][v] += load(carry + v * kLanes);
    out != nullptr ? store(out + v * kLanes, total[0][v]) : store(sums + v * kLanes, total[0][v]);
  }
}

inline void sum_rows(int32_t dtype, const void* rows, const Term* terms, int count, int channels,
                     bool carries, float* sums, void* result) {
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    const T* from = static_cast<const T*>(rows);
    T* out = static_cast<T*>(result);
    int c = 0;
    const auto take = [&](auto sum, int vectors) {
      for (; c + vectors * kLanes <= channels; c += vectors * kLanes) {
        sum(from + c, terms, count, carries ? sums + c : nullptr,
            out != nullptr ? out + c : nullptr, sums + c);
      }
    };
    take([](auto... all) { sum_vectors<8>(all...); }, 8);
    if (channels - c >= 5 * kLanes && channels - c < 6 * kLanes)
      take([](auto... all) { sum_vectors<5>(all...); }, 5);
    take([](auto... all) { sum_vectors<4>(all...); }, 4);
    take([](auto... all) { sum_vectors<2>(all...); }, 2);
    take([](auto... all) { sum_vectors<1>(all...); }, 1);
    if (const int rest = channels - c; rest > 0) {
      Floats total = carries ? load_some(sums + c, 1, rest) : Floats{};
      for (int i = 0; i < count; ++i)
        total += terms[i].weight * load_some(from + terms[i].offset + c, 1, rest);
      out != nullptr ? store_some(out + c, 1, rest, total) : store_some(sums + c, 1, rest, total);
    }
  });
}

FASTBEV_INLINE float sum_of_lanes(Floats values) {
  typedef float Four __attribute__((vector_size(16)));
  Four sum = {};
  for (int i = 0; i < kLanes; i += 4)
    sum += read<Four>(reinterpret_cast<const char*>(&values) + 4 * i);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

inline void dot_rows(int32_t dtype, const void* row, int64_t row_step, const void* others,
                     int64_t other_step, Term* terms, int count, int channels) {
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    const T* a = static_cast<const T*>(row);
    for (int i = 0; i < count; ++i) {
      const T* b = static_cast<const T*>(others) + terms[i].offset;
      Floats total = {};
      int64_t c = 0;
      for (; row_step == 1 && other_step == 1 && c + kLanes <= channels; c += kLanes)
        total += load(a + c) * load(b + c);
      for (; c < channels; c += kLanes) {
        const int some = lesser(kLanes, int(channels - c));
        total += load_some(a + c * row_step, row_step, some) *
                 load_some(b + c * other_step, other_step, some);
      }
      terms[i].weight = sum_of_lanes(total);
    }
  });
}

inline void spread_row(int32_t dtype, const void* row, int channels, float* sums, const Term* terms,
                       int count) {
  with_type(dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(row);
    for (int c = 0; c < channels; c += kLanes) {
      const Floats values =
          c + kLanes <= channels ? load(from + c) : load_some(from + c, 1, channels - c);
      for (int i = 0; i < count; ++i) {
        float* to = sums + terms[i].offset + c;
        store(to, load(to) + terms[i].weight * values);
      }
    }
  });
}

}  // namespace fastbev::detail::cpu::FASTBEV_ISA
