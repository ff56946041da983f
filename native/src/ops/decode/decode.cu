// Each step is too small to fill a GPU, so what counts is how many launches and reads wait for one
// another. One kernel finds the peaks. In the other, every block sorts the best of them and reads
// the cells of its share, and the last block to finish does the rest.
#include "core/divisor.hpp"
#include "ops/decode/decode_cuda.hpp"
#include "ops/decode/select.cuh"

namespace fastbev::detail::cuda {
namespace {

constexpr int kTile = 16, kTileThreads = kTile * kTile;
constexpr int kPeakLanes = 16, kCellsPerThread = 4;
constexpr int kPeaksPerWarp = kWarp / kPeakLanes, kPeakWarps = kSelectThreads / kWarp / 2;
// Of shared memory for a ranking: what any launch gets beside the rest, and what is worth asking
// for.
constexpr int kUsualBytes = 36 << 10, kOtherBytes = 12 << 10, kMostBytes = 96 << 10;

// Zeros before and after each call.
struct alignas(16) Counts {
  int32_t peaks, spoiled;
  uint32_t most, least_inverted;  // bits of the peaks' scores
  int32_t blocks_done, padding[3];
};

struct alignas(16) PaddedBox : DecodedBox {
  int32_t padding;
};

struct Lists {
  Counts* counts;
  Key* peaks;
  // For each of the best peaks.
  Key* by_class;
  PaddedBox* boxes;
  Reach* rankings;  // null if they fit in shared memory
  Divisor by_classes, by_columns, by_scores;
};

// What a block keeps of the best peaks, and then of the best scores.
struct Ranking {
  Reach* reaches;
  Chosen best, unsorted;

  // In units of a Reach.
  static FASTBEV_INLINE int32_t size(int32_t count) {
    return count + ((2 * count + kSpareKeys) * 3 + 3) / 4;
  }

  __device__ Ranking(Reach* memory, int32_t count) : reaches(memory) {
    best.keys = reinterpret_cast<Key*>(memory + count);
    unsorted.keys = best.keys + count;
    best.sources = reinterpret_cast<int32_t*>(unsorted.keys + count + kSpareKeys);
    unsorted.sources = best.sources + count;
  }
};

// The next kernel starts sooner after this than after a memset.
__global__ void clear_counts(Counts* counts) { *counts = {}; }

// A thread takes one stored cell, which is four when the maps are upsampled.
template <int kDoubled>
__global__ void __launch_bounds__(kTileThreads) find_peaks(Decode job, Lists lists) {
  constexpr int kPitch = kTile + 2, kOwn = 1 << kDoubled, kSide = kOwn + 2;
  __shared__ float stored[kPitch * kPitch];
  __shared__ Key found[kTileThreads * kOwn * kOwn];
  __shared__ int32_t count, start;
  const int32_t top = blockIdx.y * kTile, left = blockIdx.x * kTile, channel = blockIdx.z;
  const int32_t rows = job.rows >> kDoubled, columns = job.columns >> kDoubled;
  // Repeating the edge of the map hides no peak and makes none.
  const auto read = [&](int place) {
    return job.maps.bits(job.maps.at(channel, clamp(top - 1 + place / kPitch, 0, rows - 1),
                                     clamp(left - 1 + place % kPitch, 0, columns - 1)));
  };
  const int second = kTileThreads + threadIdx.x;
  const uint32_t bits[2] = {read(threadIdx.x), second < kPitch * kPitch ? read(second) : 0};
  stored[threadIdx.x] = job.maps.value(bits[0]);
  if (second < kPitch * kPitch) stored[second] = job.maps.value(bits[1]);
  if (threadIdx.x == 0) count = 0;
  __syncthreads();

  const int y = threadIdx.x / kTile, x = threadIdx.x % kTile;
  if (top + y < rows && left + x < columns) {
    // As the middle of a map of 3 x 3, so that every index is known when compiling.
    Decode patch{};
    patch.doubled = kDoubled;
    patch.grid_rows = patch.grid_columns = 3;
    const float* const corner = stored + y * kPitch + x;
    float around[kSide * kSide];
#pragma unroll
    for (int i = 0; i < kSide * kSide; ++i) {
      const float logit = patch.enlarged(kDoubled + i / kSide, kDoubled + i % kSide,
                                         [=](int v, int u) { return corner[v * kPitch + u]; });
      around[i] = is_finite(logit) ? logit : -INFINITY;
    }
    float own[kOwn * kOwn];
    unsigned peaks = 0;
    bool spoiled = false;
#pragma unroll
    for (int i = 0; i < kOwn * kOwn; ++i) {
      const float* logit = around + (i / kOwn + 1) * kSide + i % kOwn + 1;
      own[i] = *logit;
      spoiled |= *logit == -INFINITY;
      peaks |= unsigned(job.has_queries() | is_peak(logit, kSide)) << i;
    }
    if (spoiled) lists.counts->spoiled = 1;
    for (; peaks != 0; peaks &= peaks - 1) {
      const int which = __ffs(int(peaks)) - 1;
      float logit = own[0];
#pragma unroll
      for (int i = 1; i < kOwn * kOwn; ++i) logit = which == i ? own[i] : logit;
      const float score = sigmoid(logit);
      const int32_t cell =
          ((top + y) * kOwn + which / kOwn) * job.columns + (left + x) * kOwn + which % kOwn;
      if (score > job.min_score)
        found[atomicAdd(&count, 1)] = key_of(score, cell * job.classes + channel);
    }
  }
  __syncthreads();
  if (count == 0) return;
  if (threadIdx.x == 0) start = atomicAdd(&lists.counts->peaks, count);
  __syncthreads();
  uint32_t most = 0, least_inverted = 0;
  for (int i = threadIdx.x; i < count; i += kTileThreads) {
    const auto score = uint32_t((lists.peaks[start + i] = found[i]) >> 32);
    most = greater(most, score);
    least_inverted = greater(least_inverted, ~score);
  }
  most = warp_max(most);
  least_inverted = warp_max(least_inverted);
  if (threadIdx.x % kWarp > 0 || most == 0) return;
  atomicMax(&lists.counts->most, most);
  atomicMax(&lists.counts->least_inverted, least_inverted);
}

// kPeakLanes lanes take a peak. They write nothing if it is -1.
struct PeakLanes {
  __device__ PeakLanes(const Lists& lists, Key key, int32_t peak)
      : key(key), peak(peak), lane(threadIdx.x % kPeakLanes), row(index_of(key)) {
    lists.by_classes.take(row);
    column = lists.by_columns.take(row);
  }

