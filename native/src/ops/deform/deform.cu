// Four lanes take one head of one query. Each locates one point, then all four read each point.
#include "ops/cuda/dots.cuh"
#include "ops/cuda/lanes.cuh"
#include "ops/cuda/matrix_units.cuh"
#include "ops/sample/spread.cuh"

namespace fastbev::detail::cuda {
namespace {

constexpr int kMostSpan = 4096, kBins = 1024, kSingleThreads = 256;

// A slot is the part of a head's channels that one quad covers, and an item is a few neighbouring
// slots of one query. Items count through the queries first, since those read the same pixels.
struct Items {
  Divisor by_queries, by_across, by_parts;
  int32_t slot_bits, slots;
  uint32_t count, span;  // in all, and for each block
  bool sorted;

  __device__ bool find(const Deform& job, uint32_t item, int quad, Query& at, int& part) const {
    at.query = by_queries.take(item);
    const int slot = (by_across.take(item) << slot_bits) + (quad & ((1 << slot_bits) - 1));
    uint32_t head = min(slot, slots - 1);
    part = by_parts.take(head);
    at.batch = int(item);
    at.head = int(head);
    return slot < slots;
  }
};

// By the column that an item reads. A block's items are of two lines at most.
template <bool kCameras>
__device__ __forceinline__ int bin_of(const Deform& job, Query at, bool second_line) {
  constexpr int kInLine = kBins / 2, kInCamera = kCameras ? kInLine / 8 : kInLine;
  const int camera =
      kCameras ? lowest_bit(job.cameras_of(at) | uint64_t{1} << (job.cameras - 1)) : 0;
  const float u = kCameras ? job.anchors.get(job.anchors.at(at.batch, camera, at.query))
                           : job.locations.get(job.locations.at(at.batch, at.query, at.head));
  return second_line * kInLine +
         (camera * kInCamera + int(__saturatef(u) * (kInCamera - 1))) % kInLine;
}

// Calls body(query, part, whether the quad has them) in whole warps. With many items, a block takes
// them from left to right, and so finds most of their pixels in its cache.
template <bool kCameras, class Body>
__device__ __forceinline__ void for_each_item(const Deform& job, const Items& items, Body&& body) {
  __shared__ uint16_t order[kMostSpan];
  __shared__ int32_t bins[kBins];
  const uint32_t first = blockIdx.x * items.span, count = min(items.span, items.count - first);
  Query at;
  int part;
  if (items.sorted) {
    const auto for_bins = [&](auto visit) {
      uint32_t line = first;
      const int first_query = items.by_queries.take(line);
#pragma unroll 1
      for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
        items.find(job, first + i, 0, at, part);
        visit(i, atomicAdd(bins + bin_of<kCameras>(job, at, at.query < first_query), 1));
      }
      __syncthreads();
    };
    for (int i = threadIdx.x; i < kBins; i += blockDim.x) bins[i] = 0;
    __syncthreads();
    for_bins([](uint32_t, int32_t) {});
    if (threadIdx.x < kWarp) {
      int32_t total = 0;
#pragma unroll 4
      for (int i = threadIdx.x; i < kBins; i += kWarp) {
        const int32_t own = bins[i], within = sum_up_to_lane(own);
        bins[i] = total + within - own;
        total += __shfl_sync(kWholeWarp, within, kWarp - 1);
      }
    }
    __syncthreads();
    for_bins([&](uint32_t i, int32_t place) { order[place] = uint16_t(i); });
  }
  const int quad = threadIdx.x / kQuad;
#pragma unroll 1
  for (uint32_t done = 0; done < count; done += blockDim.x / kQuad >> items.slot_bits) {
    const uint32_t own = done + (quad >> items.slot_bits), place = min(own, count - 1);
    if (__all_sync(kWholeWarp, own >= count)) break;
    const bool has_slot =
        items.find(job, first + (items.sorted ? order[place] : place), quad, at, part);
    body(at, part, has_slot && own < count);
  }
}

// As a Vector, 16-bit values that outlive a loop's pass would take a register each.
template <int N, class T>
__device__ __forceinline__ Bits<N * sizeof(T)> load_bits(const T* from) {
  return __ldg(reinterpret_cast<const Bits<N * sizeof(T)>*>(from));
}

// How locations and weights are stored: in any way, or as Points with x and y in one aligned word.
struct AnyPoints {};

template <class Point>
class PointReader {
 public:
  struct Raw {
    Bits<2 * sizeof(Point)> location;
    Bits<sizeof(Point)> weight;
  };

