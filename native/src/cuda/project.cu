// Gathers whose samples come from a table.
#include "cuda/gather.cuh"

namespace fastbev::detail::cuda {
namespace {

__device__ __forceinline__ Sample load_sample(const Sample* sample) {
  const uint4 raw = __ldg(reinterpret_cast<const uint4*>(sample));
  return {raw.x, __uint_as_float(raw.y), __uint_as_float(raw.z), __uint_as_float(raw.w)};
}

struct ListSource : SampleLists {
  struct Cursor {
    uint32_t next, end;
  };
  Extent extent;

  __device__ Cursor open(int, Pixel pixel) const {
    const uint32_t* start = starts + extent.index(pixel.layer, pixel.row, pixel.column);
    return {__ldg(start), __ldg(start + 1)};
  }

  __device__ bool next(Cursor& cursor, Sample& sample) const {
    if (cursor.next == cursor.end) return false;
    sample = load_sample(samples + cursor.next++);
    return true;
  }
};

struct LookupSource {
  using Cursor = uint32_t;
  const uint32_t* pixels;
  Packing packing;
  Extent extent;

  __device__ Cursor open(int, Pixel pixel) const {
    return __ldg(pixels + extent.index(pixel.layer, pixel.row, pixel.column));
  }

  __device__ bool next(Cursor& cursor, Sample& sample) const {
    sample = {cursor, 0, 0, 1};
    cursor = kNoPixel;
    return sample.pixel != kNoPixel;
  }
};

// For the long, uneven lists of a gradient. A warp takes one output pixel: it reads 32 samples at
// a time, shares them among groups of lanes, and adds the groups in a fixed order.
template <class T, int N>
__global__ void __launch_bounds__(kGatherThreads)
    sum_long_lists(const Gather job, const SampleLists lists, int lane_bits) {
  constexpr int kInFlight = 4;
  const Extent extent = job.to_extent;
  const unsigned index = blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  if (index >= extent.size()) return;
  const int lane = threadIdx.x % kWarp, group = lane >> lane_bits, groups = kWarp >> lane_bits;
  const uint32_t start = lists.starts[index], end = lists.starts[index + 1];
  const unsigned line = index / extent.columns;
  const Pixel pixel{int(line / extent.rows), int(line % extent.rows), int(index % extent.columns)};
  const T* from = static_cast<const T*>(job.from.data) + blockIdx.z * job.from.batch;
  T* to = static_cast<T*>(job.to.data) + blockIdx.z * job.to.batch + job.to.offset(pixel);

  for (int64_t base = 0; base < job.channels; base += N << lane_bits) {
    const int64_t channel = base + (lane & ((1 << lane_bits) - 1)) * N;
    const bool has_channel = channel < job.channels;
    Sums<T, N> sums = {};
    for (uint32_t first = start; first < end; first += kWarp) {
      const int count = min(end - first, kWarp);
      const Sample sample = load_sample(lists.samples + first + min(lane, count - 1));
      const int64_t offset = job.from.offset(lists.packing.unpack(sample.pixel));
      for (int done = 0; done < count; done += groups * kInFlight) {
        Vector<T, N> values[kInFlight];
        float weights[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int owner = done + i * groups + group;
          const int64_t at = __shfl_sync(kWholeWarp, offset, owner);
          weights[i] = __shfl_sync(kWholeWarp, sample.weight, owner);
          values[i] = has_channel && owner < count ? Vector<T, N>::load(from + at + channel)
                                                   : Vector<T, N>{};
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) sums.add(weights[i], values[i]);
      }
    }
    for (int step = 1 << lane_bits; step < kWarp && start < end; step *= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums.of[i] += __shfl_xor_sync(kWholeWarp, sums.of[i], step);
    }
    if (has_channel && group == 0) sums.store(to + channel);
  }
}

void launch_long_lists(cudaStream_t stream, const Gather& job, const SampleLists& lists) {
  constexpr int kThreads = 128;
  const dim3 blocks(ceil_div(job.to_extent.size(), kThreads / kWarp), 1, job.batch);
  with_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    with_flag(has_wide_pixels(job), [&](auto wide) {
      constexpr int N = decltype(wide)::value ? kWideVector<T> : 1;
      sum_long_lists<T, N>
          <<<blocks, kThreads, 0, stream>>>(job, lists, lesser(bits_for(job.channels / N), 5));
    });
  });
}

}  // namespace

void gather(Queue queue, const Gather& whole, const Table& table) {
  constexpr uint32_t kLongList = 8;
  const OnDevice current(queue.device);
  const DeviceTable& on_device = table.uploads.get<DeviceTable>(queue.device, table);
  const cudaStream_t stream = stream_of(queue);
  for_each_launch(whole, [&](const Gather& job, int64_t) {
    if (on_device.lookup != nullptr && has_wide_pixels(job)) {
      launch_copy(stream, job, LookupSource{on_device.lookup.get(), table.packing, table.to});
    } else if (!job.bilinear && on_device.longest_list > kLongList && runs_along_channels(job)) {
      launch_long_lists(stream, job, on_device.lists);
    } else {
      launch_gather(stream, job, ListSource{on_device.lists, table.to});
    }
  });
}

}  // namespace fastbev::detail::cuda
