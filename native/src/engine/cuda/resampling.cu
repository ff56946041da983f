// Projecting and warping, with a thread for 16 or 8 channels of a cell.
#include "core/divisor.hpp"
#include "engine/resampling.hpp"
#include "ops/cuda/launch.cuh"
#include "ops/cuda/levels.cuh"

namespace fastbev::detail::engine {
namespace {

constexpr int kThreads = 128;

template <int kWords>
struct alignas(kWords < 4 ? 4 * kWords : 16) Words {
  uint32_t of[kWords];
};

template <class T, int kCount>
using Run = Words<kCount * sizeof(T) / 4>;

// Converting an integer is slow. A level plus 128, read as a float, is that many times 2^-149, and
// is weighed as it is: with the weights scaled up by 2^100, the sums are 2^49 too small.
constexpr float kWeightScale = 0x1p100f, kSumScale = 0x1p49f;

template <int kCount>
__device__ __forceinline__ void add(int8_t, const Run<int8_t, kCount>& run, float weight,
                                    float (&sums)[kCount]) {
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    const uint32_t bits = __byte_perm(run.of[c / 4] ^ 0x80808080, 0, 0x4440 | c % 4);
    sums[c] = fmaf(__uint_as_float(bits), weight * kWeightScale, sums[c]);
  }
}

template <int kCount>
__device__ __forceinline__ void add(__half, const Run<__half, kCount>& run, float weight,
                                    float (&sums)[kCount]) {
#pragma unroll
  for (int c = 0; c < kCount; c += 2) {
    const float2 pair = __half22float2(__half2(same_bits<__half2_raw>(run.of[c / 2])));
    sums[c] = fmaf(pair.x, weight, sums[c]);
    sums[c + 1] = fmaf(pair.y, weight, sums[c + 1]);
  }
}

template <class Source>
__device__ __forceinline__ const void* start_block(const Resampling& job, const Source& source) {
  if (job.pointer != nullptr && blockIdx.x + threadIdx.x == 0) *job.pointer = job.next;
  if constexpr (Source::kShares) {
    source.share(0, cuda::block_memory(), threadIdx.x, kThreads);
    __syncthreads();
  }
  return cuda::block_memory();
}

struct Divisors {
  Divisor runs, layers, columns;
};

template <class T, int kCount, class Source>
__global__ void __launch_bounds__(kThreads)
    resample_runs(const Resampling job, const Source source, const Divisors by, uint32_t count) {
  const void* shared = start_block(job, source);
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= count) return;
  uint32_t rest = index;
  const T* from = static_cast<const T*>(job.from) + by.runs.take(rest) * kCount;
  const int32_t layer = by.layers.take(rest), column = by.columns.take(rest);
  float sums[kCount] = {}, total = 0;
  auto cursor = source.open(0, shared, {layer, int32_t(rest), column});
  for (SamplePoint sample_point; source.next(shared, cursor, sample_point);) {
    const TapWeights weights = tap_weights(sample_point.sample(0));
    total += sample_point.weight;
    const auto run = [&](int tap) {
      return *reinterpret_cast<const Run<T, kCount>*>(from + job.start(sample_point, tap));
    };
    if (job.bilinear) {
      const Run<T, kCount> taps[4] = {run(0), run(1), run(2), run(3)};
#pragma unroll
      for (int tap = 0; tap < 4; ++tap) add(T{}, taps[tap], weights.of[tap], sums);
    } else {
      add(T{}, run(0), weights.of[0], sums);
    }
  }
#pragma unroll
  for (int c = 0; c < kCount && sizeof(T) == 1; ++c) {
    sums[c] = fmaf(sums[c], kSumScale * job.scale, -128 * total * job.scale);
  }
  if (job.to.type == Type::kInt8) {
    Run<int8_t, kCount> levels;
#pragma unroll
    for (int c = 0; c < kCount; c += 4) {
      levels.of[c / 4] = cuda::levels_of(sums + c, job.to.inverse_scale);
    }
    static_cast<Run<int8_t, kCount>*>(job.to.address.data)[index] = levels;
  } else {
    Run<__half, kCount> halves;
#pragma unroll
    for (int c = 0; c < kCount; c += 2)
      halves.of[c / 2] = same_bits<uint32_t>(__half2_raw(__floats2half2_rn(sums[c], sums[c + 1])));
    static_cast<Run<__half, kCount>*>(job.to.address.data)[index] = halves;
  }
}

// For any other width or type.
template <class Source>
__global__ void __launch_bounds__(kThreads)
    resample_values(const Resampling job, const Source source, uint32_t count) {
  const void* shared = start_block(job, source);
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index < count) job.fill<1>(source, shared, index / job.channels, index % job.channels);
}

}  // namespace

template <class Source>
void launch_resampling(cuda::Queue queue, const Resampling& job, const Source& source) {
  const auto launch = [&](auto kernel, int width, const auto&... more) {
    const auto count = uint32_t(job.grid.size() * job.channels / width);
    cuda::launch(kernel, ceil_div(count, kThreads), kThreads, source.shared_bytes(),
                 cuda::stream_of(queue), job, source, more..., count);
  };
  const auto in_runs = [&](auto kernel, int width) {
    launch(kernel, width,
           Divisors{Divisor(job.channels / width), Divisor(job.grid.layers),
                    Divisor(job.grid.columns)});
  };
  const bool narrow = job.to.type != Type::kFloat32;
  if (narrow && job.from_type == Type::kInt8 && job.channels % 16 == 0) {
    in_runs(resample_runs<int8_t, 16, Source>, 16);
  } else if (!narrow || job.from_type != Type::kFloat16 || job.channels % 8 != 0) {
    launch(resample_values<Source>, 1);
  } else if (job.channels % 16 == 0 && job.to.type == Type::kInt8) {
    in_runs(resample_runs<__half, 16, Source>, 16);
  } else {
    in_runs(resample_runs<__half, 8, Source>, 8);
  }
}

template void launch_resampling(cuda::Queue, const Resampling&, const PlanSource&);
template void launch_resampling(cuda::Queue, const Resampling&, const ShiftSource&);
template void launch_resampling(cuda::Queue, const Resampling&, const LiveSource&);

SampleLists uploaded_lists(const Table& table, int device) {
  return table.uploads.get<cuda::DeviceTable>(device, table).lists;
}

}  // namespace fastbev::detail::engine
