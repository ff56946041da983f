// How far a model's heads are off, in the units of the boxes and the map. INT8 rounding leaves
// noise that a tensor's relative error must allow for, but it neither shifts nor scales a channel.
#pragma once

#include "bundle/bundle.hpp"

namespace fastbev::detail {

struct HeadError {
  double share = 0;  // of what is allowed
  std::string text;
};

// The worst channel of the maps or the segmentation, whose values are `found`.
HeadError head_error(const Bundle& bundle, const ReferenceFrame& reference, TensorId id,
                     const std::vector<float>& found);

}  // namespace fastbev::detail
