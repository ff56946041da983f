// Splatting on the matrix units, by the tiles of ops/splat/splat_tiles.hpp.
#include "ops/cuda/levels.cuh"
#include "ops/cuda/matrix_units.cuh"
#include "ops/splat/splat.cuh"

namespace fastbev::detail::cuda {
namespace {

constexpr int kThreads = kWarpsPerTileBlock * kWarp;

struct TileTables {
  const Chunk* chunks;
  const TileTask* tasks;
  const uint32_t *cells, *empty_cells;
  PointLists lists;
  Packing packing, cell_packing;
  uint32_t first_lone_block, empty_count, empty_per_warp;
  SplatLevels levels;
};

struct DeviceTiles : DeviceResource {
  explicit DeviceTiles(const SplatPlan& plan) {
    // A small plan is bound by latency, so its tiles are shared among more warps.
    const int64_t share = int64_t(plan.points.size()) / multiprocessors();
    const SplatTiles tiles(plan, share < 1024                          ? 2
                                 : share < 4096                        ? 4
                                 : share >= 32768 && is_small_device() ? 12
                                                                       : 6);
    chunks = upload(tiles.chunks);
    tasks = upload(tiles.tasks);
    cells = upload(tiles.cells);
    empty_cells = upload(tiles.empty_cells);
    empty_count = uint32_t(tiles.empty_cells.size());
    blocks = unsigned(tiles.tasks.size() / kWarpsPerTileBlock);
    while (first_lone_block < blocks && tiles.tasks[first_lone_block * kWarpsPerTileBlock].team > 1)
      ++first_lone_block;
  }

