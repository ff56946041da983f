// The operators of ops/cpu/operators.hpp on a CUDA device. Absent from CPU-only builds.
#pragma once

#include "core/cuda.hpp"
#include "geometry/view.hpp"
#include "ops/cpu/operators.hpp"
#include "ops/preprocess/pixel_samples.hpp"
#include "ops/splat/levels.hpp"

namespace fastbev::detail::cuda {

void gather(Queue queue, const Gather& job, const Table& table);
void render(Queue queue, const Render& job, const View& view);

template <class Source>
struct Sampling {
  static void gather(Queue queue, const Gather& job, const Source& source);
  static void mark_seen(Queue queue, const Gather& job, const Source& source);
  static void find_slopes(Queue queue, const SlopeJob& job, const Source& source);
};

template <class Spreader>
void spread(Queue queue, const Spreader& spreader, Workspace& workspace);

void sum_slopes(Queue queue, const SlopeJob& job, const LiveSource& source,
                const Numbers<4>& gradient);

void deform(Queue queue, const Deform& job);
void deform_points_backward(Queue queue, const Deform& job, const PointGradients& gradients);

void find_cells(Queue queue, const Frustum<float>& frustum, const Calibration& calibration);
void splat(Queue queue, const Splat& job, const SplatPlan* plan, Workspace& workspace);
bool splat_levels_by_tiles(Queue queue, const Splat& job, const SplatPlan& plan,
                           SplatLevels levels);
void splat_backward(Queue queue, const Splat& job, const SplatPlan* plan,
                    const Numbers<5>& feature_gradient, const Numbers<5>& depth_gradient);

void pool(Queue queue, const Pool& job, Workspace& workspace);
void pool_dots(Queue queue, const Pool& job, const Numbers<2>& dots);

void sample_pixels(Queue queue, const PixelSamples& job);
void preprocess(Queue queue, const Preprocess& job);
void decode(Queue queue, const Decode& job, Workspace& workspace);
void class_map(Queue queue, const ClassMap& job);

}  // namespace fastbev::detail::cuda

// Calls a function of either back end.
#define FASTBEV_ON_DEVICE(device, stream, function, ...)              \
  do {                                                                \
    if ((device) == FASTBEV_HOST) {                                   \
      cpu::function(__VA_ARGS__);                                     \
    } else {                                                          \
      FASTBEV_ON_CUDA(cuda::function({device, stream}, __VA_ARGS__)); \
    }                                                                 \
  } while (false)