  __device__ PointReader(const Deform& job, Query at)
      : locations_(held(&job.locations.as<Point>(at.batch, at.query, at.head))),
        weights_(held(&job.weights.as<Point>(at.batch, at.query, at.head))) {}

  __device__ Raw read(const Deform& job, int level, int index) const {
    return {load_bits<2>(locations_ + job.locations.within(0, 0, level, index)),
            load_bits<1>(weights_ + job.weights.within(0, 0, level, index))};
  }

  static __device__ float3 values(const Deform&, Raw raw) {
    const auto location = same_bits<Vector<Point, 2>>(raw.location);
    return {widen(location.of[0]), widen(location.of[1]),
            widen(same_bits<Vector<Point, 1>>(raw.weight).of[0])};
  }

 private:
  const Point *locations_, *weights_;
};

template <>
class PointReader<AnyPoints> {
 public:
  using Raw = DeformPoint;

  __device__ PointReader(const Deform&, Query at) : at_(at) {}

  __device__ Raw read(const Deform& job, int level, int index) const {
    return job.point(at_, level, index);
  }

  static __device__ float3 values(const Deform& job, Raw raw) {
    return {job.locations.value(raw.x), job.locations.value(raw.y), job.weights.value(raw.weight)};
  }

 private:
  Query at_;
};

// What a quad has of its query.
template <bool kCameras>
struct Sight {
  __device__ Sight(const Deform& job, Query at)
      : cameras(kCameras ? job.cameras_of(at) : 1), share(kCameras ? job.share_of(cameras) : 1) {}

  uint64_t cameras;
  float share;
};

// One point of one lane, in its level's pixels.
struct Position {
  float x, y, weight;
  int camera;
  bool present;
};

// Calls visit(level, position) for each run of four points and each camera of the quad, and
// finish(level, index) after each run. The whole warp keeps in step, with the next run on its way.
template <class Point, bool kCameras, class Visit, class Finish>
__device__ __forceinline__ void for_each_point(const Deform& job, Query at, Sight<kCameras> sight,
                                               Visit&& visit, Finish&& finish) {
  const PointReader<Point> reader(job, at);
  const int lane = threadIdx.x % kQuad;
  if (job.points == 0) return;
  auto next = reader.read(job, 0, min(lane, job.points - 1));
#pragma unroll 1
  for (int level = 0; level < job.level_count; ++level) {
    const fastbev_level map = job.levels[level];
#pragma unroll 1
    for (int first = 0; first < job.points; first += kQuad) {
      const float3 point = reader.values(job, next);
      const bool last = first + kQuad >= job.points;
      next = reader.read(job, min(level + last, job.level_count - 1),
                         min((last ? 0 : first + kQuad) + lane, job.points - 1));
      const int index = first + lane;
      for (uint64_t left = sight.cameras; !kCameras || __any_sync(kWholeWarp, left != 0);
           left &= left - 1) {
        Position position{0, 0, point.z * sight.share, kCameras && left != 0 ? lowest_bit(left) : 0,
                          index < job.points && left != 0};
        job.place(at, map, index, position.camera, point.x, point.y, position.x, position.y,
                  kCameras);
        visit(map, position);
        if (!kCameras) break;
      }
      finish(level, index);
    }
  }
}

template <class T, int N>
__device__ __forceinline__ void load_taps(const T* top, int right, int down,
                                          Vector<T, N> (&taps)[4]) {
  const T* const places[4] = {top, top + right, top + down, top + down + right};
#pragma unroll
  for (int i = 0; i < 4; ++i) taps[i] = Vector<T, N>::load(places[i]);
}

// A warp's shared memory, through which each point's dots reach its lane.
struct Exchange {
  TapWeights taps[kQuad][kWarp / kQuad + 2];  // padded against bank conflicts

