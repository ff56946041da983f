#include "pipeline/head_errors.hpp"

#include <cstdio>
#include <numeric>

#include "ops/decode/decode.hpp"

namespace fastbev::detail {
namespace {

// docs/export.md has the same limits.
constexpr double kMaxGain = 0.1, kLeastScatter = 0.5, kPeakMargin = 4;
constexpr double kSignificance = 6;  // standard errors, from a row's few sums

struct Channel {
  const char* meaning;
  double limit;
};

constexpr double kLogitLimit = 0.3;
constexpr Channel kCodeChannels[kCodes] = {
    {"x", 0.1},          {"y", 0.1},           {"z", 0.1},           {"log length", 0.05},
    {"log width", 0.05}, {"log height", 0.05}, {"sine of yaw", 0.1}, {"cosine of yaw", 0.1},
    {"velocity", 0.25},  {"velocity", 0.25}};

using Row = Sketch::Row;

double dot(const Row& a, const Row& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// Takes from `row` its part along `basis`, and gives the factor.
double remove_part(Row& row, const Row& basis) {
  const double size = dot(basis, basis), factor = size > 0 ? dot(row, basis) / size : 0;
  for (size_t i = 0; i < row.size(); ++i) row[i] -= factor * basis[i];
  return factor;
}

class Worst {
 public:
  void add(int64_t index, const Channel& channel, const char* fault, double value, double limit) {
    if (!(std::abs(value) > error.share * limit)) return;
    char text[128];
    (void)std::snprintf(text, sizeof text, "has channel %d (%s) %s by %.2g, past the limit of %.2g",
                        int(index), channel.meaning, fault, value, limit);
    error = {std::abs(value) / limit, text};
  }

  // Sketching is linear, so a shift of the channel shows as a multiple of the sketch of ones.
  void add_fit(int64_t index, const Channel& channel, Row miss, Row expected, const Row& ones,
               double scatter) {
    const double cells = dot(ones, ones);
    if (cells == 0) return;
    for (size_t i = 0; i < miss.size(); ++i) miss[i] -= expected[i];
    remove_part(expected, ones);
    const double shift = remove_part(miss, ones);
    const double deviation = std::sqrt(dot(expected, expected) / cells);
    add(index, channel, "scattered", std::sqrt(dot(miss, miss) / cells),
        scatter * greater(deviation, channel.limit));
    const double gain = remove_part(miss, expected);
    const double chance = kSignificance * std::sqrt(dot(miss, miss) / cells / (kSketchSide - 2));
    add(index, channel, "shifted", shift, greater(channel.limit, chance));
    if (deviation == 0) return;
    // The scale of a channel that hardly varies changes nothing.
    const double allowed = greater(kMaxGain * greater(deviation, channel.limit), chance);
    add(index, channel, "out of scale", gain, allowed / deviation);
  }

  HeadError error;
};

}  // namespace

HeadError head_error(const Bundle& bundle, const ReferenceFrame& reference, TensorId id,
                     const std::vector<float>& found) {
  const bool boxes = id == bundle.program.find<DecodeSpec>()->maps;
  const int64_t channels = bundle.program.tensors[id].shape.back();
  Sketch sketch;
  for (size_t i = 0; i < found.size(); ++i) sketch.add(int64_t(i), i % channels, found[i]);
  Worst worst;
  for (int64_t c = 0; c < channels; ++c) {
    const int64_t code = boxes ? c - (channels - kCodes) : -1;
    const Channel channel = code < 0 ? Channel{"a logit", kLogitLimit} : kCodeChannels[code];
    for (const auto& [sketched, expected] : reference.sketches) {
      // With no allowances, the tolerance for a float sketch is stricter than this already.
      if (sketched != id || bundle.precision != "int8") continue;
      Sketch ones;
      for (int64_t i = c; i < int64_t(found.size()); i += channels) ones.add(i, c, 1);
      const double scatter = 2 * expected.allowance * bundle.references.tolerance;
      worst.add_fit(c, channel, sketch.row(c), expected.row(c), ones.row(c),
                    greater(kLeastScatter, scatter));
    }
    // Objects and thin lines cover too few cells to show in a sketch.
    const Peaks& peaks = boxes ? reference.peaks : reference.map_peaks;
    if (peaks.cells.empty()) continue;
    double squares = 0;
    for (size_t n = 0; n < peaks.cells.size(); ++n) {
      squares += std::pow(found[peaks.cells[n] * channels + c] - peaks.values[n * channels + c], 2);
    }
    worst.add(c, channel, "off at the peaks", std::sqrt(squares / double(peaks.cells.size())),
              greater(channel.limit, kPeakMargin * peaks.noise[c]));
    // A noisy channel hides a shift from both of those.
    if (peaks.means.empty()) continue;
    double sum = 0;
    for (size_t i = c; i < found.size(); i += channels) sum += found[i];
    worst.add(c, channel, "shifted", sum * double(channels) / double(found.size()) - peaks.means[c],
              greater(channel.limit, kPeakMargin * peaks.mean_noise[c]));
  }
  return worst.error;
}

}  // namespace fastbev::detail
