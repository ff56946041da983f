// A camera's bytes: checking them, finding their planes, and the rows that preprocessing reads.
#pragma once

#include "fastbev_stages.h"

namespace fastbev::detail {

struct ImagePlane {
  const uint8_t* data;
  int64_t pitch;
  int32_t row_bytes, rows;

  int64_t span() const { return pitch * (rows - 1) + row_bytes; }
};

// NV12 has two planes, of which the second has half the rows.
struct ImagePlanes {
  ImagePlane of[2];
  int count;
};

struct RowRange {
  int32_t first, count;
};

// The image has data. `subject` starts the message, as in "image 2".
void require_image(const fastbev_image& image, const char* subject);
void require_fit(const fastbev_image& image, const fastbev_fit& fit, const char* subject);

// These two take what passed the checks.
ImagePlanes planes_of(const fastbev_image& image);
// Of the first plane; both numbers are even for NV12. No other row is touched.
RowRange rows_read(const fastbev_image& image, const fastbev_fit& fit, int32_t filter,
                   int32_t input_height);

}  // namespace fastbev::detail