  __device__ __forceinline__ void write_box(const Decode& job, const Lists& lists) const {
    const float code = job.at(job.first_code() + lesser(lane, kCodes - 1), row, column);
    float codes[kCodes];
#pragma unroll
    for (int i = 0; i < kCodes; ++i) codes[i] = __shfl_sync(kWholeWarp, code, i, kPeakLanes);
    if (lane == 0 && peak >= 0) lists.boxes[peak] = {job.box(codes, row, column), 0};
  }

  __device__ __forceinline__ void write_scores(const Decode& job, const Lists& lists) const {
    Key* keys = lists.by_class + peak * job.classes;
    const auto logit_of = [&](int32_t label) { return job.at(1 + label, row, column); };
    const auto peak_of = [](float logit) { return is_finite(logit) ? logit : INFINITY; };
    // Few heads have more classes than there are lanes.
    const auto for_further = [&](auto body) {
#pragma unroll 1
      for (int32_t i = lane + kPeakLanes; i < job.classes; i += kPeakLanes) body(i, logit_of(i));
    };
    const float first = logit_of(lesser(lane, job.classes - 1));
    float most = peak_of(first);
    for_further([&](int32_t, float logit) { most = greater(most, peak_of(logit)); });
    most = over_lanes<kPeakLanes>(most, [](float a, float b) { return greater(a, b); });
    const float odds = lane < job.classes ? expf(first - most) : 0;
    float total = odds;
    for_further([&](int32_t, float logit) { total += expf(logit - most); });
    total = over_lanes<kPeakLanes>(total, [](float a, float b) { return a + b; });
    if (peak < 0 || lane >= job.classes) return;
    const auto write = [&](int32_t i, float own) {
      keys[i] = key_of(is_finite(most) ? score_of(key) * (own / total) : 0, index_of(key) + i);
    };
    write(lane, odds);
    for_further([&](int32_t i, float logit) { write(i, expf(logit - most)); });
    if (!is_finite(most)) lists.counts->spoiled = 1;
  }

