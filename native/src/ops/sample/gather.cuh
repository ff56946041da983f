// Kernels in which each output pixel sums its own samples, from a source as in
// ops/sample/sources.hpp.
#pragma once

#include "core/divisor.hpp"
#include "ops/cuda/vector.cuh"
#include "ops/sample/sources.hpp"

namespace fastbev::detail::cuda {

constexpr int kTileColumns = 8;
constexpr int kGatherThreads = 256, kChannelsLastThreads = 128;

// Fills the source's part of the block's memory, which comes first.
template <class Source>
__device__ __forceinline__ const void* share_with_block(const Source& source, int batch) {
  if constexpr (Source::kShares) {
    source.share(batch, block_memory(), threadIdx.x, blockDim.x);
    __syncthreads();
  }
  return block_memory();
}

// Adds one sample to kRuns vectors that lie `gap` elements apart, or starts them with it. All loads
// are issued first. `right` and `down` are in bytes.
template <bool kBilinear, bool kFirst, class T, int N, int kRuns>
__device__ __forceinline__ void add_sample(Sums<T, N> (&sums)[kRuns], const T* tap, int64_t gap,
                                           TapWeights weights, int64_t right, int64_t down) {
  constexpr int kTaps = kBilinear ? 4 : 1;
  const T* const below = bytes_past(tap, down);
  const T* const taps[4] = {tap, bytes_past(tap, right), below, bytes_past(below, right)};
  Vector<T, N> values[kTaps][kRuns];
#pragma unroll
  for (int i = 0; i < kTaps * kRuns; ++i) {
    values[i / kRuns][i % kRuns] = Vector<T, N>::load(taps[i / kRuns] + i % kRuns * gap);
  }
#pragma unroll
  for (int i = 0; i < kTaps * kRuns; ++i) {
    if (kFirst && i < kRuns) sums[i].clear();
    sums[i % kRuns].add(weights.of[i / kRuns], values[i / kRuns][i % kRuns]);
  }
}

// Offsets are in bytes. The size keeps neighbouring cells in different banks.
struct alignas(16) StagedCell {
  static constexpr int kSamples = 2;  // more cameras than this rarely see one cell
  TapWeights weights[kSamples];
  int64_t output, inputs[kSamples];
  int count;  // -1 outside the grid, and kSamples + 1 for any more
  int padding[5];
};

struct Tiles {
  int rows, lane_bits;
  Divisor by_across;
};

// A block takes a tile of one layer, since neighbouring cells share input pixels in L1. First one
// thread for each cell finds its taps; then groups of lanes run along the channels. That loop is
// bound by its instructions, so all else is done ahead of it.
template <class T, int N, int kRuns, bool kBilinear, class Source>
__global__ void __launch_bounds__(kChannelsLastThreads, kOnHopper || !Source::kShares ? 8 : 7)
    gather_channels_last(const Gather job, const Source source, const Tiles tiles, int64_t right,
                         int64_t down) {
  const int cells = tiles.rows * kTileColumns, batch = blockIdx.z;
  const void* shared = share_with_block(source, batch);
  auto* staged =
      reinterpret_cast<StagedCell*>(block_memory() + ceil_div(source.shared_bytes(), 16));
  const auto pixel_of = [&](int cell) {
    uint32_t layer = blockIdx.x;
    const int across = tiles.by_across.take(layer);
    return Pixel{int(layer), int(blockIdx.y) * tiles.rows + cell / kTileColumns,
                 across * kTileColumns + cell % kTileColumns};
  };
  const auto input_of = [&](const SamplePoint& sample_point) {
    return (job.from.offset(sample_point.pixel()) + batch * job.from.batch) * int64_t{sizeof(T)};
  };
  if (threadIdx.x < cells) {
    StagedCell& cell = staged[threadIdx.x];
    const Pixel pixel = pixel_of(threadIdx.x);
    int count = -1;
    if (pixel.row < job.to_extent.rows && pixel.column < job.to_extent.columns) {
      auto cursor = source.open(batch, shared, pixel);
      SamplePoint sample_points[StagedCell::kSamples + 1];
      count = 0;
#pragma unroll
      for (SamplePoint& sample_point : sample_points)
        count += source.next(shared, cursor, sample_point);
#pragma unroll
      for (int i = 0; i < StagedCell::kSamples; ++i) {
        if (i >= count) break;
        cell.weights[i] = tap_weights(sample_points[i].sample(0));
        cell.inputs[i] = input_of(sample_points[i]);
      }
      cell.output = (job.to.offset(pixel) + batch * job.to.batch) * int64_t{sizeof(T)};
    }
    cell.count = count;
  }
  __syncthreads();

  // Eight lanes read a cache line, and with two runs the next line too.
  constexpr int kGap = 8 * N;
  const int lane = threadIdx.x & ((1 << tiles.lane_bits) - 1),
            groups = blockDim.x >> tiles.lane_bits;
  for (int channel = (lane + lane / 8 * 8 * (kRuns - 1)) * N; channel < job.channels;
       channel += N * kRuns << tiles.lane_bits) {
    const T* from = static_cast<const T*>(job.from.data) + channel;
    T* to = static_cast<T*>(job.to.data) + channel;
#pragma unroll 1
    for (int index = threadIdx.x >> tiles.lane_bits; index < cells; index += groups) {
      const StagedCell& cell = staged[index];
      const int count = cell.count;
      Sums<T, N> sums[kRuns];
      if (count > 0) {
        add_sample<kBilinear, true>(sums, bytes_past(from, cell.inputs[0]), kGap, cell.weights[0],
                                    right, down);
      } else {
        if (count < 0) continue;
#pragma unroll
        for (auto& sum : sums) sum.clear();
      }
      if (count > 1) {
        add_sample<kBilinear, false>(sums, bytes_past(from, cell.inputs[1]), kGap, cell.weights[1],
                                     right, down);
        if (Source::kMany && count > 2) {
          auto cursor = source.open(batch, shared, pixel_of(index));
          SamplePoint sample_point;
          for (int i = 0; source.next(shared, cursor, sample_point); ++i) {
            if (i < StagedCell::kSamples) continue;
            add_sample<kBilinear, false>(sums, bytes_past(from, input_of(sample_point)), kGap,
                                         tap_weights(sample_point.sample(0)), right, down);
          }
        }
      }
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        sums[run].store(bytes_past(to, cell.output) + run * kGap);
    }
  }
}

// Any strides. A thread takes one cell and some channels, and a warp a patch of cells.
constexpr int kPlanesAtOnce = 8;

template <class T, bool kBilinear, class Source>
__global__ void __launch_bounds__(kGatherThreads, 4)
    gather_strided(const Gather job, const Source source, int planes, int patch_bits,
                   Divisor by_across, Divisor by_down) {
  const int batch = blockIdx.z;
  const void* shared = share_with_block(source, batch);
  const Extent extent = job.to_extent;
  uint32_t patch = (blockIdx.x * blockDim.x + threadIdx.x) / kWarp;
  const int lane = threadIdx.x % kWarp, across = by_across.take(patch), down = by_down.take(patch);
  const Pixel pixel{int(patch), down * (kWarp >> patch_bits) + (lane >> patch_bits),
                    (across << patch_bits) + (lane & ((1 << patch_bits) - 1))};
  if (pixel.layer >= extent.layers || pixel.row >= extent.rows || pixel.column >= extent.columns)
    return;

  const auto opened = source.open(batch, shared, pixel);
  int64_t channel = int64_t{blockIdx.y} * planes;
  const int64_t end = lesser<int64_t>(channel + planes, job.channels);
  const auto sum_planes = [&](auto& sums) {
    constexpr int kRuns = sizeof sums / sizeof sums[0];
    const T* from =
        static_cast<const T*>(job.from.data) + batch * job.from.batch + channel * job.from.channel;
    T* to = static_cast<T*>(job.to.data) + batch * job.to.batch + channel * job.to.channel +
            job.to.offset(pixel);
    auto cursor = opened;
    for (SamplePoint sample_point; source.next(shared, cursor, sample_point);) {
      add_sample<kBilinear, false>(sums, from + job.from.offset(sample_point.pixel()),
                                   job.from.channel, tap_weights(sample_point.sample(0)),
                                   job.from.column * int64_t{sizeof(T)},
                                   job.from.row * int64_t{sizeof(T)});
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) sums[run].store(to + run * job.to.channel);
    channel += kRuns;
  };
  while (channel + kPlanesAtOnce <= end) {
    Sums<T, 1> sums[kPlanesAtOnce] = {};
    sum_planes(sums);
  }
  // NOLINTNEXTLINE(bugprone-infinite-loop)
  while (channel < end) {
    Sums<T, 1> sums[1] = {};
    sum_planes(sums);
  }
}

// For sources with at most one nearest sample, of weight 1: a copy of 16-byte vectors. Cells are
// taken in the order of a channels-last output, so that a block writes one contiguous run.
template <class Source>
__global__ void __launch_bounds__(kGatherThreads, kOnHopper || !Source::kShares ? 5 : 4)
    copy_pixels(const Gather job, const Source source, int element_bytes, int cells,
                int lane_bits) {
  constexpr int kInFlight = 4;
  constexpr int64_t kNone = INT64_MIN;
  __shared__ int64_t inputs[kGatherThreads], outputs[kGatherThreads];
  const Extent extent = job.to_extent;
  const int batch = blockIdx.z, first = blockIdx.x * cells;
  const void* shared = share_with_block(source, batch);
  cells = min(cells, int(extent.size()) - first);
  if (const int cell = threadIdx.x; cell < cells) {
    const unsigned place = unsigned(first + cell) / extent.layers;
    const Pixel pixel{int(first + cell - place * extent.layers), int(place / extent.columns),
                      int(place % extent.columns)};
    auto cursor = source.open(batch, shared, pixel);
    SamplePoint sample_point;
    inputs[cell] =
        source.next(shared, cursor, sample_point)
            ? (job.from.offset(sample_point.pixel()) + batch * job.from.batch) * element_bytes
            : kNone;
    outputs[cell] = (job.to.offset(pixel) + batch * job.to.batch) * element_bytes;
  }
  __syncthreads();

  const int groups = blockDim.x >> lane_bits;
  for (int64_t byte = (threadIdx.x & ((1 << lane_bits) - 1)) * 16;
       byte < int64_t{job.channels} * element_bytes; byte += 16 << lane_bits) {
    const char* from = static_cast<const char*>(job.from.data) + byte;
    char* to = static_cast<char*>(job.to.data) + byte;
    for (int cell = threadIdx.x >> lane_bits; cell < cells; cell += groups * kInFlight) {
      uint4 values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t input = cell + i * groups < cells ? inputs[cell + i * groups] : kNone;
        values[i] = input != kNone ? __ldg(reinterpret_cast<const uint4*>(from + input)) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (cell + i * groups < cells)
          __stcs(reinterpret_cast<uint4*>(to + outputs[cell + i * groups]), values[i]);
      }
    }
  }
}

