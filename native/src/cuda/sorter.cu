#include <cub/device/device_radix_sort.cuh>

#include "cuda/sorter.hpp"
#include "cuda/vector.cuh"

namespace fastbev::detail::cuda {
namespace {

constexpr int kThreads = 256, kKeysPerThread = 8;

__global__ void __launch_bounds__(kThreads) find_bounds(const Keys keys, int count, uint2* bounds) {
  const int first = (blockIdx.x * kThreads + threadIdx.x) * kKeysPerThread;
  uint32_t run[kKeysPerThread + 2];
#pragma unroll
  for (int i = 0; i < kKeysPerThread + 2; ++i)
    run[i] = __ldg(keys.of + clamp(first + i - 1, 0, count - 1));
#pragma unroll
  for (int i = 1; i <= kKeysPerThread; ++i) {
    const int place = first + i - 1;
    const uint32_t key = run[i], list = key & ((1u << keys.bits) - 1);
    if (place >= count || list == uint32_t(keys.lists)) continue;
    uint2& bound = bounds[int64_t{key >> keys.bits} * keys.lists + list];
    if (place == 0 || run[i - 1] != key) bound.x = place;
    if (place + 1 == count || run[i + 1] != key) bound.y = place + 1;
  }
}

}  // namespace

template <class Value>
Sorter<Value>::Sorter(Workspace& workspace, int64_t groups, int32_t entries, int32_t lists)
    : keys_{nullptr, entries, lists, bits_for(int64_t{lists} + 1)} {
  // This bounds the scratch memory, and is still enough to fill the device.
  const int64_t at_a_time = int64_t{65536} * lesser(multiprocessors(), 128);
  const int64_t most = clamp(at_a_time / greater(greater(entries, lists), 1), int64_t{1},
                             lesser(kMaxBlocksYZ, int64_t{1} << (32 - keys_.bits)));
  groups_ = int(ceil_div(groups, ceil_div(groups, most)));
  const int count = groups_ * entries;
  keys_.of = workspace.take<uint32_t>(count);
  other_keys_ = workspace.take<uint32_t>(count);
  for (Value*& values : values_) values = workspace.take<Value>(count);
  bounds_ = workspace.take<uint2>(size_t(groups_) * lists);
  cub::DoubleBuffer<uint32_t> keys;
  cub::DoubleBuffer<Value> values;
  check(
      cub::DeviceRadixSort::SortPairs(nullptr, scratch_bytes_, keys, values, count, 0, keys_.bits),
      "plan a sort");
  scratch_ = workspace.take<char>(scratch_bytes_);
}

// The groups are in order already, so sorting by the list alone leaves each group's list in one
// run.
template <class Value>
Sorted<Value> Sorter<Value>::sort(cudaStream_t stream, int groups) const {
  const int count = groups * keys_.entries;
  check(cudaMemsetAsync(bounds_, 0, sizeof(uint2) * groups * keys_.lists, stream), "clear memory");
  if (count == 0) return {bounds_, values_[0]};
  cub::DoubleBuffer<uint32_t> keys(keys_.of, other_keys_);
  cub::DoubleBuffer<Value> values(values_[0], values_[1]);
  size_t bytes = scratch_bytes_;
  check(
      cub::DeviceRadixSort::SortPairs(scratch_, bytes, keys, values, count, 0, keys_.bits, stream),
      "sort");
  Keys sorted = keys_;
  sorted.of = keys.Current();
  launch(find_bounds, ceil_div(count, kThreads * kKeysPerThread), kThreads, 0, stream, sorted,
         count, bounds_);
  return {bounds_, values.Current()};
}

template class Sorter<uint32_t>;
template class Sorter<uint4>;

}  // namespace fastbev::detail::cuda