  Key key;
  int32_t peak, lane;
  uint32_t row, column;
};

// True in the last of `blocks` blocks to arrive, which then sees what all of them wrote.
__device__ __forceinline__ bool is_last(Counts* counts, int blocks) {
  __syncthreads();
  int32_t earlier = -1;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.add.s32 %0, [%1], 1;"
                 : "=r"(earlier)
                 : "l"(&counts->blocks_done)
                 : "memory");
  }
  return __syncthreads_or(earlier == blocks - 1);
}

// Boxes are chained by class and by strip of the grid, so each meets only those that it may cover.
struct Suppression {
  static constexpr int kStrips = 64, kChains = 2 * kSelectThreads;
  int32_t chains[kChains];
  uint32_t stays[FASTBEV_MAX_BOXES / kWarp];

  __device__ void clear() {
    chains[threadIdx.x] = chains[threadIdx.x + kSelectThreads] = -1;
    if (threadIdx.x < FASTBEV_MAX_BOXES / kWarp) stays[threadIdx.x] = 0;
  }

  // Leaves a bit in `stays` for each of the `count` best that is kept. True if a box is spoiled.
  __device__ bool run(const Decode& job, const Lists& lists, const Ranking& ranking,
                      int32_t count) {
    const float strips_per_metre = __fdividef(kStrips, job.cell * float(job.grid_columns));
    const auto strip_of = [&](float x) {
      return clamp(__float2int_rd((x - job.x0) * strips_per_metre), 0, kStrips - 1);
    };
    const auto chain = [&](int32_t label, int strip) -> int32_t& {
      return chains[uint32_t(label * kStrips + strip) % kChains];
    };
    int32_t* const next = ranking.unsorted.sources;
    bool spoiled = false;
#pragma unroll 1
    for (int32_t i = threadIdx.x; i < count; i += kSelectThreads) {
      uint32_t peak = ranking.best.sources[i], cell = index_of(ranking.best.keys[i]);
      lists.by_scores.take(peak);
      const PaddedBox box = lists.boxes[peak];
      // Every key here scores above min_score.
      const Reach own = job.reach(box, lists.by_classes.take(cell));
      ranking.reaches[i] = own;
      ranking.best.sources[i] = int32_t(peak);
      spoiled |= !box.finite;
      if (own.label < 0) continue;
      next[i] = atomicExch(&chain(own.label, strip_of(own.x)), i);
      atomicOr(stays + i / kWarp, 1u << i % kWarp);
    }
    __syncthreads();
#pragma unroll 1
    for (int32_t i = threadIdx.x; i < count && !job.has_queries(); i += kSelectThreads) {
      const Reach own = ranking.reaches[i];
      if (own.label < 0) continue;
      const float radius = 1.001f * own.squared * rsqrtf(own.squared);
      const int last = strip_of(own.x + radius);
      // One loop, so that no lane waits at the end of each strip for the longest chain.
      for (int32_t strip = strip_of(own.x - radius), other = -1; other >= 0 || strip <= last;) {
        if (other < 0) other = chain(own.label, strip++);
        if (other < 0) continue;
        const Reach rival = ranking.reaches[other];
        const int32_t after = next[other];
        if ((other > i) & own.covers(rival))
          atomicAnd(stays + other / kWarp, ~(1u << other % kWarp));
        other = after;
      }
    }
    return __syncthreads_or(spoiled);
  }

  // How many stay among the first `words` words. For a whole warp.
  __device__ int32_t count(int32_t words) const {
    uint32_t total = 0;
#pragma unroll 1
    for (int32_t i = threadIdx.x % kWarp; i < words; i += kWarp) total += __popc(stays[i]);
    return int32_t(warp_sum(total));
  }
};

