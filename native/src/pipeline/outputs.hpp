// A bundle's named outputs and its map's probabilities, copied to the host for each frame in
// flight.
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
  Block spoiled_[kSlots];  // an int32 for each output
};

// They are asked for once the pipeline is open, so they have memory of their own.
class Probabilities {
 public:
  explicit Probabilities(const Surroundings& in);

  // After the frame's stages.
  void fetch(int slot) const;
  // Once the frame is done.
  void work_out(int slot, const uint8_t* segmentation) const;
  fastbev_tensor tensor() const;

 private:
  const Surroundings& in_;
  const TensorId id_;
  Arena arena_;
  Mirrored logits_;
  Block values_;
};

}  // namespace fastbev::detail
