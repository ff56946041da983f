// A bundle's reference frames, and the small forms in which their images and results are stored.
#pragma once

#include <array>

#include "../../common/hash.hpp"
#include "bundle/program.hpp"

namespace fastbev::detail {

constexpr int kSketchSide = 32, kReferenceBoxValues = FASTBEV_BOX_VALUES + 2;

class Sketch {
 public:
  using Row = std::array<double, kSketchSide>;

  Sketch() = default;
  Sketch(const Json& name, const Archive& archive);

  void add(int64_t index, int64_t channel, double value) {
    const uint32_t hash = reference_hash(uint32_t(index), 0);
    sums_[channel % kSketchSide * kSketchSide + hash / 2 % kSketchSide] +=
        hash % 2 ? -value : value;
  }

  Row row(int64_t channel) const;

  // Relative, and infinite if a value is not finite.
  double error_against(const Sketch& expected) const;

  double allowance = 1;  // by which errors against this sketch are divided

 private:
  std::array<double, kSketchSide * kSketchSide> sums_{};
};

struct SmallImage {
  std::string_view rgb;
  int32_t width, height;

  void enlarge(const fastbev_camera& camera, int index, uint8_t* to) const;
};

// A head's result at the cells with the highest centre scores, or each map layer's highest logits.
struct Peaks {
  std::vector<int64_t> cells;
  std::vector<float> values;              // a row for each cell
  std::vector<double> noise;              // that rounding leaves in each channel
  std::vector<double> means, mean_noise;  // of each channel over all cells; both may be empty
};

struct ReferenceFrame {
  int64_t stamp_ns;
  double world_from_ego[12];
  std::vector<double> can, ego_from_camera;  // either may be empty
  std::vector<SmallImage> images;
  std::vector<std::pair<TensorId, Sketch>> sketches;
  Peaks peaks, map_peaks;  // either may be empty
};

struct References {
  References() = default;
  References(const Json& json, const Archive& archive, const Program& program, int cameras);

  double tolerance = 0;
  std::vector<ReferenceFrame> frames;
  std::vector<float> boxes;  // rows of kReferenceBoxValues
  Sketch segmentation;
  using Checksums = std::map<std::string, uint32_t, std::less<>>;  // by name
  Checksums checksums;                                             // of the layers
  std::map<std::string, Checksums> node_checksums;                 // of each INT8 ONNX graph
};

}  // namespace fastbev::detail