  DeviceArray<Chunk> chunks;
  DeviceArray<TileTask> tasks;
  DeviceArray<uint32_t> cells, empty_cells;
  uint32_t empty_count, blocks, first_lone_block = 0;
};

template <class T>
constexpr int kChunksAtOnce = 4 / sizeof(T);

// One warp's shared memory.
template <class T, int kVectors>
union Stage {
  StagedRows<T, kVectors> features[kChunksAtOnce<T>];
  float sums[kTileSide][kVectors * 8 + 8];
};

// A lane's part of a chunk.
struct ChunkEntry {
  uint32_t pixel;
  uint2 bins;
};

// Starts to fetch a chunk's features, and reads the lane's eight depths.
// `offset` is that of the lane's pixel: in the features, or from lane 16 on in the depths.
// INT8 features come as `levels`, and are staged as whole numbers.
template <class T, int kVectors, class Depth>
__device__ __forceinline__ void fetch_chunk(int32_t offset, uint2 bins, const T* features,
                                            const int8_t* levels, const Depth* depth,
                                            int32_t bin_step, StagedRows<T, kVectors>& rows,
                                            Depth (&depths)[8]) {
  constexpr int kCopies = kVectors * sizeof(T) / 2;
  const int lane = threadIdx.x % kWarp, member = lane % 4;
  uint2 read[kCopies / 2];
#pragma unroll
  for (int i = 0; i < kCopies / 2; ++i) {
    const unsigned item = i * kWarp + lane, row = item / kCopies, column = item % kCopies;
    const int32_t pixel = __shfl_sync(kWholeWarp, offset, row);
    if (levels != nullptr) {
      read[i] = __ldg(reinterpret_cast<const uint2*>(levels + pixel) + column);
    } else {
      start_copy<true>(&rows[row][column],
                       reinterpret_cast<const uint4*>(features + pixel) + column);
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int ray = __shfl_sync(kWholeWarp, offset, kTileSide + half * 8 + member * 2 + slot);
#pragma unroll
      for (int place = slot; place < 4; place += 2) {
        const int bin = int(__byte_perm(half == 0 ? bins.x : bins.y, 0, 0x4440 + place));
        depths[half * 4 + place] = bin == kNoBin ? 0 : __ldg(depth + (ray + bin * bin_step));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kCopies / 2 && levels != nullptr; ++i) {
    const unsigned item = i * kWarp + lane;
    rows[item / kCopies][item % kCopies] = {halves_of<0>(read[i].x), halves_of<1>(read[i].x),
                                            halves_of<0>(read[i].y), halves_of<1>(read[i].y)};
  }
}

constexpr int32_t kNowhere = INT32_MIN;

__device__ __forceinline__ int32_t offset_of(const Splat& job, Packing packing, uint32_t cell) {
  const Pixel at = packing.unpack(cell);
  return cell == kNoCell ? kNowhere
                         : at.layer * int32_t(job.bev.layer) + at.row * int32_t(job.bev.row) +
                               at.column * int32_t(job.bev.column);
}

// Every warp clears a share of the empty cells, which so reach memory while others wait to read.
template <class T, int kVectors>
__device__ __forceinline__ void clear_cells(const Splat& job, const TileTables& tables,
                                            uint32_t warp, T* bev, int8_t* levels) {
  constexpr int kStores = kVectors * sizeof(T) / 2;
  const uint32_t lane = threadIdx.x % kWarp, start = warp * tables.empty_per_warp;
  const uint32_t end = lesser(start + tables.empty_per_warp, tables.empty_count);
#pragma unroll 1
  for (uint32_t first = start; first < end; first += kWarp) {
    const uint32_t count = lesser<uint32_t>(end - first, kWarp);
    const int32_t own =
        offset_of(job, tables.cell_packing,
                  lane < count ? __ldg(tables.empty_cells + first + lane) : kNoCell);
#pragma unroll 1
    for (uint32_t item = lane; item - lane < count * kStores; item += kWarp) {
      const int32_t offset = __shfl_sync(kWholeWarp, own, item / kStores);
      if (offset == kNowhere) continue;
      if (levels != nullptr) {
        reinterpret_cast<uint2*>(levels + offset)[item % kStores] = {};
      } else {
        __stcs(reinterpret_cast<uint4*>(bev + offset) + item % kStores, {});
      }
    }
  }
}

// A feature that is not finite spoils its whole tile through the matrix's zeros, so such a tile's
// cells are summed again point by point.
template <class T>
__device__ __forceinline__ EightSums<T> sum_points(const Splat& job, PointLists lists, int sample,
                                                   int64_t cell, const T* features) {
  EightSums<T> total;
#pragma unroll 1
  for (uint32_t i = lists.starts[cell]; i < lists.starts[cell + 1]; ++i) {
    const Term<int32_t> term = term_of_point(job, sample, lists.points[i]);
    total.add(term.weight, features + term.offset);
  }
  return total;
}

template <class T, class Depth, int kVectors>
constexpr int kBlocksAtOnce =
    kVectors <= 4 ? 2 + (kOnHopper || sizeof(Depth) == 2)
                  : 1 + (kOnHopper || kVectors < 10 || sizeof(T) == sizeof(Depth));

// Depth is float, or uint16_t for the bits of a T. kLevels is for one sample in float16 or INT8.
template <class T, class Depth, int kVectors, bool kLevels>
__global__ void __launch_bounds__(kThreads, (kBlocksAtOnce<T, Depth, kVectors>))
    splat_tiles(const Splat job, const TileTables tables, int first_sample) {
  constexpr int kAtOnce = kChunksAtOnce<T>;
  __shared__ Stage<T, kVectors> stages[kWarpsPerTileBlock];
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0), lane = threadIdx.x % kWarp;
  const int sample = first_sample + blockIdx.z, channel = blockIdx.y * kVectors * 8;
  const uint32_t index = blockIdx.x * kWarpsPerTileBlock + warp;
  const auto task =
      same_bits<TileTask>(__ldg(reinterpret_cast<const uint4*>(tables.tasks) + index));
  const T* features = held(&job.features.as<T>(sample) + channel);
  const Depth* depth = held(&job.depth.as<Depth>(sample));
  T* bev = static_cast<T*>(job.bev.data) + sample * job.bev.batch + channel;
  const bool reads_levels = kLevels && tables.levels.feature_scale != 0;
  const bool writes_levels = kLevels && tables.levels.inverse_scale != 0;
  const int8_t* from_levels =
      reads_levels ? static_cast<const int8_t*>(job.features.data) + channel : nullptr;
  int8_t* to_levels = writes_levels ? static_cast<int8_t*>(job.bev.data) + channel : nullptr;
  auto& stage = stages[warp];

  ChunkEntry entries[kAtOnce] = {};
  const auto read_entries = [&](uint32_t first) {
    const Chunk* chunk = tables.chunks + first;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= task.end_chunk) continue;
      entries[i] = {__ldg(chunk[i].pixels + lane % kTileSide),
                    __ldg(reinterpret_cast<const uint2*>(chunk[i].bins[lane]))};
    }
  };
  read_entries(task.first_chunk);
  const uint32_t own_cell = __ldg(tables.cells + task.tile * kTileSide + lane % kTileSide);
  const auto step = [&](int axis) {
    return lane < kTileSide ? job.features.steps[axis] : job.depth.steps[axis];
  };
  const Pixel steps{step(0), step(2), step(3)};
  float sums[kVectors][4] = {};
  for (uint32_t first = task.first_chunk; first < task.end_chunk; first += kAtOnce) {
    Depth depths[kAtOnce][8];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i > 0 && first + i >= task.end_chunk) break;
      const Pixel at = tables.packing.unpack(entries[i].pixel);
      fetch_chunk<T, kVectors>(
          at.layer * steps.layer + at.row * steps.row + at.column * steps.column, entries[i].bins,
          features, from_levels, depth, job.depth.steps[1], stage.features[i], depths[i]);
    }
    read_entries(first + kAtOnce);
    wait_for_copies();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i > 0 && first + i >= task.end_chunk) break;
      add_product<T>(sums, depths[i], stage.features[i]);
    }
    __syncwarp();
  }