  static __device__ Exchange& of_warp() {
    return reinterpret_cast<Exchange*>(block_memory())[threadIdx.x / kWarp];
  }
  __device__ TapWeights& taps_of(int member) { return taps[member][threadIdx.x % kWarp / kQuad]; }
};

// Each lane alone, leaving out the points that are off the map.
template <class T, int N>
__device__ __forceinline__ Sums<T, N> sum_strictly(const Deform& job, Query at, const T* values) {
  const uint64_t cameras = job.cameras_of(at);
  Sums<T, N> sums = {};
#pragma unroll 1
  for (int level = 0; level < job.level_count; ++level) {
    const fastbev_level map = job.levels[level];
#pragma unroll 1
    for (int index = 0; index < job.points; ++index) {
      for (uint64_t left = cameras; left != 0; left &= left - 1) {
        SamplePoint sample_point;
        if (!job.locate(at, map, index, job.point(at, level, index), lowest_bit(left),
                        job.share_of(cameras), sample_point))
          continue;
        Vector<T, N> taps[4];
        load_taps(values + job.values.within(sample_point.layer, job.pixel_of(map, sample_point)),
                  job.right(map), job.down(map), taps);
        const TapWeights weights = tap_weights(sample_point.sample(0));
#pragma unroll
        for (int tap = 0; tap < 4; ++tap) sums.add(weights.of[tap], taps[tap]);
      }
    }
  }
  return sums;
}

// A point that is off the map has weights of 0, which is right until a value is not finite.
template <class T, int N, class Point, bool kCameras>
__global__ void __launch_bounds__(kCameras || std::is_same_v<Point, AnyPoints>
                                      ? (kOnHopper ? 768 : 512)
                                      : (kOnHopper ? 1024 : 768),
                                  1) sum_points(const Deform job, const Items items) {
  for_each_item<kCameras>(job, items, [&](Query at, int part, bool has_slot) {
    const int lane = threadIdx.x % kQuad, channel = (part * kQuad + lane) * N;
    const T* values =
        held(&job.values.as<T>(at.batch, 0, 0, at.head) + min(channel, job.channels - N));
    Sums<T, N> sums = {};
    const auto add_points = [&](fastbev_level level, Position position) {
      const SamplePoint sample_point{position.camera, quick_axis(position.x, level.width),
                                     quick_axis(position.y, level.height),
                                     position.present ? position.weight : 0};
      const Sample sample = sample_point.sample(0);
      const int32_t offset =
          sample.weight == 0
              ? 0
              : job.values.within(sample_point.layer, job.pixel_of(level, sample_point));
      Vector<int32_t, kQuad> offsets;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) offsets.of[i] = __shfl_sync(kWholeWarp, offset, i, kQuad);
      Vector<T, N> taps[kQuad][4];
      load_taps(values + offsets.of[0], job.right(level), job.down(level), taps[0]);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (i + 1 < kQuad)
          load_taps(values + offsets.of[i + 1], job.right(level), job.down(level), taps[i + 1]);
        const auto of_member = [&](float value) {
          return __shfl_sync(kWholeWarp, value, i, kQuad);
        };
        const TapWeights weights = tap_weights(
            {0, of_member(sample.right), of_member(sample.down), of_member(sample.weight)});
#pragma unroll
        for (int tap = 0; tap < 4; ++tap) sums.add(weights.of[tap], taps[i][tap]);
      }
    };
    for_each_point<Point>(job, at, Sight<kCameras>(job, at), add_points, [](int, int) {});
    if (!has_slot || channel >= job.channels) return;
    float size = 0;
#pragma unroll
    for (const float sum : sums.of) size += fabsf(sum);
    if (!(size < INFINITY)) sums = sum_strictly<T, N>(job, at, values);
    sums.store(&job.output.as<T>(at.batch, at.query, at.head) + channel);
  });
}

// A quad would have only one lane at work, so a thread takes one vector of one head's only point.
template <class T, int N>
__global__ void __launch_bounds__(kSingleThreads)
    take_single_points(const Deform job, Divisor by_vectors, Divisor by_heads, Divisor by_queries) {
  uint32_t index = blockIdx.x * kSingleThreads + threadIdx.x;
  const int channel = by_vectors.take(index) * N, head = by_heads.take(index);
  const int query = by_queries.take(index);
  if (index >= uint32_t(job.batch)) return;
  const Query at{int32_t(index), query, head};
  sum_strictly<T, N>(job, at, &job.values.as<T>(at.batch, 0, 0, head) + channel)
      .store(&job.output.as<T>(at.batch, query, head) + channel);
}

