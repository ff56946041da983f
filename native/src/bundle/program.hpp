// A manifest's tensors and stages, checked against each other. docs/bundle-file.md describes them.
#pragma once

#include <optional>
#include <variant>

#include "bundle/geometry.hpp"
#include "fastbev_pipeline.h"

namespace fastbev::detail {

using TensorId = int;  // an index into Program::tensors
constexpr TensorId kNoTensor = -1;
constexpr int kCanBusValues = 18, kCodeValues = 10;

struct TensorSpec {
  std::string name;
  int32_t dtype;
  std::vector<int64_t> shape;
  int64_t elements;

  size_t bytes() const;
};

struct PreprocessSpec {
  TensorId output;
  fastbev_preprocessing preprocessing;
  double scale;
};

struct RecallSpec {
  TensorId output, history, flag, can_bus;
  std::optional<OwnedGrid> grid;
};

struct RaysSpec {
  TensorId directions, origins, spacing;
};

struct AnchorsSpec {
  TensorId queries, positions, slots, counts;
  std::vector<float> points;
  double per_pixel[2];
};

struct GraphSpec {
  std::string_view onnx;
  std::vector<TensorId> inputs, outputs;
};

struct ProjectSpec {
  TensorId input, output;
  OwnedGrid grid;
};

struct SplatSpec {
  TensorId features, depth, output;
  OwnedGrid grid;
  std::vector<double> depths;
  double z[2];
};

struct DecodeSpec {
  TensorId maps, segmentation;
  int32_t head, max_boxes;
  bool upsample;
};

struct RememberSpec {};

struct StageSpec {
  std::string name, kind;
  std::variant<PreprocessSpec, RecallSpec, RaysSpec, AnchorsSpec, GraphSpec, ProjectSpec, SplatSpec,
               DecodeSpec, RememberSpec>
      details;
  std::vector<TensorId> written;
};

// What the stages must agree with.
struct Outline {
  int cameras, classes, map_classes;
  const OwnedGrid& grid;
  bool has_history;
};

struct Program {
  Program() = default;
  Program(const Json& manifest, const Archive& archive, const Outline& outline);

  TensorId find_tensor(std::string_view name) const;

  // The first stage of a kind, or null. There is always one to preprocess and one to decode.
  template <class Spec>
  const Spec* find() const {
    for (const StageSpec& stage : stages) {
      if (const auto* spec = std::get_if<Spec>(&stage.details)) return spec;
    }
    return nullptr;
  }

  std::vector<TensorSpec> tensors;
  std::vector<StageSpec> stages;
};

}  // namespace fastbev::detail
