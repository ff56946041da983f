#include "core/thread_pool.hpp"
#include "cpu/operators.hpp"
#include "cpu/row_sum.hpp"

namespace fastbev::detail::cpu {
namespace {

// A task stays with one head, whose values then stay in the cache.
template <class Body>
void for_each_block(const Deform& job, const Body& body) {
  constexpr int kQueries = 256;
  const int64_t blocks = ceil_div(job.queries, kQueries);
  parallel_for(blocks * job.batch * job.heads, [&](int64_t task) {
    const int64_t line = task / blocks;
    const int first = int(task % blocks) * kQueries;
    body(Query{int(line / job.heads), first, int(line % job.heads)},
         first + lesser(kQueries, job.queries - first));
  });
}

// Offsets are from the head's first value.
FASTBEV_INLINE void list_taps(const Deform& job, fastbev_level level, const Spot& spot,
                              Term* taps) {
  const int64_t first = job.values.within(spot.layer, job.pixel_of(level, spot));
  const TapWeights weights = tap_weights(spot.sample(0));
  const int right = job.right(level), down = job.down(level);
  for (int tap = 0; tap < 4; ++tap) {
    taps[tap] = {first + tap % 2 * right + tap / 2 * down, weights.of[tap]};
  }
}

void* values_of(const Deform& job, Query at) {
  return element(job.values.data, job.values.dtype, job.values.at(at.batch, 0, 0, at.head));
}

void* output_of(const Deform& job, Query at) {
  return element(job.output.data, job.output.dtype, job.output.at(at.batch, at.query, at.head));
}

}  // namespace

void deform(const Deform& job) {
  for_each_block(job, [&](Query first, int end) { kernels().deform_queries(job, first, end); });
}

void deform_points_backward(const Deform& job, const PointGradients& gradients) {
  const auto dot_rows = kernels().dot_rows;
  for_each_block(job, [&](Query at, int end) {
    for (; at.query < end; ++at.query) {
      const uint64_t cameras = job.cameras_of(at);
      const float share = job.share_of(cameras);
      const void *values = values_of(job, at), *output = output_of(job, at);
      for (int l = 0; l < job.level_count; ++l) {
        for (int p = 0; p < job.points; ++p) {
          const DeformPoint point = job.point(at, l, p);
          PointGradient gradient;
          for (uint64_t rest = cameras; rest != 0; rest &= rest - 1) {
            Spot spot;
            if (!job.locate(at, job.levels[l], p, point, lowest_bit(rest), share, spot)) continue;
            Term taps[4];
            list_taps(job, job.levels[l], spot, taps);
            dot_rows(job.values.dtype, output, 1, values, 1, taps, 4, job.channels);
            const float dots[4] = {taps[0].weight, taps[1].weight, taps[2].weight, taps[3].weight};
            gradient.add(spot, share, dots);
          }
          gradients.put(job, at, l, p, gradient);
        }
      }
    }
  });
}

}  // namespace fastbev::detail::cpu
