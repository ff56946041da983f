#include "plan/strips.hpp"

#include "fastbev.h"

namespace fastbev::detail {

Strips::Strips(const Table& table) : starts_{0} {
  passes_.reserve(table.samples.size() / kStripPixels * 5 / 4);
  for (int top = 0; top < table.to.rows; top += kBandRows) {
    for (int column = 0; column < table.to.columns; column += kStripPixels) {
      for (int row = top; row < lesser(top + kBandRows, table.to.rows); ++row) {
        add_strip(table, row, column);
      }
    }
    starts_.push_back(uint32_t(passes_.size()));
  }
}

void Strips::add_strip(const Table& table, int row, int column) {
  const uint32_t* starts = table.starts.data() + table.to.index(0, row, column);
  const int pixels = lesser(kStripPixels, table.to.columns - column);
  // NOLINTNEXTLINE(bugprone-incorrect-roundings)
  const auto fixed = [](float fraction) { return uint32_t(fraction * kFractionScale + 0.5f); };
  const size_t first = passes_.size();
  for (int lane = 0; lane < pixels; ++lane) {
    size_t pass = first;
    int camera = -1;
    for (uint32_t i = starts[lane]; i < starts[lane + 1] && table.samples[i].weight > 0; ++i) {
      const Sample& sample = table.samples[i];
      const Pixel pixel = table.packing.unpack(sample.pixel);
      // A pixel's samples from one camera are adjacent, and take that camera's passes in turn.
      pass = pixel.layer == camera ? pass + 1 : first;
      camera = pixel.layer;
      while (pass < passes_.size() && owners_[pass].camera != camera) ++pass;
      if (pass == passes_.size()) {
        passes_.push_back({});
        owners_.push_back({uint16_t(column), uint8_t(row % kBandRows), uint8_t(camera)});
      }
      passes_[pass].positions[lane] = uint32_t(pixel.row) << 16 | pixel.column;
      passes_[pass].fractions[lane] = fixed(sample.down) << 16 | fixed(sample.right);
      passes_[pass].weights[lane] = sample.weight;
    }
  }
}

}  // namespace fastbev::detail
