// Holds a pipeline to its bundle's reference frames.
#pragma once

#include "pipeline/pipeline.hpp"

namespace fastbev::detail {

// The pipeline is fresh, with the bundle's rig. Fails with FASTBEV_MISMATCH if a stage differs.
void verify(Pipeline& pipeline, fastbev_verification& verification);

}  // namespace fastbev::detail
