#include <algorithm>
#include <numeric>

#include "core/thread_pool.hpp"
#include "cpu/operators.hpp"
#include "cpu/row_sum.hpp"

namespace fastbev::detail::cpu {
namespace {

constexpr int64_t kRowsPerTask = 1024;

template <class Body>
void for_each_span(int64_t count, const Body& body) {
  parallel_for(ceil_div(count, kRowsPerTask), [&](int64_t task) {
    body(int32_t(task * kRowsPerTask), int32_t(lesser(count, (task + 1) * kRowsPerTask)));
  });
}

}  // namespace

void pool(const Pool& job, Workspace& workspace) {
  auto* const starts = workspace.take<uint32_t>(size_t(job.sum_count) + 2);
  auto* const terms = workspace.take<int32_t>(job.terms);
  workspace.commit();
  uint32_t* const end = starts + job.sum_count + 2;
  std::fill(starts, end, 0);
  int32_t faults = 0;
  const auto usable = [&](int32_t term) {
    const int32_t found = job.faults_of(term);
    faults |= found;
    return (found & FASTBEV_FAULT_RANGE) == 0;
  };
  for (int32_t term = 0; term < job.terms; ++term) {
    if (usable(term)) ++starts[size_t(job.sum(term)) + 2];
  }
  std::partial_sum(starts, end, starts);
  for (int32_t term = 0; term < job.terms; ++term) {
    if (usable(term)) terms[starts[job.sum(term) + 1]++] = term;
  }
  if (job.faults) job.faults.as<int32_t>(0) = faults;

  for_each_span(job.sum_count, [&](int32_t row, int32_t end_row) {
    RowSum sum(job.sums.dtype, job.channels);
    for (; row < end_row; ++row) {
      sum.write(element(job.sums.data, job.sums.dtype, job.sums.at(row)), job.rows.data, [&] {
        for (uint32_t i = starts[row]; i < starts[row + 1]; ++i) {
          sum.add(job.rows.at(job.row(terms[i])), job.weight_at(job.weight(terms[i])));
        }
      });
    }
  });
}

void pool_dots(const Pool& job, const Numbers<2>& dots) {
  for_each_span(job.terms, [&](int32_t term, int32_t end) {
    for (; term < end; ++term) {
      Term dot{job.rows.at(job.row(term)), 0};
      if ((job.faults_of(term) & FASTBEV_FAULT_RANGE) == 0) {
        kernels().dot_rows(job.sums.dtype,
                           element(job.sums.data, job.sums.dtype, job.sums.at(job.sum(term))), 1,
                           job.rows.data, 1, &dot, 1, job.channels);
      }
      dots.as<float>(term) = dot.weight;
    }
  });
}

}  // namespace fastbev::detail::cpu
