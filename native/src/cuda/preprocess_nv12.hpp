#pragma once

#include "cuda/runtime.hpp"
#include "ops/preprocess.hpp"

namespace fastbev::detail::cuda {

// Does nothing and returns false unless every image is NV12 of a usual size and alignment.
bool preprocess_nv12(cudaStream_t stream, const Preprocess& job);

}  // namespace fastbev::detail::cuda