#pragma unroll
  for (int i = 0; i < 2 * kVectors; ++i) {
    const float* pair = sums[i / 2] + i % 2 * 2;
    *reinterpret_cast<float2*>(&stage.sums[lane / 4 + i % 2 * 8][i / 2 * 8 + lane % 4 * 2]) = {
        pair[0], pair[1]};
  }
  clear_cells<T, kVectors>(job, tables, index, bev, to_levels);
  const int32_t own_offset = offset_of(job, tables.cell_packing, own_cell);
  // Teams only get smaller, so a block that starts with a lone warp has no others.
  tables.first_lone_block <= blockIdx.x ? __syncwarp() : __syncthreads();

  // The team's warps add up their parts, eight channels to a lane.
  const int leader = warp & -int(task.team);
#pragma unroll 1
  for (unsigned item = (warp - leader) * kWarp + lane; item < kTileSide * kVectors;
       item += task.team * kWarp) {
    const int row = item / kVectors, column = item % kVectors * 8;
    const int32_t offset = __shfl_sync(kWholeWarp, own_offset, row);
    if (offset == kNowhere) continue;
    EightSums<T> total;
    total.add(&stages[leader].sums[row][column]);
#pragma unroll 1
    for (int member = 1; member < int(task.team); ++member)
      total.add(&stages[leader + member].sums[row][column]);
    if (reads_levels) {
#pragma unroll
      for (float& sum : total.parts[0].of) sum *= tables.levels.feature_scale;
    } else if (!total.is_finite()) {
      const Pixel cell = tables.cell_packing.unpack(tables.cells[task.tile * kTileSide + row]);
      total = sum_points(job, tables.lists, sample,
                         job.grid.index(cell.layer, cell.row, cell.column), features + column);
    }
    if constexpr (kLevels) {
      if (writes_levels) {
        const float* eight = total.parts[0].of;
        *reinterpret_cast<uint2*>(to_levels + offset + column) = {
            levels_of(eight, tables.levels.inverse_scale),
            levels_of(eight + 4, tables.levels.inverse_scale)};
        continue;
      }
    }
    total.store(steps_past(bev, offset + column));
  }
}

template <class T, class Depth, int kVectors, bool kLevels = false>
bool launch_tiles(Queue queue, const Splat& job, const SplatPlan& plan,
                  const DeviceSplatPlan& on_device, SplatLevels levels = {}) {
  const auto kernel = splat_tiles<T, Depth, kVectors, kLevels>;
  if (job.channels % (kVectors * 8) != 0 || job.channels / (kVectors * 8) > kMaxBlocksYZ ||
      !has_matrix_units(kernel))
    return false;
  const DeviceTiles& tiles = on_device.tiles.get<DeviceTiles>(queue.device, plan);
  if (tiles.blocks == 0) return false;
  const TileTables tables{tiles.chunks.get(),
                          tiles.tasks.get(),
                          tiles.cells.get(),
                          tiles.empty_cells.get(),
                          {on_device.starts.get(), on_device.points.get()},
                          Packing::of(job.map),
                          Packing::of(job.grid),
                          tiles.first_lone_block,
                          tiles.empty_count,
                          uint32_t(ceil_div(tiles.empty_count, tiles.blocks * kWarpsPerTileBlock)),
                          levels};
  for (int64_t first = 0; first < job.batch; first += kMaxBlocksYZ) {
    const dim3 blocks(tiles.blocks, job.channels / (kVectors * 8),
                      lesser(kMaxBlocksYZ, job.batch - first));
    launch(kernel, blocks, kThreads, 0, stream_of(queue), job, tables, int(first));
  }
  return true;
}

}  // namespace

bool splat_by_tiles(Queue queue, const Splat& job, const SplatPlan& plan,
                    const DeviceSplatPlan& on_device) {
  const auto widest = [&](auto type, auto depth) {
    using T = decltype(type);
    using Depth = decltype(depth);
    return launch_tiles<T, Depth, 10>(queue, job, plan, on_device) ||
           launch_tiles<T, Depth, 8>(queue, job, plan, on_device) ||
           launch_tiles<T, Depth, 4>(queue, job, plan, on_device) ||
           launch_tiles<T, Depth, 2>(queue, job, plan, on_device);
  };
  const auto by_depth = [&](auto type) {
    return job.depth.dtype == FASTBEV_FLOAT32 ? widest(type, float{}) : widest(type, uint16_t{});
  };
  if (!has_wide_rows(job)) return false;
  if (job.features.dtype == FASTBEV_FLOAT32) return widest(float{}, float{});
  return job.features.dtype == FASTBEV_FLOAT16 ? by_depth(__half{}) : by_depth(__nv_bfloat16{});
}

bool splat_levels_by_tiles(Queue queue, const Splat& job, const SplatPlan& plan,
                           SplatLevels levels) {
  const OnDevice current(queue.device);
  if (!has_wide_rows(job) || job.depth.dtype != FASTBEV_FLOAT16) return false;
  const auto& on_device = plan.uploads.get<DeviceSplatPlan>(queue.device, plan);
  return launch_tiles<__half, uint16_t, 4, true>(queue, job, plan, on_device, levels) ||
         launch_tiles<__half, uint16_t, 2, true>(queue, job, plan, on_device, levels);
}

}  // namespace fastbev::detail::cuda