// Adds to each lane's `dots` the products of its point's taps with the quad's `factor`.
template <int N, class T>
__device__ __forceinline__ void add_tap_dots(const T* values, int32_t offset, int right, int down,
                                             Bits<N * sizeof(T)> factor, bool works,
                                             float (&dots)[4]) {
  const auto load = [&](int member, Vector<T, N>(&taps)[4]) {
    const T* top = values + __shfl_sync(kWholeWarp, offset, member, kQuad);
    if (works) load_taps(top, right, down, taps);
  };
  if constexpr (kHasMatrixUnits && N == 8) {
    // With each quad's tap as a row and its factor as a column, the dots are the diagonal.
    Exchange& exchange = Exchange::of_warp();
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int pair = 0; pair < kQuad; pair += 2) {
      Vector<T, N> taps[2][4] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) load(pair + i, taps[i]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        TapWeights found;
#pragma unroll
        for (int tap = 0; tap < 4; ++tap) {
          const auto rows = same_bits<Vector<unsigned, 4>>(taps[i][tap]);
          float first[4] = {}, second[4] = {};
          multiply_add<T>(first, rows.of, factor.x, factor.z);
          multiply_add<T>(second, rows.of, factor.y, factor.w);
          found.of[tap] = lane / kQuad % 2 == 0 ? first[0] + second[2] : first[1] + second[3];
        }
        if (lane % kQuad == lane / 8) exchange.taps_of(pair + i) = found;
      }
    }
    __syncwarp();
    const TapWeights own = exchange.taps_of(lane % kQuad);
    __syncwarp();
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) dots[tap] += own.of[tap];
  } else {
    float parts[kQuad][4];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      Vector<T, N> taps[4] = {};
      load(i, taps);
#pragma unroll
      for (int tap = 0; tap < 4; ++tap)
        parts[i][tap] = add_dot(0.0f, same_bits<Vector<T, N>>(factor), taps[tap]);
    }
#pragma unroll
    for (int tap = 0; tap < 4; ++tap)
      dots[tap] += total_for_lane(parts[0][tap], parts[1][tap], parts[2][tap], parts[3][tap]);
  }
}

template <class T, int N, class Point, bool kCameras>
__global__ void __launch_bounds__(kCameras && !kOnHopper ? 256 : 512, 1)
    find_point_gradients(const Deform job, const Items items, const PointGradients gradients) {
  for_each_item<kCameras>(job, items, [&](Query at, int, bool has_slot) {
    const int own_channel = threadIdx.x % kQuad * N;
    const T* values = held(&job.values.as<T>(at.batch, 0, 0, at.head) + own_channel);
    const T* output = &job.output.as<T>(at.batch, at.query, at.head) + own_channel;
    const auto factor_at = [&](int channel) {
      return channel + own_channel < job.channels ? load_bits<N>(output + channel)
                                                  : Bits<N * sizeof(T)>{};
    };
    const auto first_factor = factor_at(0);
    const Sight<kCameras> sight(job, at);
    PointGradient gradient;
    const auto add_camera = [&](fastbev_level level, Position position) {
      const SamplePoint corner{position.camera, quick_axis(position.x, level.width),
                               quick_axis(position.y, level.height), 0};
      const int32_t offset =
          position.present ? job.values.within(corner.layer, job.pixel_of(level, corner)) : 0;
      float dots[4] = {};
#pragma unroll 1
      for (int channel = 0; channel < job.channels; channel += kQuad * N) {
        add_tap_dots<N>(held(values + channel), offset, job.right(level), job.down(level),
                        channel == 0 ? first_factor : factor_at(channel),
                        !std::is_same_v<Point, AnyPoints> || channel + own_channel < job.channels,
                        dots);
      }
      SamplePoint sample_point;
      if (job.find(level, position.x, position.y, position.camera, position.weight, sample_point) &&
          position.present)
        gradient.add(sample_point, sight.share, dots);
    };
    for_each_point<Point>(job, at, sight, add_camera, [&](int level, int index) {
      if (has_slot && index < job.points) {
        if constexpr (std::is_same_v<Point, AnyPoints>) {
          gradients.put(job, at, level, index, gradient);
        } else {
          const fastbev_level map = job.levels[level];
          *reinterpret_cast<Vector<Point, 2>*>(
              &gradients.locations.as<Point>(at.batch, at.query, at.head, level, index)) = {
              {narrow<Point>(gradient.x * (kCameras ? 1 : float(map.width))),
               narrow<Point>(gradient.y * (kCameras ? 1 : float(map.height)))}};
          gradients.weights.as<Point>(at.batch, at.query, at.head, level, index) =
              narrow<Point>(gradient.weight);
        }
      }
      gradient = {};
    });
  });
}

// True if both have this type, and each x and y can be moved as one.
bool has_paired_points(const Numbers<6>& locations, const Numbers<5>& weights, int32_t dtype) {
  int64_t steps = locations.batch;
  for (int axis = 0; axis < 4; ++axis) steps |= locations.steps[axis];
  return locations.dtype == dtype && weights.dtype == dtype && locations.steps[4] == 1 &&
         steps % 2 == 0 &&
         reinterpret_cast<uintptr_t>(locations.data) % (2 * element_size(dtype)) == 0;
}

