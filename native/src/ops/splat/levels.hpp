// What a pipeline calls in place of fastbev_splat, where the native engine keeps INT8.
#pragma once

#include "fastbev_operators.h"

namespace fastbev::detail {

// Either is 0 for a side that is float16. A sum is rounded to float16 before it becomes a level.
struct SplatLevels {
  float feature_scale, inverse_scale;
};

// On a GPU, and with a plan. The tensors are described as float16, whatever they hold.
// False, with nothing done, unless the job and the device suit the matrix units.
bool splat_levels(const fastbev_splatting& splatting, const fastbev_tensor& features,
                  const fastbev_tensor& depth, const fastbev_tensor& bev, SplatLevels levels,
                  fastbev_stream stream);

}  // namespace fastbev::detail
