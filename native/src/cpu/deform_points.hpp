// Deformable sampling, with a vector's worth of points located at a time as in Deform::locate.
#pragma once

#include "cpu/channels.hpp"
#include "cpu/kernels.hpp"

namespace fastbev::detail::cpu::FASTBEV_ISA {

// Up to kLanes points of a query, and all about them that is the same for every query.
struct PointRun {
  Floats width, height;
  Ints start, right, down, location, weight, anchor;
  int count;
};

struct LocatedRun {
  Ints offset;
  Floats weights[4];
  Ints found;
};

FASTBEV_INLINE PointRun point_run(const Deform& job, int first) {
  PointRun run{};
  run.count = lesser(kLanes, job.level_count * job.points - first);
  for (int lane = 0; lane < kLanes; ++lane) {
    const int point = first + lesser(lane, run.count - 1), l = point / job.points,
              p = point % job.points;
    const fastbev_level level = job.levels[l];
    run.width[lane] = float(level.width);
    run.height[lane] = float(level.height);
    run.start[lane] = level.start;
    run.right[lane] = job.right(level);
    run.down[lane] = job.down(level);
    run.location[lane] = job.locations.within(0, 0, l, p);
    run.weight[lane] = job.weights.within(0, 0, l, p);
    run.anchor[lane] = job.anchors ? job.anchors.within(0, 0, p % job.anchor_count) : 0;
  }
  return run;
}

template <int kRank>
FASTBEV_INLINE Floats read_lanes(const Numbers<kRank>& tensor, int64_t start, Ints offsets) {
  Floats result;
  with_floating_type(tensor.dtype, [&](auto type) {
    result = gather(static_cast<const decltype(type)*>(tensor.data) + start, offsets);
  });
  return result;
}

// The weights of an axis's two taps, and the first tap.
FASTBEV_INLINE Ints split(Floats position, Floats size, Floats (&weights)[2]) {
  const auto least = [](Floats a, Floats b) { return b < a ? b : a; };
  const auto most = [](Floats a, Floats b) { return a < b ? b : a; };
  const Floats zero{}, inside = least(most(position, zero), size - 1);
  const Ints first = __builtin_convertvector(least(inside, most(size - 2, zero)), Ints);
  const Floats fraction = inside - __builtin_convertvector(first, Floats);
  const Floats scale = least(least(1 + position, size - position), zero + 1);
  weights[0] = scale * (1 - fraction);
  weights[1] = scale * fraction;
  return first;
}

FASTBEV_INLINE LocatedRun locate(const Deform& job, const PointRun& run, Query at, int camera,
                                 float share) {
  const int64_t location = job.locations.at(at.batch, at.query, at.head);
  Floats u = read_lanes(job.locations, location, run.location), x = Floats{} - 0.5f;
  Floats v = read_lanes(job.locations, location + job.locations.steps[4], run.location), y = x;
  if (job.anchors) {
    const int64_t anchor = job.anchors.at(at.batch, camera, at.query);
    x += u;
    y += v;
    u = read_lanes(job.anchors, anchor, run.anchor);
    v = read_lanes(job.anchors, anchor + job.anchors.steps[3], run.anchor);
  }
  x += u * run.width;
  y += v * run.height;
  LocatedRun located;
  located.found = (x >= -1) & (x < run.width) & (y >= -1) & (y < run.height);
  Floats across[2], down[2];
  const Ints column = split(Floats(Ints(x) & located.found), run.width, across);
  const Ints row = split(Floats(Ints(y) & located.found), run.height, down);
  located.offset =
      (run.start + row * __builtin_convertvector(run.width, Ints) + column) * job.values.steps[1];
  const Floats weight =
      share * read_lanes(job.weights, job.weights.at(at.batch, at.query, at.head), run.weight);
  for (int tap = 0; tap < 4; ++tap) located.weights[tap] = weight * down[tap / 2] * across[tap % 2];
  return located;
}

// Right for a dense tensor, and harmless for another.
template <int kRank>
FASTBEV_INLINE void prefetch_points(const Numbers<kRank>& tensor, Query at, int count) {
  const int64_t size = tensor.dtype == FASTBEV_FLOAT32 ? 4 : 2;
  const uintptr_t first = uintptr_t(tensor.data) + tensor.at(at.batch, at.query, at.head) * size;
  for (int64_t byte = 0; byte < count * size; byte += 64)
    __builtin_prefetch(reinterpret_cast<void*>(first + byte));
}

template <class T, class AnyBlock>
void sum_queries(const Deform& job, Query at, int end, AnyBlock zeros, int channel) {
  constexpr int kKept = 16, kQueriesAhead = 4;
  const int runs = int(ceil_div(job.level_count * job.points, kLanes));
  PointRun kept[kKept + 1];
  for (int i = 0; i < lesser(runs, kKept); ++i) kept[i] = point_run(job, i * kLanes);
  for (; at.query < end; ++at.query) {
    const uint64_t cameras = job.cameras_of(at);
    const float share = job.share_of(cameras);
    AnyBlock top = zeros, bottom = zeros;
    if (const Query later{at.batch, at.query + kQueriesAhead, at.head}; later.query < job.queries) {
      prefetch_points(job.locations, later, 2 * job.level_count * job.points);
      prefetch_points(job.weights, later, job.level_count * job.points);
    }
    for (uint64_t rest = cameras; rest != 0; rest &= rest - 1) {
      const T* values = &job.values.as<T>(at.batch, lowest_bit(rest), 0, at.head) + channel;
      for (int i = 0; i < runs; ++i) {
        if (i >= kKept) kept[kKept] = point_run(job, i * kLanes);
        const PointRun& run = kept[lesser(i, kKept)];
        const LocatedRun located = locate(job, run, at, lowest_bit(rest), share);
        for (int lane = 0; lane < run.count; ++lane) {
          if (located.found[lane] == 0) continue;
          const T *tap = values + located.offset[lane], *below = tap + run.down[lane];
          top.add(located.weights[0][lane], tap);
          bottom.add(located.weights[2][lane], below);
          top.add(located.weights[1][lane], tap + run.right[lane]);
          bottom.add(located.weights[3][lane], below + run.right[lane]);
        }
      }
    }
    top.add(bottom);
    top.write(&job.output.as<T>(at.batch, at.query, at.head) + channel);
  }
}

inline void deform_queries(const Deform& job, Query first, int end) {
  with_floating_type(job.values.dtype, [&](auto type) {
    for_each_block(job.channels, [&](auto zeros, int channel) {
      sum_queries<decltype(type)>(job, first, end, zeros, channel);
    });
  });
}

}  // namespace fastbev::detail::cpu::FASTBEV_ISA
