#include "cuda/dots.cuh"
#include "cuda/operators.hpp"
#include "cuda/sorter.hpp"
#include "cuda/sum_rows.cuh"

namespace fastbev::detail::cuda {
namespace {

constexpr int kThreads = 256;

// Without bounds each sum has its own term, and without values the terms are in order.
struct TermLists {
  static constexpr bool kUneven = true;
  struct List : ListEnds {
    uint32_t start;
    int32_t sum;
  };
  Pool job;
  Sorted<uint32_t> sorted;

  __device__ List open(int, uint32_t sum) const {
    const uint2 bounds = sorted.bounds != nullptr ? sorted.bounds[sum]
                                                  : uint2{sum, min(sum + 1, uint32_t(job.terms))};
    return {{job.rows.data, element(job.sums.data, job.sums.dtype, job.sums.at(sum)),
             int(bounds.y - bounds.x)},
            bounds.x,
            int32_t(sum)};
  }

  __device__ Term<int64_t> term(const List& list, int i) const {
    const int32_t term = sorted.values != nullptr ? sorted.values[list.start + i] : list.start + i;
    const int32_t row = job.row(term), weight = job.weight(term);
    if ((row | weight) < 0 || job.sum(term) != list.sum) return {};
    return {job.rows.at(row), job.weight_at(weight)};
  }
};

// Notes faults, and writes keys to sort by or the bounds of terms that are in order.
__global__ void __launch_bounds__(kThreads)
    list_terms(const Pool job, const Keys keys, uint32_t* terms, uint2* bounds) {
  const int term = blockIdx.x * kThreads + threadIdx.x;
  if (term >= job.terms) return;
  if (const int faults = job.faults_of(term); faults != 0 && job.faults)
    atomicOr(&job.faults.as<int32_t>(0), faults);
  const int32_t sum = job.sum(term);
  if (terms != nullptr) {
    keys.set(0, term, sum);
    terms[term] = term;
  } else if (bounds != nullptr && sum >= 0) {
    if (term == 0 || job.sum(term - 1) != sum) bounds[sum].x = term;
    if (term + 1 == job.terms || job.sum(term + 1) != sum) bounds[sum].y = term + 1;
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) find_term_dots(const Pool job, const Numbers<2> dots) {
  const int term = blockIdx.x * (kThreads / kQuad) + threadIdx.x / kQuad,
            lane = threadIdx.x % kQuad;
  float dot = 0;
  if (term < job.terms && (job.faults_of(term) & FASTBEV_FAULT_RANGE) == 0) {
    const T *row = &job.rows.as<T>(job.row(term)), *sum = &job.sums.as<T>(job.sum(term));
    for (int channel = lane * N; channel < job.channels; channel += kQuad * N) {
      dot = add_dot(dot, Vector<T, N>::load(row + channel), Vector<T, N>::load(sum + channel));
    }
  }
  for (int step = 1; step < kQuad; step *= 2) dot += __shfl_xor_sync(kWholeWarp, dot, step);
  if (term < job.terms && lane == 0) dots.as<float>(term) = dot;
}

RowShape shape_of(const Pool& job) {
  return {job.rows.dtype, job.channels,
          has_wide_rows(job.rows, 1, job.channels) && has_wide_rows(job.sums, 1, job.channels)};
}

}  // namespace

void pool(Queue queue, const Pool& job, Workspace& workspace) {
  const OnDevice current(queue.device);
  const cudaStream_t stream = stream_of(queue);
  const auto list = [&](const Keys& keys, uint32_t* terms, uint2* bounds) {
    workspace.commit();
    if (job.faults)
      check(cudaMemsetAsync(job.faults.data, 0, sizeof(int32_t), stream), "clear memory");
    if (bounds != nullptr)
      check(cudaMemsetAsync(bounds, 0, sizeof(uint2) * job.sum_count, stream), "clear memory");
    if (job.terms == 0 || (terms == nullptr && bounds == nullptr && !job.faults)) return;
    launch(list_terms, ceil_div(job.terms, kThreads), kThreads, 0, stream, job, keys, terms,
           bounds);
  };
  TermLists lists{job, {}};
  if (job.sorted || job.sum_count == 0) {
    uint2* bounds =
        job.sum_of && job.sum_count > 0 ? workspace.take<uint2>(job.sum_count) : nullptr;
    list({}, nullptr, bounds);
    lists.sorted.bounds = bounds;
  } else {
    const Sorter<uint32_t> sorter(workspace, 1, job.terms, job.sum_count);
    list(sorter.keys(), sorter.values(), nullptr);
    lists.sorted = sorter.sort(stream, 1);
  }
  launch_sum_rows(stream, lists, shape_of(job), 1, job.sum_count, job.terms);
}

void pool_dots(Queue queue, const Pool& job, const Numbers<2>& dots) {
  const OnDevice current(queue.device);
  with_vector(job.rows.dtype, shape_of(job).wide, [&](auto vector) {
    using V = decltype(vector);
    launch(find_term_dots<typename V::Element, V::kSize>, ceil_div(job.terms, kThreads / kQuad),
           kThreads, 0, stream_of(queue), job, dots);
  });
}

}  // namespace fastbev::detail::cuda
