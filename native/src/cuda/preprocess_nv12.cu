// NV12 that shrinks up to four times. A column's pixels then lie in a window of two words, at the
// same place in both planes, so two dot products of bytes sum a row. A thread walks down a column.
// The sums are whole numbers below 2^24, so they equal the general kernel's.
#include "cuda/preprocess_nv12.hpp"
#include "cuda/vector.cuh"

namespace fastbev::detail::cuda {
namespace {

constexpr int kThreads = 64, kAtOnce = 4, kMostRows = 32;
constexpr int kWord = 4, kWindow = 2 * kWord, kMostShrink = 4, kMostTotal = 255;

// The rows of a plane that make one row of the input. The first may be the last of the step before,
// whose sum is carried over. Spare places repeat the last row, with no weight.
template <int kCount>
struct RowList {
  int32_t rows[kCount];
  uint32_t carried, weights[kCount];

  __device__ void fill(Taps taps, int32_t carried_row) {
    const bool carries = taps.first == carried_row;
    carried = carries ? uint32_t(taps.head) : 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int32_t row = taps.first + carries + i;
      rows[i] = lesser(row, taps.last);
      weights[i] = row <= taps.last ? uint32_t(taps.weight(row)) : 0;
    }
  }
};

template <int kLumaRows>
struct alignas(16) Step {
  RowList<kLumaRows> luma;
  RowList<2> chroma;
};

struct Windows {
  const uint8_t* top;
  int32_t pitch;

  __device__ uint2 load(int32_t row) const {
    const auto* words = reinterpret_cast<const uint32_t*>(steps_past(top, row, pitch));
    return {__ldg(words), __ldg(words + 1)};
  }

  template <int kCount>
  __device__ void load(const RowList<kCount>& list, uint2 (&windows)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) windows[i] = load(list.rows[i]);
  }
};

// Of Y, U or V.
class Total {
 public:
  __device__ Total(uint64_t weights, uint2 first)
      : weights_(same_bits<uint2>(weights)), carry_(dot(first)) {}

  template <int kCount>
  __device__ float next(const RowList<kCount>& list, const uint2 (&windows)[kCount]) {
    uint32_t total = list.carried * carry_;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      carry_ = dot(windows[i]);
      total += list.weights[i] * carry_;
    }
    return float(total);
  }

 private:
  __device__ uint32_t dot(uint2 window) const {
    return __dp4a(window.y, weights_.y, __dp4a(window.x, weights_.x, 0u));
  }

  uint2 weights_;
  uint32_t carry_;
};

// A byte for each byte of the window at `start`.
__device__ __forceinline__ uint64_t weights_of(Taps taps, int32_t start) {
  const int last = 8 * (taps.last - taps.first);
  uint64_t bytes = uint32_t(taps.head);
  if (last > 0) {
    bytes |= uint64_t{uint32_t(taps.middle)} * 0x01010100 & ((uint64_t{1} << last) - 1);
    bytes |= uint64_t{uint32_t(taps.tail)} << last;
  }
  return bytes << 8 * (taps.first - start);
}

template <class T>
__device__ __forceinline__ void pad(const Preprocess& job, int32_t column, int32_t begin,
                                    int32_t end) {
#pragma unroll 1
  for (int32_t row = begin; row < end; ++row) {
#pragma unroll
    for (int c = 0; c < 3; ++c)
      job.input.as<T>(blockIdx.z, c, row, column) = narrow<T>(job.padding[c]);
  }
}

