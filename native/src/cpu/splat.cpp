#include "core/thread_pool.hpp"
#include "cpu/operators.hpp"
#include "cpu/row_sum.hpp"

namespace fastbev::detail::cpu {
namespace {

// Consecutive points are rows of one column, so their offsets need no division.
void add_points(const Splat& job, int sample, const uint32_t* point, const uint32_t* end,
                RowSum& sum) {
  while (point < end) {
    int bin;
    const Pixel pixel = job.pixel_of(*point, bin);
    int count = int(lesser<int64_t>(end - point, lesser(job.map.rows - pixel.row, sum.kTerms)));
    while (point[count - 1] != *point + count - 1) --count;
    Term* const terms = sum.reserve(count);
    const int64_t feature = job.feature_offset(pixel), feature_step = job.features.steps[2];
    const Numbers<5> depth = job.depth;
    const int64_t weight = job.depth_offset(sample, pixel, bin);
    for (int i = 0; i < count; ++i) {
      terms[i] = {feature + i * feature_step, depth.get(weight + i * depth.steps[2])};
    }
    point += count;
  }
}

// Square patches of cells share most of their image columns.
void splat_sample(const Splat& job, int sample, PointLists lists) {
  constexpr int kSide = 32;
  const int64_t across = ceil_div(job.grid.columns, kSide);
  const int32_t dtype = job.features.dtype;
  const void* features = element(job.features.data, dtype, job.features.at(sample));
  parallel_for(across * ceil_div(job.grid.rows, kSide), [&](int64_t task) {
    const int top = int(task / across) * kSide, left = int(task % across) * kSide;
    RowSum sum(dtype, job.channels);
    for (Pixel at{0, top, 0}; at.row < lesser(top + kSide, job.grid.rows); ++at.row) {
      for (at.column = left; at.column < lesser(left + kSide, job.grid.columns); ++at.column) {
        for (at.layer = 0; at.layer < job.grid.layers; ++at.layer) {
          const uint32_t* start = lists.starts + job.grid.index(at.layer, at.row, at.column);
          sum.write(element(job.bev.data, dtype, sample * job.bev.batch + job.bev.offset(at)),
                    features, [&] {
                      add_points(job, sample, lists.points + start[0], lists.points + start[1],
                                 sum);
                    });
        }
      }
    }
  });
}

}  // namespace

void find_cells(const Frustum<float>& frustum, const Calibration& calibration) {
  parallel_for(int64_t{frustum.batch} * calibration.cameras, [&](int64_t task) {
    const int sample = int(task / calibration.cameras), camera = int(task % calibration.cameras);
    frustum.trace_all(calibration.eye(sample, camera), sample, camera);
  });
}

void splat(const Splat& job, const SplatPlan* plan, Workspace& workspace) {
  if (plan != nullptr) {
    constexpr int64_t kStepsPerTask = 512;
    const SplatWalk& walk = plan->walk.get([&] { return std::make_unique<SplatWalk>(*plan); });
    const RunLists lists{walk.steps.data(), walk.runs.data(), Packing::of(job.grid)};
    const int64_t steps = job.grid.size(), tasks = ceil_div(steps, kStepsPerTask);
    const bool stream = worth_streaming(
        {{}, job.bev, job.map, job.grid, job.features.dtype, job.batch, job.channels, false});
    return parallel_for(tasks * job.batch, [&](int64_t i) {
      const int64_t first = i % tasks * kStepsPerTask;
      kernels().splat_steps(job, lists, int(i / tasks), first, lesser(first + kStepsPerTask, steps),
                            stream);
    });
  }
  auto* const starts = workspace.take<uint32_t>(job.grid.size() + 2);
  auto* const points = workspace.take<uint32_t>(job.points());
  workspace.commit();
  for (int sample = 0; sample < job.batch; ++sample) {
    if (sample == 0 || job.cells.batch != 0) list_points(job, sample, starts, points);
    splat_sample(job, sample, {starts, points});
  }
}

void splat_backward(const Splat& job, const SplatPlan*, const Numbers<5>& feature_gradient,
                    const Numbers<5>& depth_gradient) {
  const int32_t dtype = job.features.dtype;
  const int64_t columns = int64_t{job.map.layers} * job.map.columns;
  parallel_for(job.batch * columns, [&](int64_t task) {
    const int sample = int(task / columns), column = int(task % columns);
    const void* bev = element(job.bev.data, dtype, sample * job.bev.batch);
    RowSum sum(dtype, job.channels);
    Term terms[FASTBEV_MAX_DEPTHS];
    int bins[FASTBEV_MAX_DEPTHS];
    for (Pixel at{column / job.map.columns, 0, column % job.map.columns}; at.row < job.map.rows;
         ++at.row) {
      const auto place = [&](const Numbers<5>& in, int index) {
        return in.at(sample, at.layer, index, at.row, at.column);
      };
      int count = 0;
      for (int bin = 0; bin < job.depths; ++bin) {
        if (const int32_t cell = job.cell_of(sample, at, bin); cell >= 0) {
          bins[count] = bin;
          terms[count++] = {job.bev_offset(cell), job.depth.get(place(job.depth, bin))};
        } else if (depth_gradient) {
          depth_gradient.put(place(depth_gradient, bin), 0);
        }
      }
      if (feature_gradient) {
        sum.write(element(feature_gradient.data, dtype, place(feature_gradient, 0)), bev, [&] {
          for (int i = 0; i < count; ++i) sum.add(terms[i].offset, terms[i].weight);
        });
      }
      if (!depth_gradient) continue;
      kernels().dot_rows(dtype, element(job.features.data, dtype, place(job.features, 0)), 1, bev,
                         1, terms, count, job.channels);
      for (int i = 0; i < count; ++i) {
        depth_gradient.put(place(depth_gradient, bins[i]), terms[i].weight);
      }
    }
  });
}

}  // namespace fastbev::detail::cpu
