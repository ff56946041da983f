// Four lanes take one head of one query. Each locates one point, then all four read each point.
#include "cuda/dots.cuh"
#include "cuda/operators.hpp"

namespace fastbev::detail::cuda {
namespace {

constexpr int kThreads = 128;

// A block takes many queries but few heads, since neighbouring queries read the same pixels. A slot
// is the part of a head's channels that one quad covers.
struct Blocks {
  int parts, slot_bits, across, down;

  __device__ bool find(const Deform& job, Query& at, int& part) const {
    const int quad = threadIdx.x / kQuad, line = blockIdx.x / down;
    const int query =
        (blockIdx.x - line * down) * (blockDim.x / kQuad >> slot_bits) + (quad >> slot_bits);
    const int slot = (line % across << slot_bits) + (quad & ((1 << slot_bits) - 1));
    at = {line / across, min(query, job.queries - 1), min(slot / parts, job.heads - 1)};
    part = slot % parts;
    return query < job.queries && slot < job.heads * parts;
  }
};

constexpr int32_t kOffMap = INT32_MIN;

// Deform::point, with the query's part of each address worked out once.
struct PointReader {
  const char *locations, *weights;

  __device__ PointReader(const Deform& job, Query at)
      : locations(start(job.locations, at)), weights(start(job.weights, at)) {}

  __device__ DeformPoint read(const Deform& job, int level, int index) const {
    const int location = job.locations.within(0, 0, level, index);
    return {bits(job.locations.dtype, locations, location),
            bits(job.locations.dtype, locations, location + job.locations.steps[4]),
            bits(job.weights.dtype, weights, job.weights.within(0, 0, level, index))};
  }

  template <class Tensor>
  static __device__ const char* start(const Tensor& tensor, Query at) {
    return static_cast<const char*>(tensor.data) +
           tensor.at(at.batch, at.query, at.head) * (tensor.dtype == FASTBEV_FLOAT32 ? 4 : 2);
  }