inline bool has_wide_pixels(const Gather& job) {
  return has_wide_pixels(job.from, job.dtype, job.channels) &&
         has_wide_pixels(job.to, job.dtype, job.channels);
}

// Odd channel counts go one element to a lane, which still beats a thread for each cell.
inline bool runs_along_channels(const Gather& job) {
  return has_wide_pixels(job) || (job.from.channel == 1 && job.to.channel == 1 && job.channels > 8);
}

template <class Source>
void launch_copy(cudaStream_t stream, const Gather& job, const Source& source) {
  const int bytes = element_size(job.dtype);
  const int lane_bits = lesser(bits_for(int64_t{job.channels} * bytes / 16), 3);
  const int threads = kGatherThreads;
  const bool roomy = job.to_extent.size() * job.batch >= 16 * threads * multiprocessors();
  const int cells = roomy && is_small_device() ? threads : threads / 2;
  const dim3 blocks(ceil_div(job.to_extent.size(), cells), 1, job.batch);
  launch(copy_pixels<Source>, blocks, threads, source.shared_bytes(), stream, job, source, bytes,
         cells, lane_bits);
}

template <class T, int N, int kRuns, bool kBilinear, class Source>
void launch_channels_last(cudaStream_t stream, const Gather& job, const Source& source) {
  const Extent extent = job.to_extent;
  const int lane_bits = lesser(bits_for(job.channels / (N * kRuns)), N == 1      ? 5
                                                                     : kRuns > 1 ? 4
                                                                                 : 3);
  const int threads = kChannelsLastThreads;
  // Larger tiles share more pixels, but the device must get a few waves of blocks.
  int cells = greater(threads >> lane_bits, 2 * kTileColumns);
  const int64_t most = lesser<int64_t>(lane_bits > 3 ? (is_small_device() ? 64 : 32) : threads,
                                       extent.size() * job.batch / (16 * multiprocessors()));
  while (2 * cells <= most) cells *= 2;
  const auto across = int(ceil_div(extent.columns, kTileColumns));
  const Tiles tiles{cells / kTileColumns, lane_bits, Divisor(across)};
  const dim3 blocks(across * extent.layers, ceil_div(extent.rows, tiles.rows), job.batch);
  launch(gather_channels_last<T, N, kRuns, kBilinear, Source>, blocks, threads,
         source.shared_bytes() + 16 + cells * sizeof(StagedCell), stream, job, source, tiles,
         job.from.column * int64_t{sizeof(T)}, job.from.row * int64_t{sizeof(T)});
}

