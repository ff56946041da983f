// The greatest keys of a list, found by one block a digit at a time.
#pragma once

#include "cuda/launch.cuh"
#include "ops/decode.hpp"

namespace fastbev::detail::cuda {

constexpr int kSelectThreads = 1024;

// Calls body(key, index), with several reads in flight.
template <class Body>
__device__ __forceinline__ void for_keys(const Key* keys, int32_t count, Body body) {
  constexpr int kInFlight = 6;
  for (int32_t first = threadIdx.x; first < count; first += kInFlight * kSelectThreads) {
    Key some[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      some[i] = __ldg(keys + lesser(first + i * kSelectThreads, count - 1));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kSelectThreads < count) body(some[i], first + i * kSelectThreads);
    }
  }
}

__device__ __forceinline__ int32_t sum_up_to_lane(int32_t value) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const int32_t below = __shfl_up_sync(kWholeWarp, value, step);
    if (int(threadIdx.x % kWarp) >= step) value += below;
  }
  return value;
}

// A bound that exactly `wanted` keys reach, of more than that many different ones.
__device__ __forceinline__ Key bound_of_best(const Key* keys, int32_t count, int32_t wanted) {
  constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;
  static_assert(kBins == 2 * kSelectThreads && kSelectThreads == kWarp * kWarp);
  __shared__ int32_t bins[kBins], warp_totals[kWarp], chosen_bin, still_wanted, spare;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int upper = kBins - 1 - 2 * threadIdx.x;
  Key bound = 0;
  bins[upper] = bins[upper - 1] = 0;
  __syncthreads();
  for (int known = kKeyBits;;) {
    const int shift = greater(known - kDigitBits, 0);
    const Key digits = Key{1} << (known - shift);
    int32_t* const counts = bins;
    for_keys(keys, count, [=](Key key, int32_t) {
      const Key digit = (key ^ bound) >> shift;
      if (digit < digits) atomicAdd(counts + digit, 1);
    });
    __syncthreads();
    const int32_t high = bins[upper], low = bins[upper - 1];
    bins[upper] = bins[upper - 1] = 0;
    const int32_t within = sum_up_to_lane(high + low);
    if (lane == kWarp - 1) warp_totals[warp] = within;
    __syncthreads();
    const int32_t earlier = sum_up_to_lane(lane < warp ? warp_totals[lane] : 0);
    const int32_t rest = wanted - __shfl_sync(kWholeWarp, earlier, kWarp - 1) - within + high + low;
    if (rest > 0 && rest <= high + low) {
      chosen_bin = rest <= high ? upper : upper - 1;
      still_wanted = rest <= high ? rest : rest - high;
      spare = (rest <= high ? high : high + low) - rest;
    }
    __syncthreads();
    bound |= Key(chosen_bin) << shift;
    if (spare == 0 || shift == 0) return bound;
    wanted = still_wanted;
    known = shift;
  }
}

// Calls keep(place, key, index) for the `wanted` greatest keys, with places in no fixed order.
template <class Keep>
__device__ __forceinline__ void select_best(const Key* keys, int32_t count, int32_t wanted,
                                            Keep keep) {
  __shared__ int32_t kept;
  if (threadIdx.x == 0) kept = 0;
  __syncthreads();
  const Key bound = count > wanted ? bound_of_best(keys, count, wanted) : 0;
  int32_t* const places = &kept;
  for_keys(keys, count, [=](Key key, int32_t index) {
    if (key >= bound) keep(atomicAdd(places, 1), key, index);
  });
}

}  // namespace fastbev::detail::cuda
