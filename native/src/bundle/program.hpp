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
  std::vector<int32_t> tops;  // of the exported cameras' crops; none for the lowest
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

constexpr const char* kTileGraphName = "tiles";
constexpr double kMaxReuseSeconds = 60;

struct ReuseSpec {
  GraphSpec whole, tiles;
  TensorId signature;
  int32_t batch, side, halo;
  std::vector<double> thresholds;
  std::vector<float> mask;  // ones if the manifest has none
  double max_age, max_drift, drift_score, batch_cost;
  double doubt[2] = {1, 1};
  double steady_share = 0, steady_metres = 0, steady_speed = 0, steady_score = 0;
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
               DecodeSpec, ReuseSpec, RememberSpec>
      details;
  std::vector<TensorId> written;  // without tiles, which a frame may leave as they were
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

  // The first stage of a kind, or -1. There is always one to preprocess and one to decode.
  template <class Spec>
  int index_of() const {
    for (size_t i = 0; i < stages.size(); ++i) {
      if (std::holds_alternative<Spec>(stages[i].details)) return int(i);
    }
    return -1;
  }

  template <class Spec>
  const Spec* find() const {
    const int index = index_of<Spec>();
    return index < 0 ? nullptr : &std::get<Spec>(stages[index].details);
  }

  std::vector<TensorSpec> tensors;
  std::vector<StageSpec> stages;
};

}  // namespace fastbev::detail