template <class T, bool kBilinear, class Source>
void launch_strided(cudaStream_t stream, const Gather& job, const Source& source) {
  constexpr int kThreads = 128;
  const Extent extent = job.to_extent;
  // A squarer patch reads less of a turned map, but splits more sectors of rows that are unaligned.
  const int patch_bits = job.to.row * int64_t{sizeof(T)} % 32 == 0 ? 3 : 4;
  const auto across = int(ceil_div(extent.columns, 1 << patch_bits));
  const auto down = int(ceil_div(extent.rows, kWarp >> patch_bits));
  const int64_t patches = int64_t{extent.layers} * down * across;
  // More planes for each thread repeat less geometry, but leave a small grid too few threads.
  const int64_t share = patches * job.batch / multiprocessors();
  const int runs = share < 32 ? 1 : share >= 64 && is_small_device() ? 4 : 2;
  const int planes = greater(kPlanesAtOnce * runs, int(ceil_div(job.channels, kMaxBlocksYZ)));
  const dim3 blocks(ceil_div(patches * kWarp, kThreads), ceil_div(job.channels, planes), job.batch);
  launch(gather_strided<T, kBilinear, Source>, blocks, kThreads, source.shared_bytes(), stream, job,
         source, planes, patch_bits, Divisor(across), Divisor(down));
}