template <class T, int kLumaRows>
__global__ void __launch_bounds__(kThreads, 8) preprocess_windows(const Preprocess job, int rows) {
  __shared__ Step<kLumaRows> steps[kMostRows];
  const CameraJob& camera = job.cameras[blockIdx.z];
  const int32_t column = blockIdx.x * kThreads + threadIdx.x;
  const int32_t top = blockIdx.y * rows, bottom = lesser(top + rows, job.height);
  const int32_t begin = greater(top, camera.rows.begin), end = lesser(bottom, camera.rows.end);
  if (begin >= end || camera.columns.begin == camera.columns.end) {
    if (column < job.width) pad<T>(job, column, top, bottom);
    return;
  }

  const Taps taps =
      camera.columns.taps(clamp(column, camera.columns.begin, camera.columns.end - 1));
  const int32_t start = lesser(taps.first & -kWord, camera.plane.row_bytes - kWindow);
  const Windows luma{camera.plane.data + start, int32_t(camera.plane.pitch)};
  const Windows chroma{camera.chroma.data + start, int32_t(camera.chroma.pitch)};
  const int32_t first_row = camera.rows.taps(begin).first;
  const uint2 first_luma = luma.load(first_row), first_chroma = chroma.load(first_row / 2);
  if (int(threadIdx.x) < rows) {
    const int32_t row = lesser(begin + int32_t(threadIdx.x), end - 1);
    const int32_t carried_row = row > begin ? camera.rows.taps(row - 1).last : first_row;
    const Taps down = camera.rows.taps(row);
    Step<kLumaRows> step;
    step.luma.fill(down, carried_row);
    step.chroma.fill(down.halved(), carried_row / 2);
    steps[threadIdx.x] = step;
  }
  __syncthreads();
  if (column >= job.width) return;
  if (!camera.columns.covers(column)) return pad<T>(job, column, top, bottom);

  const uint64_t weights = weights_of(taps, start);
  const uint64_t pairs = (weights + (weights >> 8)) & 0x00ff00ff00ff00ff;
  Total y(weights, first_luma), u(pairs, first_chroma), v(pairs << 8, first_chroma);
  T* const to = &job.input.as<T>(blockIdx.z, 0, 0, column);
#pragma unroll 1
  for (int first = 0; first < end - begin; first += kAtOnce) {
    uint2 lumas[kAtOnce][kLumaRows], chromas[kAtOnce][2];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      luma.load(steps[first + i].luma, lumas[i]);
      chroma.load(steps[first + i].chroma, chromas[i]);
    }
    T values[kAtOnce][3];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const Step<kLumaRows>& step = steps[first + i];
      const float totals[] = {y.next(step.luma, lumas[i]), u.next(step.chroma, chromas[i]),
                              v.next(step.chroma, chromas[i])};
#pragma unroll
      for (int c = 0; c < 3; ++c) values[i][c] = narrow<T>(job.value(camera, totals, c));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int32_t row = begin + first + i;
#pragma unroll
      for (int c = 0; c < 3; ++c) {
        if (row < end) to[job.input.within(c, row)] = values[i][c];
      }
    }
  }
  pad<T>(job, column, top, begin);
  pad<T>(job, column, end, bottom);
}

// How many pixels one step along the axis can add.
int32_t new_pixels(const ResizedAxis& axis) {
  return axis.filter == Filter::kArea ? int32_t(ceil_div(axis.source, axis.target)) : 2;
}

bool fits_windows(const CameraJob& camera) {
  const auto fits = [](const ResizedAxis& axis) {
    return new_pixels(axis) <= kMostShrink && axis.total() <= kMostTotal;
  };
  const auto aligned = [](const ImagePlane& plane) {
    return (reinterpret_cast<uintptr_t>(plane.data) | plane.pitch | plane.row_bytes) % kWord == 0;
  };
  return camera.planar() && camera.plane.row_bytes >= kWindow && aligned(camera.plane) &&
         aligned(camera.chroma) && fits(camera.columns) && fits(camera.rows);
}

}  // namespace

bool preprocess_nv12(cudaStream_t stream, const Preprocess& job) {
  int32_t luma_rows = 0;
  for (int i = 0; i < job.count; ++i) {
    const CameraJob& camera = job.cameras[i];
    if (camera.plane.data == nullptr) continue;
    if (!fits_windows(camera)) return false;
    luma_rows = greater(luma_rows, new_pixels(camera.rows));
  }
  with_floating_type(job.input.dtype, [&](auto type) {
    using T = decltype(type);
    const auto lighter = preprocess_windows<T, kMostShrink - 1>;
    const auto heavier = preprocess_windows<T, kMostShrink>;
    // A pipeline warms up with no images, and its frames may then take any of the three kernels.
    if (luma_rows == 0) return preload(lighter), preload(heavier);
    const auto kernel = luma_rows < kMostShrink ? lighter : heavier;
    // The shortest columns with which every block starts at once.
    const int64_t across = ceil_div(job.width, kThreads), room = resident_blocks(kernel, kThreads);
    int rows = kAtOnce;
    while (rows < kMostRows && across * ceil_div(job.height, rows) * job.count > room) {
      rows += kAtOnce;
    }
    launch(kernel, dim3(across, ceil_div(job.height, rows), job.count), kThreads, 0, stream, job,
           rows);
  });
  return luma_rows > 0;
}

}  // namespace fastbev::detail::cuda
