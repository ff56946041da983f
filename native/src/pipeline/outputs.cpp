#include "pipeline/outputs.hpp"

#include "ops/decode.hpp"

namespace fastbev::detail {

Outputs::Outputs(const Program& program, const std::vector<Block>& tensors, Arena& arena)
    : program_(program) {
  for (const OutputSpec& output : program.outputs) {
    copies_.push_back(arena.mirror(tensors[output.tensor]));
  }
}

void Outputs::fetch(const Device& device, int slot) const {
  for (const Mirrored& copy : copies_) {
    device.transfer(copy.host[slot].data(), copy.device.data(), copy.device.size());
  }
}

const char* Outputs::spoiled(int slot) const {
  for (size_t n = 0; n < copies_.size(); ++n) {
    const TensorSpec& spec = program_.tensors[program_.outputs[n].tensor];
    if (spec.dtype != FASTBEV_FLOAT32) continue;
    const float* values = copies_[n].host[slot].data<float>();
    int finite = 1;
    for (int64_t i = 0; i < spec.elements; ++i) finite &= int(is_finite(values[i]));
    if (finite == 0) return program_.outputs[n].name.c_str();
  }
  return nullptr;
}

fastbev_tensor Outputs::tensor(const char* name, int slot) const {
  for (size_t n = 0; n < copies_.size(); ++n) {
    if (program_.outputs[n].name != name) continue;
    const TensorSpec& spec = program_.tensors[program_.outputs[n].tensor];
    return dense_tensor(copies_[n].host[slot].data(), spec.dtype, FASTBEV_HOST, spec.shape.data(),
                        int(spec.shape.size()));
  }
  fail(FASTBEV_INVALID_ARGUMENT, "the bundle has no output %.128s", name);
}

}  // namespace fastbev::detail