  static __device__ uint32_t bits(int32_t dtype, const char* start, int32_t offset) {
    const char* place = steps_past(start, offset, dtype == FASTBEV_FLOAT32 ? 4 : 2);
    return dtype == FASTBEV_FLOAT32 ? __ldg(reinterpret_cast<const uint32_t*>(place))
                                    : __ldg(reinterpret_cast<const uint16_t*>(place));
  }
};

// Calls visit(level, first, point) for each run of four points, with the next run's on their way.
template <class Visit>
__device__ __forceinline__ void for_each_run(const Deform& job, Query at, Visit&& visit) {
  const PointReader reader(job, at);
  const auto read = [&](int level, int first) {
    return reader.read(job, level, min(first + int(threadIdx.x % kQuad), job.points - 1));
  };
  if (job.points == 0) return;
  DeformPoint next = read(0, 0);
  for (int level = 0; level < job.level_count; ++level) {
    for (int first = 0; first < job.points; first += kQuad) {
      const DeformPoint point = next;
      const bool last = first + kQuad >= job.points;
      next = read(min(level + last, job.level_count - 1), last ? 0 : first + kQuad);
      visit(level, first, point);
    }
  }
}

// Calls visit(spot, offset) for one point of each lane, once for each camera of the quad. The whole
// warp keeps in step, with an offset of kOffMap where there is nothing to read.
template <bool kCameras, class Visit>
__device__ __forceinline__ void for_each_camera(const Deform& job, Query at, int level, int index,
                                                DeformPoint point, uint64_t cameras, float share,
                                                Visit&& visit) {
  const bool has_point = index < job.points;
  while (!kCameras || __any_sync(kWholeWarp, cameras != 0)) {
    const int camera = kCameras && cameras != 0 ? lowest_bit(cameras) : 0;
    Spot spot;
    const bool found =
        job.locate(at, job.levels[level], index, point, camera, share, spot, kCameras);
    visit(spot, found && has_point && cameras != 0
                    ? job.values.within(camera, job.pixel_of(job.levels[level], spot))
                    : kOffMap);
    if (!kCameras) break;
    cameras &= cameras - 1;
  }
}

// Loads are not branched round, so that those of two points can be in flight together.
template <class T, int N>
__device__ __forceinline__ void load_taps(const T* values, int32_t offset, int right, int down,
                                          Vector<T, N> (&taps)[4]) {
  const T* top = steps_past(values, offset == kOffMap ? 0 : offset);
  const T* bottom = steps_past(top, down);
  const T* const places[4] = {top, steps_past(top, right), bottom, steps_past(bottom, right)};
#pragma unroll
  for (int i = 0; i < 4; ++i) taps[i] = Vector<T, N>::load(places[i]);
}

template <class T, int N, bool kCameras>
__global__ void __launch_bounds__(kThreads, kCameras ? 6 : 7)
    sum_points(const Deform job, const Blocks blocks) {
  Query at;
  int part;
  const bool has_slot = blocks.find(job, at, part);
  const int lane = threadIdx.x % kQuad, channel = (part * kQuad + lane) * N;
  const T* values = &job.values.as<T>(at.batch, 0, 0, at.head) + min(channel, job.channels - N);
  const uint64_t cameras = kCameras ? job.cameras_of(at) : 1;
  const float share = kCameras ? job.share_of(cameras) : 1;
  Sums<T, N> sums = {};
  for_each_run(job, at, [&](int level, int first, DeformPoint point) {
    const int right = job.right(job.levels[level]), down = job.down(job.levels[level]);
    for_each_camera<kCameras>(
        job, at, level, first + lane, point, cameras, share, [&](const Spot& spot, int32_t offset) {
          const TapWeights mine = tap_weights(spot.sample(0));
#pragma unroll
          for (int pair = 0; pair < kQuad; pair += 2) {
            if (first + pair >= job.points) break;
            Vector<T, N> taps[2][4];
            int32_t offsets[2];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
              offsets[i] = __shfl_sync(kWholeWarp, offset, pair + i, kQuad);
              load_taps(values, offsets[i], right, down, taps[i]);
            }
#pragma unroll
            for (int i = 0; i < 2; ++i) {
              TapWeights weights;
#pragma unroll
              for (int tap = 0; tap < 4; ++tap)
                weights.of[tap] = __shfl_sync(kWholeWarp, mine.of[tap], pair + i, kQuad);
              if (offsets[i] == kOffMap) continue;
#pragma unroll
              for (int tap = 0; tap < 4; ++tap) sums.add(weights.of[tap], taps[i][tap]);
            }
          }
        });
  });
  if (has_slot && channel < job.channels)
    sums.store(&job.output.as<T>(at.batch, at.query, at.head) + channel);
}

template <class T, int N, bool kCameras>
__global__ void __launch_bounds__(kThreads, kCameras ? 3 : (kOnHopper ? 5 : 4))
    find_point_gradients(const Deform job, const Blocks blocks, const PointGradients gradients) {
  Query at;
  int part;
  const bool has_slot = blocks.find(job, at, part);
  const int lane = threadIdx.x % kQuad;
  const T* values = &job.values.as<T>(at.batch, 0, 0, at.head);
  const T* output = &job.output.as<T>(at.batch, at.query, at.head);
  const uint64_t cameras = kCameras ? job.cameras_of(at) : 1;
  const float share = kCameras ? job.share_of(cameras) : 1;
  for_each_run(job, at, [&](int level, int first, DeformPoint point) {
    const int right = job.right(job.levels[level]), down = job.down(job.levels[level]);
    PointGradient gradient;
    for_each_camera<kCameras>(
        job, at, level, first + lane, point, cameras, share, [&](const Spot& spot, int32_t offset) {
          int32_t offsets[kQuad];
#pragma unroll
          for (int i = 0; i < kQuad; ++i) offsets[i] = __shfl_sync(kWholeWarp, offset, i, kQuad);
          float parts[kQuad][4] = {}, dots[4];
#pragma unroll 1
          for (int channel = lane * N; channel < job.channels; channel += kQuad * N) {
            const auto factor = Vector<T, N>::load(output + channel);
#pragma unroll
            for (int i = 0; i < kQuad; ++i) {
              Vector<T, N> taps[4];
              load_taps(values + channel, offsets[i], right, down, taps);
#pragma unroll
              for (int tap = 0; tap < 4; ++tap)
                parts[i][tap] = add_dot(parts[i][tap], factor, taps[tap]);
            }
          }
#pragma unroll
          for (int tap = 0; tap < 4; ++tap) {
            dots[tap] = total_for_lane(parts[0][tap], parts[1][tap], parts[2][tap], parts[3][tap]);
          }
          if (offset != kOffMap) gradient.add(spot, share, dots);
        });
    if (has_slot && first + lane < job.points)
      gradients.put(job, at, level, first + lane, gradient);
  });
}

// Calls body(vector, cameras, blocks, count of blocks, threads). With `split`, a head has a slot
// for each quad's worth of channels.
template <class Body>
void with_launch(const Deform& job, bool split, Body&& body) {
  const bool wide =
      has_wide_rows(job.values, 4, job.channels) && has_wide_rows(job.output, 3, job.channels);
  with_vector(job.values.dtype, wide, [&](auto vector) {
    const int parts = split ? int(ceil_div(job.channels, kQuad * vector.kSize)) : 1;
    const int threads = kThreads;
    const int slot_bits =
        lesser(bits_for(int64_t{job.heads} * parts), greater(lesser(bits_for(parts), 3), 1));
    const Blocks blocks{parts, slot_bits, int(ceil_div(job.heads * parts, 1 << slot_bits)),
                        int(ceil_div(job.queries, threads / kQuad >> slot_bits))};
    with_flag(bool(job.anchors), [&](auto cameras) {
      body(vector, cameras, blocks,
           checked_blocks(int64_t{blocks.across} * blocks.down * job.batch), threads);
    });
  });
}

}  // namespace

void deform(Queue queue, const Deform& job) {
  const OnDevice current(queue.device);
  with_launch(job, true,
              [&](auto vector, auto cameras, Blocks blocks, unsigned count, int threads) {
                using V = decltype(vector);
                launch(sum_points<typename V::Element, V::kSize, decltype(cameras)::value>, count,
                       threads, 0, stream_of(queue), job, blocks);
              });
}

void deform_points_backward(Queue queue, const Deform& job, const PointGradients& gradients) {
  const OnDevice current(queue.device);
  with_launch(
      job, false, [&](auto vector, auto cameras, Blocks blocks, unsigned count, int threads) {
        using V = decltype(vector);
        launch(find_point_gradients<typename V::Element, V::kSize, decltype(cameras)::value>, count,
               threads, 0, stream_of(queue), job, blocks, gradients);
      });
}

}  // namespace fastbev::detail::cuda