// Neighbouring threads write neighbouring values, since the results may lie in the host's memory.
__device__ __forceinline__ int32_t write_boxes(const Decode& job, const Lists& lists,
                                               const Ranking& ranking,
                                               const Suppression& suppression) {
  const int32_t words = (job.count + kWarp - 1) / kWarp, kept = suppression.count(words);
  int32_t* const peaks = ranking.unsorted.sources;
#pragma unroll 1
  for (int32_t i = threadIdx.x; i / kWarp < words; i += kSelectThreads) {
    const uint32_t word = suppression.stays[i / kWarp], bit = 1u << i % kWarp;
    const int32_t place = suppression.count(i / kWarp) + __popc(word & (bit - 1));
    if (word & bit) {
      peaks[place] = ranking.best.sources[i];
      job.scores.as<float>(place) = score_of(ranking.best.keys[i]);
      job.labels.as<int32_t>(place) = ranking.reaches[i].label;
    }
    if (i >= kept && i < job.count) {
      job.scores.as<float>(i) = 0;
      job.labels.as<int32_t>(i) = 0;
    }
  }
  __syncthreads();
  // A thread keeps to one of a box's values.
  constexpr int kRows = kSelectThreads / FASTBEV_BOX_VALUES, kAtOnce = 5;
  const int32_t value = threadIdx.x % FASTBEV_BOX_VALUES, row = threadIdx.x / FASTBEV_BOX_VALUES;
#pragma unroll 1
  for (int32_t first = row; first < job.count && row < kRows; first += kAtOnce * kRows) {
    float values[kAtOnce];
#pragma unroll
    for (int i = 0, place = first; i < kAtOnce; ++i, place += kRows)
      values[i] = place < kept ? lists.boxes[peaks[place]].values[value] : 0;
#pragma unroll
    for (int i = 0, place = first; i < kAtOnce; ++i, place += kRows) {
      if (place < job.count) job.boxes.as<float>(place, value) = values[i];
    }
  }
  return kept;
}

FASTBEV_INLINE int64_t cells_of(const ClassMap& map) {
  return int64_t{map.channels} * map.rows * map.columns;
}

__device__ __forceinline__ void mark_cells(const ClassMap& map, uint32_t block) {
#pragma unroll 1
  for (int i = 0; i < kCellsPerThread; ++i) {
    const uint32_t index = (block * kCellsPerThread + i) * blockDim.x + threadIdx.x;
    const uint32_t line = index / map.columns;
    if (index >= cells_of(map)) return;
    const bool finite = map.mark(line / map.rows, line % map.rows, index % map.columns);
    if (!finite && map.spoiled != nullptr) *map.spoiled = 1;
  }
}

__global__ void __launch_bounds__(kTileThreads) mark_classes(ClassMap map) {
  mark_cells(map, blockIdx.x);
}

// Blocks from `readers` on mark the map, which so reaches the host while the boxes are chosen.
template <int32_t kDtype, bool kShared>
__global__ void __launch_bounds__(kSelectThreads, 1)
    choose_boxes(Decode job, const Lists lists, int readers, const ClassMap map) {
  __shared__ Histogram histogram;
  __shared__ Suppression suppression;
  job.maps.dtype = kDtype;  // which lets the reads of a cell be in flight together
  if (int(blockIdx.x) >= readers) return mark_cells(map, blockIdx.x - readers);
  const Counts counts = *lists.counts;
  const Ranking ranking(kShared ? reinterpret_cast<Reach*>(block_memory())
                                : lists.rankings + blockIdx.x * Ranking::size(job.count),
                        job.count);
  suppression.clear();
  histogram.clear();
  const Selection best_peaks(lists.peaks, counts.peaks, job.count, histogram);
  __syncthreads();
  const int32_t peaks =
      best_peaks.sort(~counts.least_inverted, counts.most, ranking.unsorted, ranking.best);
  histogram.clear();
  // Half of the warps take the boxes, and half the scores.
  const int warp = threadIdx.x / kWarp;
#pragma unroll 1
  for (int32_t first = (warp % kPeakWarps * readers + blockIdx.x) * kPeaksPerWarp; first < peaks;
       first += readers * kPeakWarps * kPeaksPerWarp) {
    const int32_t peak = first + threadIdx.x % kWarp / kPeakLanes;
    const PeakLanes lanes(lists, ranking.best.keys[lesser(peak, peaks - 1)],
                          peak < peaks ? peak : -1);
    if (warp < kPeakWarps) {
      lanes.write_box(job, lists);
    } else if (job.shares_centres()) {
      lanes.write_scores(job, lists);
    }
  }
  const float least_peak = peaks == job.count ? score_of(ranking.best.keys[peaks - 1]) : 0;
  if (!is_last(lists.counts, readers)) return;

  const int32_t spoiled_logits = lists.counts->spoiled;
  int32_t count = peaks;
  if (job.shares_centres()) {
    // Each peak gives some class at least an even share, so lower scores cannot be among the best.
    const Selection selection(lists.by_class, peaks * job.classes, job.count, histogram);
    // The boxes are wanted next.
    for (int32_t i = 2 * threadIdx.x; i < peaks; i += 2 * kSelectThreads)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(lists.boxes + i));
    const float even = spoiled_logits || least_peak < 1e-30f
                           ? 0
                           : __fdividef(0.99f * least_peak, float(job.classes));
    count = selection.sort(same_bits<uint32_t>(greater(even, fabsf(job.min_score))) + 1,
                           counts.most, ranking.unsorted, ranking.best);
  } else {
    for (int32_t i = threadIdx.x; i < count; i += kSelectThreads) ranking.best.sources[i] = i;
  }
  const bool spoiled_boxes = suppression.run(job, lists, ranking, count);
  const int32_t kept = write_boxes(job, lists, ranking, suppression);
  if (threadIdx.x > 0) return;
  job.summary.as<int32_t>(0) = kept;
  job.summary.as<int32_t>(1) = spoiled_logits | spoiled_boxes;
  *lists.counts = {};
}

