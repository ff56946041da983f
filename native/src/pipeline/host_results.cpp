#include "pipeline/host_results.hpp"

#include <cstring>
#include <utility>

#include "ops/decode/calls.hpp"

namespace fastbev::detail {
namespace {

// The count of boxes, whether one is spoiled, whether the map may be, and padding.
constexpr int kSummaryWords = 4, kSpoiledMap = 2;

class Decode : public StageOf<DecodeSpec> {
 public:
  using StageOf::StageOf;

  void reserve_scratch() override {
    scratch_ = in_.scratch_for([&](fastbev_workspace* none) { return decode(none, 0); });
  }

  void run(const FrameState& frame_state) override {
    fastbev_workspace workspace{scratch_.data(), scratch_.size()};
    require_ok(decode(&workspace, frame_state.slot));
  }

 private:
  fastbev_tensor planes(TensorId id) const { return permuted(in_.tensor(id), {3, 1, 2}); }

  fastbev_status decode(fastbev_workspace* workspace, int slot) const {
    const fastbev_decoding decoding{spec_.head,
                                    int32_t(in_.bundle.classes.size()),
                                    spec_.upsample,
                                    in_.min_score,
                                    in_.bundle.grid.view(),
                                    in_.host_results.sight()};
    const bool has_map = spec_.segmentation != kNoTensor;
    const fastbev_tensor logits = has_map ? planes(spec_.segmentation) : fastbev_tensor{};
    return decode_frame(decoding, planes(spec_.maps), in_.host_results.detections(slot),
                        has_map ? &logits : nullptr, in_.host_results.classes(slot),
                        in_.host_results.spoiled_map(slot), workspace, in_.device.stream);
  }

  Block scratch_;  // never shared: it keeps counts at zero between frames
};

}  // namespace

StagePointer make_stage(const Surroundings& in, const DecodeSpec& spec, const char*) {
  return std::make_unique<Decode>(in, spec);
}

HostResults::HostResults(const Bundle& bundle, const Device& device, Arena& arena)
    : device_(device),
      grid_(bundle.grid.view()),
      boxes_(bundle.describe().max_boxes),
      layers_(int64_t(bundle.map_classes.size())),
      rows_(bundle.grid.rows()),
      columns_(bundle.grid.columns()),
      sight_(arena.mirrored(rows_ * columns_)) {
  for (Block& block : results_) {
    block = arena.on_host((kSummaryWords + boxes_ * (FASTBEV_BOX_VALUES + 2)) * sizeof(float) +
                          layers_ * rows_ * columns_);
  }
}

void HostResults::update_sight(const Viewpoint& viewpoint, int slot) {
  const SightKey key{viewpoint.revision, viewpoint.cameras};
  if (on_host_[slot] != key) {
    viewpoint.mounting->write_sight(viewpoint.cameras, sight_.host[slot].data<uint8_t>());
    on_host_[slot] = key;
  }
  if (on_device_ != key) sight_.upload(device_, slot);
  on_device_ = key;
}

void HostResults::narrow_to(const Viewpoint& viewpoint, int slot) {
  uint8_t* const sight = sight_.host[slot].data<uint8_t>();
  viewpoint.mounting->write_sight(viewpoint.cameras, sight);
  on_host_[slot] = {viewpoint.revision, viewpoint.cameras};
  const Parts at = parts(slot);
  const int64_t cells = rows_ * columns_;
  for (int64_t layer = 0; layer < layers_; ++layer) {
    uint8_t* const classes = at.classes + layer * cells;
    for (int64_t i = 0; i < cells; ++i) {
      classes[i] = sight[i] == FASTBEV_LOST ? uint8_t{FASTBEV_LOST} : classes[i];
    }
  }
  int64_t kept = 0;
  for (int64_t i = 0; i < at.summary[0]; ++i) {
    const float* box = at.boxes + i * FASTBEV_BOX_VALUES;
    const double x = (box[0] - grid_.x0) / grid_.cell, y = (box[1] - grid_.y0) / grid_.cell;
    const bool inside = x >= 0 && x < grid_.columns && y >= 0 && y < grid_.rows;
    if (inside && sight[int64_t(y) * columns_ + int64_t(x)] == FASTBEV_LOST) continue;
    std::memmove(at.boxes + kept * FASTBEV_BOX_VALUES, box, FASTBEV_BOX_VALUES * sizeof(float));
    at.scores[kept] = at.scores[i];
    at.labels[kept++] = at.labels[i];
  }
  at.summary[0] = int32_t(kept);
}

HostResults::Parts HostResults::parts(int slot) const {
  const Block& block = results_[slot];
  int32_t* const summary = block.data<int32_t>();
  float* const boxes = block.data<float>() + kSummaryWords;
  int32_t* const labels = summary + kSummaryWords + boxes_ * (FASTBEV_BOX_VALUES + 1);
  return {summary, boxes, boxes + boxes_ * FASTBEV_BOX_VALUES, labels,
          reinterpret_cast<uint8_t*>(labels + boxes_)};
}

fastbev_detections HostResults::detections(int slot) const {
  const Parts at = parts(slot);
  return {dense_tensor(at.boxes, FASTBEV_FLOAT32, device_.index, {boxes_, FASTBEV_BOX_VALUES}),
          dense_tensor(at.scores, FASTBEV_FLOAT32, device_.index, {boxes_}),
          dense_tensor(at.labels, FASTBEV_INT32, device_.index, {boxes_}),
          dense_tensor(at.summary, FASTBEV_INT32, device_.index, {2})};
}

fastbev_tensor HostResults::classes(int slot) const {
  return dense_tensor(parts(slot).classes, FASTBEV_UINT8, device_.index,
                      {layers_, rows_, columns_});
}

int32_t* HostResults::spoiled_map(int slot) const { return parts(slot).summary + kSpoiledMap; }

fastbev_tensor HostResults::sight() const {
  return dense_tensor(sight_.device.data(), FASTBEV_UINT8, device_.index, {rows_, columns_});
}

bool HostResults::read(int slot, fastbev_result& result) const {
  const Parts at = parts(slot);
  result.box_count = at.summary[0];
  result.boxes = at.boxes;
  result.scores = at.scores;
  result.labels = at.labels;
  result.segmentation = at.classes;
  result.sight = sight_.host[slot].data<uint8_t>();
  // A cell of the map that is lost though a camera sees it had no finite logit.
  const int64_t cells = rows_ * columns_;
  uint8_t spoiled = at.summary[1] != 0;
  const bool suspect = std::exchange(*spoiled_map(slot), 0) != 0 || device_.is_host();
  for (int64_t layer = 0; suspect && layer < layers_; ++layer) {
    const uint8_t *classes = at.classes + layer * cells, *sight = result.sight;
    if (std::memchr(classes, FASTBEV_LOST, cells) == nullptr) continue;
    for (int64_t i = 0; i < cells; ++i) {
      spoiled |= (classes[i] == FASTBEV_LOST) & (sight[i] != FASTBEV_LOST);
    }
  }
  return spoiled == 0;
}

void HostResults::scale_velocities(int slot, float scale) const {
  const Parts at = parts(slot);
  for (int64_t box = 0; scale != 1 && box < at.summary[0]; ++box) {
    float* const velocity = at.boxes + (box + 1) * FASTBEV_BOX_VALUES - 2;
    velocity[0] *= scale;
    velocity[1] *= scale;
  }
}

}  // namespace fastbev::detail
