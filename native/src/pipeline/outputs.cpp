#include "pipeline/outputs.hpp"

#include "ops/decode/decode.hpp"

namespace fastbev::detail {
namespace {

TensorId map_logits(const Bundle& bundle) {
  FASTBEV_REQUIRE(!bundle.map_classes.empty(), "the bundle gives no map, so no probabilities");
  return bundle.program.find<DecodeSpec>()->segmentation;
}

}  // namespace

Outputs::Outputs(const Program& program, const std::vector<Block>& tensors, Arena& arena)
    : program_(program) {
  for (const OutputSpec& output : program.outputs) {
    copies_.push_back(arena.mirror(tensors[output.tensor]));
  }
  for (Block& flags : spoiled_) flags = arena.on_host(copies_.size() * sizeof(int32_t));
}

// The host would take longer to check what a GPU has just written than the GPU takes to write it.
void Outputs::fetch(const Device& device, int slot) const {
  for (size_t n = 0; n < copies_.size(); ++n) {
    const TensorSpec& spec = program_.tensors[program_.outputs[n].tensor];
    const Block &from = copies_[n].device, &to = copies_[n].host[slot];
    int32_t& spoiled = spoiled_[slot].data<int32_t>()[n] = 0;
    const int64_t floats = spec.dtype == FASTBEV_FLOAT32 ? spec.elements : 0;
    if (floats > 0 && !device.is_host()) {
      FASTBEV_ON_CUDA(
          copy_finite(device.queue(), to.data<float>(), from.data<float>(), floats, &spoiled));
      continue;
    }
    device.transfer(to.data(), from.data(), from.size());
    const float* values = to.data<float>();
    for (int64_t i = 0; i < floats; ++i) spoiled |= int32_t(!is_finite(values[i]));
  }
}

const char* Outputs::spoiled(int slot) const {
  for (size_t n = 0; n < copies_.size(); ++n) {
    if (spoiled_[slot].data<int32_t>()[n] != 0) return program_.outputs[n].name.c_str();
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

Probabilities::Probabilities(const Surroundings& in)
    : in_(in),
      id_(map_logits(in.bundle)),
      arena_(in.device),
      logits_(arena_.mirror(in.tensors[id_])),
      values_(arena_.on_host(logits_.device.size())) {
  arena_.commit();
}

void Probabilities::fetch(int slot) const {
  in_.device.transfer(logits_.host[slot].data(), logits_.device.data(), logits_.device.size());
}

void Probabilities::work_out(int slot, const uint8_t* segmentation) const {
  const int64_t layers = in_.spec(id_).shape[3], cells = in_.spec(id_).elements / layers;
  const float* logits = logits_.host[slot].data<float>();
  float* values = values_.data<float>();
  for (int64_t layer = 0; layer < layers; ++layer) {
    for (int64_t cell = 0; cell < cells; ++cell) {
      *values++ = *segmentation++ == FASTBEV_LOST ? NAN : sigmoid(logits[cell * layers + layer]);
    }
  }
}

fastbev_tensor Probabilities::tensor() const {
  const auto& shape = in_.spec(id_).shape;
  return dense_tensor(values_.data(), FASTBEV_FLOAT32, FASTBEV_HOST,
                      {shape[3], shape[1], shape[2]});
}

}  // namespace fastbev::detail