// The job's batch is at most kMaxBlocksYZ.
template <class Source>
void launch_gather(cudaStream_t stream, const Gather& job, const Source& source) {
  with_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    with_flag(job.bilinear, [&](auto bilinear) {
      constexpr bool kBilinear = decltype(bilinear)::value;
      // Two runs of bytes would need 32 sums, which spill.
      constexpr int N = kWideVector<T>, kMostRuns = sizeof(T) > 1 ? 2 : 1;
      if (!runs_along_channels(job)) {
        launch_strided<T, kBilinear>(stream, job, source);
      } else if (!has_wide_pixels(job)) {
        launch_channels_last<T, 1, 1, kBilinear>(stream, job, source);
      } else if (job.channels % (16 * N) == 0) {
        launch_channels_last<T, N, kMostRuns, kBilinear>(stream, job, source);
      } else {
        launch_channels_last<T, N, 1, kBilinear>(stream, job, source);
      }
    });
  });
}

// Calls body(part, first) for parts of the batch that fit one launch.
template <class Body>
void for_each_launch(const Gather& job, Body&& body) {
  for (int64_t first = 0; first < job.batch; first += kMaxBlocksYZ) {
    Gather part = job;
    part.batch = int32_t(lesser(kMaxBlocksYZ, job.batch - first));
    for (Maps* maps : {&part.from, &part.to}) {
      maps->data = static_cast<char*>(maps->data) + first * maps->batch * element_size(job.dtype);
    }
    body(part, first);
  }
}

}  // namespace fastbev::detail::cuda
