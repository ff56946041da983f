// Splatting 16-bit data on the matrix units, by the tiles of ops/splat_tiles.hpp.
#include "cuda/matrix_units.cuh"
#include "cuda/splat.cuh"

namespace fastbev::detail::cuda {
namespace {

constexpr int kThreads = kWarpsPerTileBlock * kWarp, kChunksAtOnce = 2;

struct TileTables {
  const Chunk* chunks;
  const TileTask* tasks;
  const uint32_t* cells;
  PointLists lists;
  Packing packing, cell_packing;
  unsigned first_lone_block;
};

struct DeviceTiles : DeviceResource {
  explicit DeviceTiles(const SplatPlan& plan) {
    // A small plan is bound by latency, so its tiles are shared among more warps.
    const int64_t share = int64_t(plan.points.size()) / multiprocessors();
    const SplatTiles tiles(plan, share < 4096 ? 2 : share >= 32768 && is_small_device() ? 12 : 6);
    chunks = upload(tiles.chunks);
    tasks = upload(tiles.tasks);
    cells = upload(tiles.cells);
    blocks = unsigned(tiles.tasks.size() / kWarpsPerTileBlock);
    while (first_lone_block < blocks && tiles.tasks[first_lone_block * kWarpsPerTileBlock].team > 1)
      ++first_lone_block;
  }

  DeviceArray<Chunk> chunks;
  DeviceArray<TileTask> tasks;
  DeviceArray<uint32_t> cells;
  unsigned blocks, first_lone_block = 0;
};

// One warp's shared memory. Odd pitches keep rows in different banks.
template <int kVectors>
union Stage {
  uint4 features[kChunksAtOnce][kTileSide][kVectors + 1];
  float sums[kTileSide][kVectors * 8 + 8];
};

// A lane's part of a chunk. Each quad of lanes fetches two pixels.
struct ChunkEntry {
  uint2 pixels, bins;
};

// Starts to fetch a chunk's features, if it is `present`, and reads the lane's eight depths.
template <class T, int kVectors>
__device__ __forceinline__ void fetch_chunk(const Splat& job, Packing packing, ChunkEntry entry,
                                            bool present, const T* features, const uint16_t* depth,
                                            uint4 (&rows)[kTileSide][kVectors + 1],
                                            uint16_t (&depths)[8]) {
  const int lane = threadIdx.x % kWarp, member = lane % 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Pixel pixel = packing.unpack(half == 0 ? entry.pixels.x : entry.pixels.y);
    const T* feature = steps_past(features, job.feature_offset(pixel) + member * 8);
#pragma unroll
    for (int vector = 0; vector < kVectors; vector += 4) {
      if (present && vector + member < kVectors)
        start_copy(&rows[lane / 4 + half * 8][vector + member], feature + vector * 8);
    }
    const int ray = job.depth.within(pixel.layer, 0, pixel.row, pixel.column);
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int start = __shfl_sync(kWholeWarp, ray, member * 8 + slot * 4);
#pragma unroll
      for (int place = slot; place < 4; place += 2) {
        const int bin = (half == 0 ? entry.bins.x : entry.bins.y) >> place * 8 & 255;
        depths[half * 4 + place] =
            bin == kNoBin ? 0 : __ldg(steps_past(depth, start + bin * job.depth.steps[1]));
      }
    }
  }
}

// A feature that is not finite spoils its whole tile through the matrix's zeros, so such a tile's
// cells are summed again point by point.
template <class T>
__device__ __forceinline__ Sums<T, 8> sum_points(const Splat& job, PointLists lists, int sample,
                                                 int64_t cell, const T* features) {
  Sums<T, 8> total = {};
#pragma unroll 1
  for (uint32_t i = lists.starts[cell]; i < lists.starts[cell + 1]; ++i) {
    const Term<int32_t> term = term_of_point(job, sample, lists.points[i]);
    total.add(term.weight, Vector<T, 8>::load(features + term.offset));
  }
  return total;
}

