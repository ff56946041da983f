#include "result_line.hpp"

namespace fastbev::app {
namespace {

JsonMembers heading(const LineFormat& format, const Frame& frame, const char* status,
                    const char* message) {
  JsonMembers members{{"format", "1"},
                      {"frame", json_text(std::to_string(frame.number))},
                      {"drive", json_text(format.drive)},
                      {"stamp_ns", std::to_string(frame.pose.stamp_ns)},
                      {"status", json_text(status)},
                      {"message", json_text(message)}};
  if (!format.warning.empty()) members.emplace_back("warning", json_text(format.warning));
  return members;
}

std::string events(uint32_t bits) {
  constexpr std::pair<uint32_t, const char*> kEvents[] = {
      {FASTBEV_EVENT_CAMERA_LOST, "camera_lost"},
      {FASTBEV_EVENT_BAD_POSE, "bad_pose"},
      {FASTBEV_EVENT_BAD_CAN, "bad_can"},
      {FASTBEV_EVENT_TIME_GAP, "time_gap"},
      {FASTBEV_EVENT_TIME_BACKWARD, "time_backward"},
      {FASTBEV_EVENT_POSE_JUMP, "pose_jump"},
      {FASTBEV_EVENT_NO_HISTORY, "no_history"},
      {FASTBEV_EVENT_BAD_STAMP, "bad_stamp"}};
  Texts names;
  for (const auto& [bit, name] : kEvents) {
    if (bits & bit) names.push_back(json_text(name));
  }
  return json_list(names);
}

std::string boxes(const fastbev_bundle_info& info, const Result& result) {
  Texts all;
  for (int32_t n = 0; n < result.box_count; ++n) {
    Texts values;
    for (int k = 0; k < FASTBEV_BOX_VALUES; ++k) {
      values.push_back(json_number(result.boxes[n * FASTBEV_BOX_VALUES + k]));
    }
    all.push_back(json_object({{"label", json_text(info.classes[result.labels[n]])},
                               {"score", json_number(result.scores[n])},
                               {"box", json_list(values)}}));
  }
  return json_list(all);
}

std::string runs(const uint8_t* cell, const uint8_t* end) {
  Texts numbers;
  while (cell != end) {
    const uint8_t* next = std::find_if(cell, end, [&](uint8_t value) { return value != *cell; });
    numbers.push_back(std::to_string(*cell));
    numbers.push_back(std::to_string(next - cell));
    cell = next;
  }
  return json_list(numbers);
}

std::string map(const fastbev_bundle_info& info, const Result& result) {
  const size_t cells = static_cast<size_t>(info.grid.rows) * info.grid.columns;
  JsonMembers layers;
  for (int32_t n = 0; n < info.map_class_count; ++n) {
    const uint8_t* layer = result.segmentation + n * cells;
    layers.emplace_back(info.map_classes[n], runs(layer, layer + cells));
  }
  return json_object({{"rows", std::to_string(info.grid.rows)},
                      {"columns", std::to_string(info.grid.columns)},
                      {"layers", json_object(layers)}});
}

// Lists within lists, from `axis` on.
std::string nested(const fastbev_tensor& tensor, int32_t axis = 0, int64_t at = 0) {
  if (axis == tensor.rank) {
    return tensor.dtype == FASTBEV_INT32
               ? std::to_string(static_cast<const int32_t*>(tensor.data)[at])
               : json_number(static_cast<const float*>(tensor.data)[at], "%.9g");
  }
  Texts items;
  for (int64_t n = 0; n < tensor.shape[axis]; ++n) {
    items.push_back(nested(tensor, axis + 1, at + n * tensor.strides[axis]));
  }
  return json_list(items);
}

}  // namespace

std::string LineFormat::line(const Frame& frame, const Result& result,
                             const Pipeline& pipeline) const {
  JsonMembers members = heading(*this, frame, result.degraded ? "degraded" : "ok", result.message);
  members.emplace_back("events", events(result.events));
  members.emplace_back("history_age", json_number(result.history_age));
  if (info.max_boxes > 0) members.emplace_back("boxes", boxes(info, result));
  if (with_map) members.emplace_back("map", map(info, result));
  JsonMembers named;
  for (const fastbev_binding& output : outputs) {
    named.emplace_back(output.name, nested(pipeline.output(output.name)));
  }
  if (!named.empty()) members.emplace_back("outputs", json_object(named));
  return json_object(members);
}

std::string LineFormat::failed_line(const Frame& frame, const char* message) const {
  return json_object(heading(*this, frame, "failed", message));
}

}  // namespace fastbev::app
