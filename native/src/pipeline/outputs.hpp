// A bundle's named outputs, copied to the host for each frame in flight.
#pragma once

#include "pipeline/stage.hpp"

namespace fastbev::detail {

class Outputs {
 public:
  Outputs(const Program& program, const std::vector<Block>& tensors, Arena& arena);

  // After the frame's stages.
  void fetch(const Device& device, int slot) const;
  // Once the frame is done: the name of one with a number that is not finite, or null.
  const char* spoiled(int slot) const;
  fastbev_tensor tensor(const char* name, int slot) const;

 private:
  const Program& program_;
  std::vector<Mirrored> copies_;
};

}  // namespace fastbev::detail
