#include "bundle/references.hpp"

#include <algorithm>
#include <cstring>

namespace fastbev::detail {
namespace {

constexpr size_t kMaxFrames = 16, kMaxPeaks = 4096;
constexpr double kMaxTolerance = 0.25, kMaxAllowance = 18;

std::vector<float> floats(const Json& name, const Archive& archive, size_t row, size_t least_rows,
                          size_t most_rows) {
  const std::string_view bytes = archive.entry(name.text());
  const size_t rows = bytes.size() / (row * sizeof(float));
  if (bytes.size() != rows * row * sizeof(float) || rows < least_rows || rows > most_rows) {
    name.refuse("has %zu bytes, expected %zu to %zu rows of %zu floats", bytes.size(), least_rows,
                most_rows, row);
  }
  std::vector<float> values(rows * row);
  if (rows > 0) std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

SmallImage image_of(const Json& json, const Archive& archive) {
  const SmallImage image{archive.entry(json["entry"].text()),
                         int32_t(json["width"].whole(1, FASTBEV_MAX_SIDE)),
                         int32_t(json["height"].whole(1, FASTBEV_MAX_SIDE))};
  if (image.rgb.size() != size_t{3} * image.width * image.height) {
    json.refuse("has %zu bytes, expected %d x %d x 3", image.rgb.size(), image.width, image.height);
  }
  return image;
}

Peaks peaks_of(const Json& json, const Archive& archive, const TensorSpec& maps) {
  const int64_t channels = maps.shape.back();
  Peaks peaks;
  for (const Json& cell : json["cells"].items(1, kMaxPeaks)) {
    peaks.cells.push_back(cell.whole(0, maps.elements / channels - 1));
  }
  peaks.values = floats(json["values"], archive, channels, peaks.cells.size(), peaks.cells.size());
  for (const Json& noise : json["noise"].items(channels, channels)) {
    peaks.noise.push_back(noise.number(0));
  }
  if (const Json* means = json.find("means")) {
    for (const Json& mean : means->items(channels, channels)) peaks.means.push_back(mean.number());
    for (const Json& noise : json["mean_noise"].items(channels, channels)) {
      peaks.mean_noise.push_back(noise.number(0));
    }
  }
  return peaks;
}

ReferenceFrame frame_of(const Json& json, const Archive& archive, const Program& program,
                        int cameras) {
  constexpr int64_t kExact = int64_t{1} << 53;
  ReferenceFrame frame{json["stamp_ns"].whole(-kExact, kExact), {}, {}, {}, {}, {}, {}, {}};
  json["world_from_ego"].numbers(frame.world_from_ego, 12);
  if (const Json* can = json.find("can")) {
    frame.can.resize(FASTBEV_CAN_VALUES);
    can->numbers(frame.can.data(), FASTBEV_CAN_VALUES);
  }
  if (const Json* poses = json.find("ego_from_camera")) {
    frame.ego_from_camera.resize(size_t{12} * cameras);
    double* next = frame.ego_from_camera.data();
    for (const Json& pose : poses->items(cameras, cameras)) {
      pose.numbers(next, 12);
      next += 12;
    }
  }
  for (const Json& image : json["images"].items(cameras, cameras)) {
    frame.images.push_back(image_of(image, archive));
  }
  for (const Json& name : json["sketches"].members(program.tensors.size())) {
    const TensorId id = program.find_tensor(name.key());
    if (id == kNoTensor) name.refuse("is not a tensor");
    frame.sketches.emplace_back(id, Sketch(name, archive));
    const Json* allowances = json.find("allowances");
    if (const Json* own = allowances ? allowances->find(name.key()) : nullptr) {
      frame.sketches.back().second.allowance = own->number(1, kMaxAllowance);
    }
  }
  if (const Json* peaks = json.find("peaks")) {
    if (!program.find<DecodeSpec>()) peaks->refuse("are given, but no stage decodes");
    frame.peaks = peaks_of(*peaks, archive, program.tensors[program.find<DecodeSpec>()->maps]);
  }
  if (const Json* peaks = json.find("map_peaks")) {
    const DecodeSpec* decode = program.find<DecodeSpec>();
    const TensorId map = decode ? decode->segmentation : kNoTensor;
    if (map == kNoTensor) peaks->refuse("are for a map, which the bundle lacks");
    frame.map_peaks = peaks_of(*peaks, archive, program.tensors[map]);
  }
  return frame;
}

bool is_sketched(const StageSpec& stage, const ReferenceFrame& frame) {
  return std::any_of(frame.sketches.begin(), frame.sketches.end(), [&](const auto& sketch) {
    return std::count(stage.written.begin(), stage.written.end(), sketch.first) > 0;
  });
}

}  // namespace

Sketch::Sketch(const Json& name, const Archive& archive) {
  const std::vector<float> values = floats(name, archive, kSketchSide, kSketchSide, kSketchSide);
  std::copy(values.begin(), values.end(), sums_.begin());
}

Sketch::Row Sketch::row(int64_t channel) const {
  Row row;
  std::copy_n(sums_.begin() + channel % kSketchSide * kSketchSide, kSketchSide, row.begin());
  return row;
}

double Sketch::error_against(const Sketch& expected) const {
  double squares[kSketchSide] = {}, misses[kSketchSide] = {}, total = 0, worst = 0;
  for (size_t i = 0; i < sums_.size(); ++i) {
    const double miss = sums_[i] - expected.sums_[i];
    if (!std::isfinite(miss)) return INFINITY;
    squares[i / kSketchSide] += expected.sums_[i] * expected.sums_[i];
    misses[i / kSketchSide] += miss * miss;
  }
  int used = 0;
  for (const double square : squares) {
    total += square;
    used += square > 0;
  }
  const double least = total / greater(used, 1) / 16;
  for (int row = 0; row < kSketchSide; ++row) {
    if (misses[row] == 0) continue;
    if (used == 0) return INFINITY;
    worst = greater(worst, misses[row] / greater(squares[row], least));
  }
  return std::sqrt(worst) / expected.allowance;
}

void SmallImage::enlarge(const fastbev_camera& camera, int index, uint8_t* to) const {
  const auto* small = reinterpret_cast<const uint8_t*>(rgb.data());
  size_t i = 0;
  for (int y = 0; y < camera.height; ++y) {
    const uint8_t* row = small + size_t{3} * width * (y * height / camera.height);
    for (int x = 0; x < camera.width; ++x) {
      const uint8_t* pixel = row + size_t{3} * (x * width / camera.width);
      for (int channel = 0; channel < 3; ++channel, ++i) {
        const int noise = int(reference_hash(uint32_t(i), index) % 17) - 8;
        to[i] = uint8_t(clamp(pixel[channel] + noise, 0, 255));
      }
    }
  }
}

References::References(const Json& json, const Archive& archive, const Program& program,
                       int cameras)
    : tolerance(json["tolerance"].number(0, kMaxTolerance)) {
  for (const Json& frame : json["frames"].items(1, kMaxFrames)) {
    frames.push_back(frame_of(frame, archive, program, cameras));
  }
  for (const StageSpec& stage : program.stages) {
    const auto* graph = std::get_if<GraphSpec>(&stage.details);
    if ((graph ? !graph->on_calibration : stage.kind == "reuse") &&
        !is_sketched(stage, frames.front())) {
      json["frames"].refuse("have no sketch of what the stage %s writes", stage.name.c_str());
    }
  }
  const auto read = [](const Json& all, Checksums& to) {
    for (const Json& each : all.members(SIZE_MAX)) {
      to[each.key()] = uint32_t(each.whole(0, UINT32_MAX));
    }
  };
  if (const Json* layers = json.find("layers")) read(*layers, checksums);
  if (const Json* graphs = json.find("nodes")) {
    for (const Json& graph : graphs->members(SIZE_MAX)) read(graph, node_checksums[graph.key()]);
  }
  if (!program.find<DecodeSpec>()) return;
  const DecodeSpec& decode = *program.find<DecodeSpec>();
  boxes = floats(json["decoded"]["boxes"], archive, kReferenceBoxValues, 1, decode.max_boxes);
  if (decode.segmentation != kNoTensor) {
    segmentation = Sketch(json["decoded"]["segmentation"], archive);
  }
}

}  // namespace fastbev::detail
