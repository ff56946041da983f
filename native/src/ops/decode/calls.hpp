// What a pipeline calls in place of fastbev_decode and fastbev_class_map.
#pragma once

#include "fastbev_stages.h"

namespace fastbev::detail {

// `logits` may be null, for no map. A GPU sets `spoiled_map` if one of them is not finite.
// The workspace starts as zeros, and nothing else writes to it.
fastbev_status decode_frame(const fastbev_decoding& decoding, const fastbev_tensor& maps,
                            const fastbev_detections& detections, const fastbev_tensor* logits,
                            const fastbev_tensor& classes, int32_t* spoiled_map,
                            fastbev_workspace* workspace, fastbev_stream stream);

}  // namespace fastbev::detail
