#include <cub/device/device_radix_sort.cuh>

#include "cuda/sorter.hpp"
#include "cuda/vector.cuh"

namespace fastbev::detail::cuda {
namespace {

__global__ void find_bounds(const Keys keys, int count, uint2* bounds) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const uint32_t key = keys.of[i], list = key & ((1u << keys.bits) - 1);
  if (list == uint32_t(keys.lists)) return;
  uint2& bound = bounds[int64_t{key >> keys.bits} * keys.lists + list];
  if (i == 0 || keys.of[i - 1] != key) bound.x = uint32_t(i);
  if (i + 1 == count || keys.of[i + 1] != key) bound.y = uint32_t(i + 1);
}

}  // namespace

template <class Value>
Sorter<Value>::Sorter(Workspace& workspace, int64_t groups, int32_t entries, int32_t lists)
    : keys_{nullptr, entries, lists, bits_for(int64_t{lists} + 1)} {
  // This bounds the scratch memory, and is still enough to fill a large device.
  const int64_t kEntriesAtATime = int64_t(tune("SORT_M", 8)) << 20;
  const int64_t most = clamp(kEntriesAtATime / greater(greater(entries, lists), 1), int64_t{1},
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
  constexpr int kThreads = 256;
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
  launch(find_bounds, ceil_div(count, kThreads), kThreads, 0, stream, sorted, count, bounds_);
  return {bounds_, values.Current()};
}

template class Sorter<uint32_t>;
template class Sorter<uint4>;

}  // namespace fastbev::detail::cuda