void launch_decode(Queue queue, const Decode& job, const ClassMap& map, bool cleared,
                   Workspace& workspace) {
  const OnDevice current(queue.device);
  const cudaStream_t stream = stream_of(queue);
  const size_t count = job.count, ranking = Ranking::size(job.count);
  int room = 0;
  check(cudaDeviceGetAttribute(&room, cudaDevAttrMaxSharedMemoryPerBlockOptin, queue.device),
        "describe the device");
  room = lesser(room - kOtherBytes, kMostBytes);
  const auto bytes = int(ranking * sizeof(Reach));
  const bool shared = bytes <= room;
  const int readers =
      lesser(int(ceil_div(job.count, kPeakWarps * kPeaksPerWarp)), multiprocessors());
  const Lists lists{workspace.take<Counts>(1),
                    workspace.take<Key>(job.most_peaks()),
                    workspace.take<Key>(count * job.scores_per_peak()),
                    workspace.take<PaddedBox>(count),
                    shared ? nullptr : workspace.take<Reach>(readers * ranking),
                    Divisor(job.classes),
                    Divisor(job.columns),
                    Divisor(job.scores_per_peak())};
  workspace.commit();
  if (!cleared) launch(clear_counts, 1, 1, 0, stream, lists.counts);
  const dim3 tiles(ceil_div(job.columns >> job.doubled, kTile),
                   ceil_div(job.rows >> job.doubled, kTile), job.centre_channels());
  launch(job.doubled ? find_peaks<1> : find_peaks<0>, tiles, kTileThreads, 0, stream, job, lists);
  constexpr decltype(&choose_boxes<0, false>) kByDtype[][2] = {
      {choose_boxes<FASTBEV_FLOAT32, false>, choose_boxes<FASTBEV_FLOAT32, true>},
      {choose_boxes<FASTBEV_FLOAT16, false>, choose_boxes<FASTBEV_FLOAT16, true>},
      {choose_boxes<FASTBEV_BFLOAT16, false>, choose_boxes<FASTBEV_BFLOAT16, true>}};
  const auto choose = kByDtype[job.maps.dtype][shared];
  if (shared && bytes > kUsualBytes) {
    check(cudaFuncSetAttribute(choose, cudaFuncAttributeMaxDynamicSharedMemorySize, room),
          "give a kernel more shared memory");
  }
  launch(choose, readers + ceil_div(cells_of(map), kSelectThreads * kCellsPerThread),
         kSelectThreads, shared ? bytes : 0, stream, job, lists, readers, map);
}

}  // namespace

void decode(Queue queue, const Decode& job, Workspace& workspace) {
  launch_decode(queue, job, {}, false, workspace);
}

void decode_frame(Queue queue, const Decode& job, const ClassMap& map, Workspace& workspace) {
  launch_decode(queue, job, map, true, workspace);
}

void class_map(Queue queue, const ClassMap& map) {
  const OnDevice current(queue.device);
  launch(mark_classes, ceil_div(cells_of(map), kTileThreads * kCellsPerThread), kTileThreads, 0,
         stream_of(queue), map);
}

}  // namespace fastbev::detail::cuda