template <class T, int kVectors>
__global__ void __launch_bounds__(kThreads, 2)
    splat_tiles(const Splat job, const TileTables tables, int first_sample) {
  __shared__ Stage<kVectors> stages[kWarpsPerTileBlock];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp,
            sample = first_sample + blockIdx.z;
  const int channel = blockIdx.y * kVectors * 8;
  const auto task = same_bits<TileTask>(
      __ldg(reinterpret_cast<const uint4*>(tables.tasks) + blockIdx.x * kWarpsPerTileBlock + warp));
  const T* features = &job.features.as<T>(sample) + channel;
  const uint16_t* depth = &job.depth.as<uint16_t>(sample);
  Stage<kVectors>& stage = stages[warp];

  ChunkEntry entries[kChunksAtOnce] = {};
  const auto read_entries = [&](uint32_t first) {
    const Chunk* chunk = tables.chunks + first;
#pragma unroll
    for (int i = 0; i < kChunksAtOnce; ++i) {
      entries[i].bins = {~0u, ~0u};
      if (first + i >= task.end_chunk) continue;
      entries[i] = {__ldg(reinterpret_cast<const uint2*>(chunk[i].pixels[lane / 4])),
                    __ldg(reinterpret_cast<const uint2*>(chunk[i].bins[lane]))};
    }
  };
  read_entries(task.first_chunk);
  const uint32_t own_cell = __ldg(tables.cells + task.tile * kTileSide + lane % kTileSide);
  float sums[kVectors][4] = {};
  for (uint32_t first = task.first_chunk; first < task.end_chunk; first += kChunksAtOnce) {
    uint16_t depths[kChunksAtOnce][8];
#pragma unroll
    for (int i = 0; i < kChunksAtOnce; ++i) {
      fetch_chunk<T, kVectors>(job, tables.packing, entries[i], first + i < task.end_chunk,
                               features, depth, stage.features[i], depths[i]);
    }
    read_entries(first + kChunksAtOnce);
    wait_for_copies();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunksAtOnce; ++i) {
      if (first + i >= task.end_chunk) break;
      unsigned matrix[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        matrix[j] = depths[i][2 * j] | unsigned{depths[i][2 * j + 1]} << 16;
#pragma unroll
      for (int vector = 0; vector < kVectors; vector += 2) {
        const uint4 b =
            load_transposed(&stage.features[i][lane % kTileSide][vector + lane / kTileSide]);
        multiply_add<T>(sums[vector], matrix, b.x, b.y);
        multiply_add<T>(sums[vector + 1], matrix, b.z, b.w);
      }
    }
    __syncwarp();
  }
#pragma unroll
  for (int i = 0; i < 2 * kVectors; ++i) {
    const float* pair = sums[i / 2] + i % 2 * 2;
    *reinterpret_cast<float2*>(&stage.sums[lane / 4 + i % 2 * 8][i / 2 * 8 + lane % 4 * 2]) = {
        pair[0], pair[1]};
  }
  constexpr int32_t kNowhere = INT32_MIN;
  const int32_t own_offset = own_cell == kNoCell
                                 ? kNowhere
                                 : int32_t(job.bev.offset(tables.cell_packing.unpack(own_cell)));
  // Teams only get smaller, so a block that starts with a lone warp has no others.
  tables.first_lone_block <= blockIdx.x ? __syncwarp() : __syncthreads();

  // The team's warps add up their parts, eight channels to a lane.
  const int leader = warp & -int(task.team);
  T* bev = static_cast<T*>(job.bev.data) + sample * job.bev.batch + channel;
#pragma unroll 1
  for (unsigned item = (warp - leader) * kWarp + lane; item < kTileSide * kVectors;
       item += task.team * kWarp) {
    const int row = item / kVectors, column = item % kVectors * 8;
    const int32_t offset = __shfl_sync(kWholeWarp, own_offset, row);
    if (offset == kNowhere) continue;
    const auto part = [&](int member) {
      const auto* halves =
          reinterpret_cast<const float4*>(&stages[leader + member].sums[row][column]);
      const float4 a = halves[0], b = halves[1];
      return Sums<T, 8>{{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    };
    Sums<T, 8> total = part(0);
#pragma unroll 1
    for (int member = 1; member < int(task.team); ++member) {
      const Sums<T, 8> more = part(member);
#pragma unroll
      for (int i = 0; i < 8; ++i) total.of[i] += more.of[i];
    }
    float size = 0;
#pragma unroll
    for (const float value : total.of) size += fabsf(value);
    if (!(size < INFINITY)) {
      const Pixel cell = tables.cell_packing.unpack(tables.cells[task.tile * kTileSide + row]);
      total = sum_points(job, tables.lists, sample,
                         job.grid.index(cell.layer, cell.row, cell.column), features + column);
    }
    total.store(steps_past(bev, offset + column));
  }
}

template <class T, int kVectors>
bool launch_tiles(Queue queue, const Splat& job, const SplatPlan& plan,
                  const DeviceSplatPlan& on_device) {
  if (job.channels % (kVectors * 8) != 0 || job.channels / (kVectors * 8) > kMaxBlocksYZ)
    return false;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, splat_tiles<T, kVectors>), "describe a kernel");
  if (attributes.ptxVersion < 80) return false;
  const DeviceTiles& tiles = on_device.tiles.get<DeviceTiles>(queue.device, plan);
  if (tiles.blocks == 0) return false;
  const TileTables tables{tiles.chunks.get(),    tiles.tasks.get(),
                          tiles.cells.get(),     {on_device.starts.get(), on_device.points.get()},
                          Packing::of(job.map),  Packing::of(job.grid),
                          tiles.first_lone_block};
  for (int64_t first = 0; first < job.batch; first += kMaxBlocksYZ) {
    const dim3 blocks(tiles.blocks, job.channels / (kVectors * 8),
                      lesser(kMaxBlocksYZ, job.batch - first));
    launch(splat_tiles<T, kVectors>, blocks, kThreads, 0, stream_of(queue), job, tables,
           int(first));
  }
  return true;
}

}  // namespace

bool splat_by_tiles(Queue queue, const Splat& job, const SplatPlan& plan,
                    const DeviceSplatPlan& on_device) {
  const auto widest = [&](auto type) {
    using T = decltype(type);
    return launch_tiles<T, 10>(queue, job, plan, on_device) ||
           launch_tiles<T, 8>(queue, job, plan, on_device) ||
           launch_tiles<T, 4>(queue, job, plan, on_device);
  };
  const int32_t dtype = job.features.dtype;
  if (dtype == FASTBEV_FLOAT32 || job.depth.dtype != dtype || !has_wide_rows(job)) return false;
  return dtype == FASTBEV_FLOAT16 ? widest(__half{}) : widest(__nv_bfloat16{});
}

}  // namespace fastbev::detail::cuda