// Calls body(vector, point, cameras).
template <class Body>
void with_types(const Deform& job, bool paired, Body&& body) {
  const bool wide =
      has_wide_rows(job.values, 4, job.channels) && has_wide_rows(job.output, 3, job.channels);
  with_vector(job.values.dtype, wide, [&](auto vector) {
    with_flag(bool(job.anchors), [&](auto cameras) {
      if constexpr (decltype(vector)::kSize > 1) {
        if (paired && job.locations.dtype == FASTBEV_FLOAT32) return body(vector, float{}, cameras);
        if (paired) return body(vector, typename decltype(vector)::Element{}, cameras);
      }
      body(vector, AnyPoints{}, cameras);
    });
  });
}

// A head has `parts` slots. Only the kernel that takes more arguments needs an Exchange.
template <class... Parameters, class... Rest>
void launch_queries(void (*kernel)(Parameters...), Queue queue, const Deform& job, int parts,
                    bool may_sort, const Rest&... rest) {
  const int64_t slots = int64_t{job.heads} * parts;
  const int slot_bits = lesser(bits_for(slots), greater(lesser(bits_for(parts), 3), 1));
  const int64_t across = ceil_div(slots, 1 << slot_bits), count = across * job.queries * job.batch;
  FASTBEV_REQUIRE(count <= INT32_MAX, "the batch is past the limit of one CUDA launch: split it");
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "describe a kernel");
  const int most_threads = attributes.maxThreadsPerBlock;
  // Sorting pays if each multiprocessor has a block of several rounds.
  const int64_t each = ceil_div(count, multiprocessors());
  const int64_t span = ceil_div(each, ceil_div(each, lesser(kMostSpan, job.queries)));
  const bool sorted = may_sort && job.points > 0 && span >= 3 * (most_threads / kQuad >> slot_bits);
  const int threads = sorted ? most_threads : 256;
  const Items items{Divisor(job.queries),
                    Divisor(int32_t(across)),
                    Divisor(parts),
                    slot_bits,
                    int32_t(slots),
                    uint32_t(count),
                    uint32_t(sorted ? span : threads / kQuad >> slot_bits),
                    sorted};
  launch(kernel, ceil_div(count, items.span), threads,
         sizeof...(Rest) * threads / kWarp * sizeof(Exchange), stream_of(queue), job, items,
         rest...);
}

}  // namespace

void deform(Queue queue, const Deform& job) {
  const OnDevice current(queue.device);
  const bool paired = has_paired_points(job.locations, job.weights, job.locations.dtype);
  with_types(job, paired, [&](auto vector, auto point, auto cameras) {
    using V = decltype(vector);
    const int vectors = job.channels / V::kSize;
    const double threads = double(job.batch) * job.queries * job.heads * vectors;
    if (job.level_count * job.points == 1 && threads > 0 && threads < 1 << 30) {
      return launch(take_single_points<typename V::Element, V::kSize>,
                    ceil_div(int64_t(threads), kSingleThreads), kSingleThreads, 0, stream_of(queue),
                    job, Divisor(vectors), Divisor(job.heads), Divisor(job.queries));
    }
    launch_queries(
        sum_points<typename V::Element, V::kSize, decltype(point), decltype(cameras)::value>, queue,
        job, int(ceil_div(job.channels, kQuad * V::kSize)), true);
  });
}

void deform_points_backward(Queue queue, const Deform& job, const PointGradients& gradients) {
  const OnDevice current(queue.device);
  const int32_t dtype = job.locations.dtype;
  const bool paired = has_paired_points(job.locations, job.weights, dtype) &&
                      has_paired_points(gradients.locations, gradients.weights, dtype) &&
                      job.channels * element_size(job.values.dtype) % (kQuad * 16) == 0;
  with_types(job, paired, [&](auto vector, auto point, auto cameras) {
    using V = decltype(vector);
    // With several levels, sorting scatters the gradients' writes, which costs more than it saves
    // unless it also brings each camera's queries together.
    launch_queries(find_point_gradients<typename V::Element, V::kSize, decltype(point),
                                        decltype(cameras)::value>,
                   queue, job, 1, job.anchors || job.level_count == 1, gradients);
  });
}

}  // namespace fastbev::detail::cuda
