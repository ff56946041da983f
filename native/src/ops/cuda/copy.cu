// Copies. The plain one's rate is the floor that benchmarks are measured against.
#include "ops/cuda/vector.cuh"

namespace fastbev::detail::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    copy_vectors(uint4* to, const uint4* from, size_t count) {
  const size_t index = size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) __stcs(to + index, __ldcs(from + index));
}

__global__ void __launch_bounds__(kThreads)
    copy_floats(float* to, const float* from, size_t count, int32_t* spoiled) {
  const size_t first = (size_t{blockIdx.x} * kThreads + threadIdx.x) * 4;
  if (first >= count) return;
  const auto four = Vector<float, 4>::load(from + first);
  four.store(to + first);
  bool finite = true;
#pragma unroll
  for (int i = 0; i < 4; ++i) finite &= first + i >= count || fabsf(four.of[i]) < INFINITY;
  if (!finite) *spoiled = 1;
}

}  // namespace

void copy_finite(Queue queue, float* to, const float* from, size_t count, int32_t* spoiled) {
  const OnDevice current(queue.device);
  launch(copy_floats, ceil_div(count, 4 * kThreads), kThreads, 0, stream_of(queue), to, from, count,
         spoiled);
}

void copy(Queue queue, void* to, const void* from, size_t size) {
  FASTBEV_REQUIRE(
      (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | size) % 16 == 0,
      "the copy kernel needs addresses and a size that are multiples of 16 bytes");
  const OnDevice current(queue.device);
  launch(copy_vectors, ceil_div(size / 16, kThreads), kThreads, 0, stream_of(queue),
         static_cast<uint4*>(to), static_cast<const uint4*>(from), size / 16);
}

}  // namespace fastbev::detail::cuda
