// Kernels in which each output pixel sums its own samples.
//
// A Source yields an output pixel's samples: `Cursor open(batch, pixel)`, then
// `bool next(cursor, sample)` until it is false. Samples are packed by its `packing`.
#pragma once

#include "cuda/vector.cuh"

namespace fastbev::detail::cuda {

constexpr int kTileColumns = 8;
constexpr int kMaxTileCells = 128;
constexpr int kGatherThreads = 256;

struct Taps {
  TapWeights weights;
  int64_t offset;
};

__device__ __forceinline__ Taps taps_of(const Sample& sample, Packing packing, const Maps& from) {
  return {tap_weights(sample), from.offset(packing.unpack(sample.pixel))};
}

// Adds one sample to kRuns vectors that lie `gap` elements apart. All loads are issued first.
template <bool kBilinear, class T, int N, int kRuns>
__device__ __forceinline__ void add_sample(Sums<T, N> (&sums)[kRuns], const T* tap, int64_t gap,
                                           const TapWeights& weights, const Maps& from) {
  constexpr int kTaps = kBilinear ? 4 : 1;
  const T* const taps[4] = {tap, tap + from.column, tap + from.row, tap + from.row + from.column};
  Vector<T, N> values[kTaps][kRuns];
#pragma unroll
  for (int i = 0; i < kTaps * kRuns; ++i) {
    values[i / kRuns][i % kRuns] = Vector<T, N>::load(taps[i / kRuns] + i % kRuns * gap);
  }
#pragma unroll
  for (int i = 0; i < kTaps * kRuns; ++i) {
    sums[i % kRuns].add(weights.of[i / kRuns], values[i / kRuns][i % kRuns]);
  }
}

// A block takes a tile of one layer, since neighbouring cells share input pixels in L1. First one
// thread for each cell finds its taps; then groups of lanes run along the channels.
template <class T, int N, int kRuns, bool kBilinear, class Source>
__global__ void __launch_bounds__(kGatherThreads)
    gather_channels_last(const Gather job, const Source source, int tile_rows, int tiles_across,
                         int lane_bits) {
  constexpr int kStaged = 2;  // more cameras than this rarely see one cell
  __shared__ TapWeights weights[kStaged][kMaxTileCells];
  __shared__ int64_t offsets[kStaged][kMaxTileCells];
  __shared__ int64_t outputs[kMaxTileCells];
  __shared__ int counts[kMaxTileCells];  // -1 outside the grid
  __shared__ typename Source::Cursor rests[kMaxTileCells];

  const int cells = tile_rows * kTileColumns, batch = blockIdx.z;
  if (const int cell = threadIdx.x; cell < cells) {
    const Pixel pixel{int(blockIdx.x / tiles_across),
                      int(blockIdx.y) * tile_rows + cell / kTileColumns,
                      int(blockIdx.x % tiles_across) * kTileColumns + cell % kTileColumns};
    int count = -1;
    if (pixel.row < job.to_extent.rows && pixel.column < job.to_extent.columns) {
      auto cursor = source.open(batch, pixel);
      Sample samples[kStaged];
      bool found[kStaged];
#pragma unroll
      for (int i = 0; i < kStaged; ++i) found[i] = source.next(cursor, samples[i]);
      count = 0;
#pragma unroll
      for (int i = 0; i < kStaged; ++i) {
        if (!found[i]) break;
        const Taps taps = taps_of(samples[i], source.packing, job.from);
        weights[i][cell] = taps.weights;
        offsets[i][cell] = taps.offset + batch * job.from.batch;
        ++count;
      }
      rests[cell] = cursor;
      outputs[cell] = job.to.offset(pixel) + batch * job.to.batch;
    }
    counts[cell] = count;
  }
  __syncthreads();

  // Several runs for each thread come with eight lanes, which makes the gap a constant.
  const int gap = kRuns > 1 ? 8 * N : N << lane_bits;
  const int groups = blockDim.x >> lane_bits;
  for (int channel = (threadIdx.x & ((1 << lane_bits) - 1)) * N; channel < job.channels;
       channel += gap * kRuns) {
    const T* from = static_cast<const T*>(job.from.data) + channel;
    T* to = static_cast<T*>(job.to.data) + channel;
    for (int cell = threadIdx.x >> lane_bits; cell < cells; cell += groups) {
      const int count = counts[cell];
      if (count < 0) continue;
      Sums<T, N> sums[kRuns] = {};
      if (count > 0) {
        add_sample<kBilinear>(sums, from + offsets[0][cell], gap, weights[0][cell], job.from);
      }
      if (count > 1) {
        Taps taps{weights[1][cell], offsets[1][cell]};
        auto cursor = rests[cell];
        for (Sample sample;;) {
          add_sample<kBilinear>(sums, from + taps.offset, gap, taps.weights, job.from);
          if (!source.next(cursor, sample)) break;
          taps = taps_of(sample, source.packing, job.from);
          taps.offset += batch * job.from.batch;
        }
      }
#pragma unroll
      for (int run = 0; run < kRuns; ++run) sums[run].store(to + outputs[cell] + run * gap);
    }
  }
}

// Any strides. A thread takes one cell and some channels, and a warp a patch of cells.
constexpr int kPlanesAtOnce = 8;

template <class T, bool kBilinear, class Source>
__global__ void __launch_bounds__(kGatherThreads)
    gather_strided(const Gather job, const Source source, int planes, int patch_bits) {
  const Extent extent = job.to_extent;
  const int across = ceil_div(extent.columns, 1 << patch_bits);
  const int down = ceil_div(extent.rows, kWarp >> patch_bits);
  const int patch = (blockIdx.x * blockDim.x + threadIdx.x) / kWarp, lane = threadIdx.x % kWarp;
  const Pixel pixel{patch / across / down,
                    patch / across % down * (kWarp >> patch_bits) + (lane >> patch_bits),
                    (patch % across << patch_bits) + (lane & ((1 << patch_bits) - 1))};
  if (pixel.layer >= extent.layers || pixel.row >= extent.rows || pixel.column >= extent.columns)
    return;

  const int batch = blockIdx.z;
  const auto opened = source.open(batch, pixel);
  int64_t channel = int64_t{blockIdx.y} * planes;
  const int64_t end = lesser<int64_t>(channel + planes, job.channels);
  const auto sum_planes = [&](auto& sums) {
    constexpr int kRuns = sizeof sums / sizeof sums[0];
    const T* from =
        static_cast<const T*>(job.from.data) + batch * job.from.batch + channel * job.from.channel;
    T* to = static_cast<T*>(job.to.data) + batch * job.to.batch + channel * job.to.channel +
            job.to.offset(pixel);
    auto cursor = opened;
    for (Sample sample; source.next(cursor, sample);) {
      const Taps taps = taps_of(sample, source.packing, job.from);
      add_sample<kBilinear>(sums, from + taps.offset, job.from.channel, taps.weights, job.from);
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) sums[run].store(to + run * job.to.channel);
    channel += kRuns;
  };
  while (channel + kPlanesAtOnce <= end) {
    Sums<T, 1> sums[kPlanesAtOnce] = {};
    sum_planes(sums);
  }
  while (channel < end) {
    Sums<T, 1> sums[1] = {};
    sum_planes(sums);
  }
}

// For sources with at most one nearest sample, of weight 1: a copy of 16-byte vectors. Cells are
// taken in the order of a channels-last output, so that a block writes one contiguous run.
template <int kInFlight, class Source>
__global__ void __launch_bounds__(kGatherThreads)
    copy_pixels(const Gather job, const Source source, int element_bytes, int cells,
                int lane_bits) {
  constexpr int64_t kNone = INT64_MIN;
  __shared__ int64_t inputs[kGatherThreads], outputs[kGatherThreads];
  const Extent extent = job.to_extent;
  const int batch = blockIdx.z, first = blockIdx.x * cells;
  cells = min(cells, int(extent.size()) - first);
  if (const int cell = threadIdx.x; cell < cells) {
    const unsigned place = unsigned(first + cell) / extent.layers;
    const Pixel pixel{int(first + cell - place * extent.layers), int(place / extent.columns),
                      int(place % extent.columns)};
    auto cursor = source.open(batch, pixel);
    Sample sample;
    inputs[cell] =
        source.next(cursor, sample)
            ? (job.from.offset(source.packing.unpack(sample.pixel)) + batch * job.from.batch) *
                  element_bytes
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
  const int threads = tune("COPY_THREADS", 256), cells = tune("COPY_CELLS", 128);
  const dim3 blocks(ceil_div(job.to_extent.size(), cells), 1, job.batch);
  if (tune("COPY_FLIGHT", 4) == 8)
    copy_pixels<8><<<blocks, threads, 0, stream>>>(job, source, bytes, cells, lane_bits);
  else
    copy_pixels<4><<<blocks, threads, 0, stream>>>(job, source, bytes, cells, lane_bits);
}

template <class T, int N, int kRuns, bool kBilinear, class Source>
void launch_channels_last(cudaStream_t stream, const Gather& job, const Source& source) {
  const int vectors = job.channels / N;
  const int lane_bits = lesser(bits_for(vectors), N > 1 ? 3 : 5);
  const int tile_rows = tune("TILE_ROWS", vectors > 16 ? 4 : 8);
  const int across = ceil_div(job.to_extent.columns, kTileColumns);
  const dim3 blocks(across * job.to_extent.layers, ceil_div(job.to_extent.rows, tile_rows),
                    job.batch);
  gather_channels_last<T, N, kRuns, kBilinear>
      <<<blocks, tune("THREADS", kGatherThreads), 0, stream>>>(job, source, tile_rows, across,
                                                               lane_bits);
}

template <class T, bool kBilinear, class Source>
void launch_strided(cudaStream_t stream, const Gather& job, const Source& source) {
  const Extent extent = job.to_extent;
  const int patch_bits = tune("PATCH_BITS", 3), threads = tune("PLANAR_THREADS", 128);
  const int64_t patches = extent.layers * ceil_div(extent.rows, kWarp >> patch_bits) *
                          ceil_div(extent.columns, 1 << patch_bits);
  const int planes = greater<int64_t>(tune("PLANES", 16), ceil_div(job.channels, kMaxBlocksYZ));
  const dim3 blocks(ceil_div(patches * kWarp, threads), ceil_div(job.channels, planes), job.batch);
  gather_strided<T, kBilinear><<<blocks, threads, 0, stream>>>(job, source, planes, patch_bits);
}

// The job's batch is at most kMaxBlocksYZ.
template <class Source>
void launch_gather(cudaStream_t stream, const Gather& job, const Source& source) {
  with_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    with_flag(job.bilinear, [&](auto bilinear) {
      constexpr bool kBilinear = decltype(bilinear)::value;
      constexpr int N = kWideVector<T>;
      if (!runs_along_channels(job)) {
        launch_strided<T, kBilinear>(stream, job, source);
      } else if (!has_wide_pixels(job)) {
        launch_channels_last<T, 1, 1, kBilinear>(stream, job, source);
      } else if (job.channels % (16 * N) == 0 && tune("RUNS", 2) == 2) {
        launch_channels_last<T, N, 2, kBilinear>(stream, job, source);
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
    part.batch = lesser(kMaxBlocksYZ, job.batch - first);
    for (Maps* maps : {&part.from, &part.to}) {
      maps->data = static_cast<char*>(maps->data) + first * maps->batch * element_size(job.dtype);
    }
    body(part, first);
    check(cudaGetLastError(), "launch a kernel");
  }
}

}  // namespace fastbev::detail::cuda
