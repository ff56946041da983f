// Decoding, as both back ends do it: peaks, the best of them, their scores by class, the best of
// those, and suppression.
#pragma once

#include <cmath>

#include "core/numbers.hpp"
#include "fastbev_stages.h"

namespace fastbev::detail {

constexpr int kCodes = 10;

FASTBEV_INLINE bool is_finite(float value) { return fabsf(value) < INFINITY; }
FASTBEV_INLINE float sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

// Of two keys the greater is the better, and no two are equal: so results do not depend on the
// order in which they were found.
using Key = unsigned long long;

FASTBEV_INLINE Key key_of(float score, int32_t index) {
  return Key{same_bits<uint32_t>(score)} << 32 | ~uint32_t(index);
}
FASTBEV_INLINE float score_of(Key key) { return same_bits<float>(uint32_t(key >> 32)); }
FASTBEV_INLINE int32_t index_of(Key key) { return int32_t(~uint32_t(key)); }

// What suppression needs of a box.
struct alignas(16) Reach {
  float x, y, squared;
  int32_t label;  // negative for a box that is left out

  FASTBEV_INLINE bool covers(const Reach& other) const {
    const float dx = x - other.x, dy = y - other.y;
    return label == other.label && dx * dx + dy * dy < squared;
  }
};

struct DecodedBox {
  float values[FASTBEV_BOX_VALUES];
  int32_t finite, lost;  // words, so that a copy reads no unwritten padding
};

struct Decode {
  Numbers<3> maps;
  Numbers<2> sight, boxes;
  Numbers<2> scores, labels, summary;
  int32_t head, classes, count;
  int32_t doubled;        // 1 if the maps are upsampled, and otherwise 0
  int32_t rows, columns;  // after that
  float min_score;
  float x0, y0, cell;  // of the grid
  int32_t grid_rows, grid_columns;

  FASTBEV_INLINE bool shares_centres() const { return head == FASTBEV_HEAD_SHARED_CENTRES; }
  FASTBEV_INLINE bool has_queries() const { return head == FASTBEV_HEAD_QUERIES; }
  FASTBEV_INLINE int32_t centre_channels() const { return shares_centres() ? 1 : classes; }
  FASTBEV_INLINE int32_t scores_per_peak() const { return shares_centres() ? classes : 1; }
  FASTBEV_INLINE int32_t first_code() const { return shares_centres() ? classes + 1 : classes; }
  FASTBEV_INLINE int32_t most_peaks() const { return centre_channels() * rows * columns; }

  FASTBEV_INLINE float at(int32_t channel, int32_t row, int32_t column) const {
    return enlarged(row, column,
                    [&](int32_t y, int32_t x) { return maps.get(maps.at(channel, y, x)); });
  }

  // read(y, x) gives a value of the map as it is stored.
  template <class Read>
  FASTBEV_INLINE float enlarged(int32_t row, int32_t column, Read read) const {
    const int32_t y = row >> doubled, x = column >> doubled;
    const float own = read(y, x);
    if (!doubled) return own;
    const int32_t y2 = clamp(row & 1 ? y + 1 : y - 1, 0, grid_rows - 1);
    const int32_t x2 = clamp(column & 1 ? x + 1 : x - 1, 0, grid_columns - 1);
    return towards(towards(own, read(y, x2)), towards(read(y2, x), read(y2, x2)));
  }

  FASTBEV_INLINE DecodedBox box(const float (&codes)[kCodes], int32_t row, int32_t column) const {
    constexpr float kMaxLogSize = 6.907755f, kMaxSize = 1000;
    DecodedBox box{
        {codes[0], codes[1], codes[2], 0, 0, 0, atan2f(codes[6], codes[7]), codes[8], codes[9]},
        true,
        false};
    for (int i = 0; i < kCodes; ++i) box.finite &= is_finite(codes[i]);
    for (int i = 3; i < 6; ++i) box.values[i] = codes[i] < kMaxLogSize ? expf(codes[i]) : kMaxSize;
    if (!has_queries()) {
      const float step = doubled ? cell / 2 : cell;
      box.values[0] += (float(column) + 0.5f) * step + x0;
      box.values[1] += (float(row) + 0.5f) * step + y0;
    }
    const float x = (box.values[0] - x0) / cell, y = (box.values[1] - y0) / cell;
    if (sight && x >= 0 && x < float(grid_columns) && y >= 0 && y < float(grid_rows)) {
      box.lost = sight.as<uint8_t>(int32_t(y), int32_t(x)) == FASTBEV_LOST;
    }
    return box;
  }

  // Of a box that scores above min_score.
  FASTBEV_INLINE Reach reach(const DecodedBox& box, int32_t label) const {
    constexpr float kMinSeparation = 0.6f;
    const float width = greater(lesser(box.values[3], box.values[4]), kMinSeparation);
    return {box.values[0], box.values[1], has_queries() ? 0 : width * width,
            box.finite && !box.lost ? label : -1};
  }

 private:
  // Exact for equal values, and the same whether or not the compiler fuses it.
  static FASTBEV_INLINE float towards(float near, float far) { return near + 0.25f * (far - near); }
};

// `around` is in a map that has `pitch` values a row, and minus infinity beyond its edges.
FASTBEV_INLINE bool is_peak(const float* around, int32_t pitch) {
  float most = greater(around[-1], around[1]);
  for (int i = -1; i <= 1; ++i) most = greater(most, greater(around[i - pitch], around[i + pitch]));
  return *around >= most;
}

struct ClassMap {
  Numbers<3> logits, classes;
  Numbers<2> sight;
  int32_t channels, rows, columns;
  int32_t* spoiled = nullptr;  // which a GPU sets if a logit is not finite

  // Whether the logit is finite.
  FASTBEV_INLINE bool mark(int32_t channel, int32_t row, int32_t column) const {
    const float logit = logits.get(logits.at(channel, row, column));
    const bool lost = sight && sight.as<uint8_t>(row, column) == FASTBEV_LOST;
    classes.as<uint8_t>(channel, row, column) =
        lost || !is_finite(logit) ? uint8_t{FASTBEV_LOST} : uint8_t{logit >= 0};
    return is_finite(logit);
  }
};

}  // namespace fastbev::detail
