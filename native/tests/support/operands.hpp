// Tensors and scratch memory for the operators' tests, in each form that a kernel may meet.
#pragma once

#include <cmath>

#include "array.hpp"
#include "fastbev_operators.h"

namespace test {

enum Spacing {
  kDense,
  kPadded,    // gaps that keep every row aligned for vector loads
  kRagged,    // gaps and a start that align nothing
  kBackward,  // negative strides, but for a row's channels
};

constexpr double kWildCoordinates[] = {NAN, INFINITY, -INFINITY, 3e38, -3e38, 5e9, -5e9, 40000};
constexpr double kWildIndices[] = {-1, -2, INT32_MIN, INT32_MAX, 1 << 30, 1 << 16};
constexpr int64_t kPastOneLaunch = 65537;  // CUDA launches 65,535 blocks along y or z

struct Format {
  int32_t dtype = FASTBEV_FLOAT32;
  int64_t channels = 8;
  Spacing spacing = kDense;
  bool narrow = false;                          // coordinates and weights have the data's type
  bool planar_from = false, planar_to = false;  // where the operator allows it
  bool repeats = false;  // each call is made again, for the same bits and no allocation

  int32_t number_type() const { return narrow ? dtype : FASTBEV_FLOAT32; }

  // Each stays unwritten if it is given no values.
  Array rows(const Shape& shape, int channel_axis, const Values& values = {}) const;
  Array planes(const Shape& shape, const Values& values = {}) const;
  Array numbers(int32_t type, const Shape& shape, const Values& values = {}) const;
};

using Formats = std::vector<Format>;
Formats every_type_and_width();
Formats every_spacing();
Formats every_planar_form();  // uint8 too
Formats few_formats();        // one for each kind of row: ragged, short vectors, long vectors
Formats repeated_formats();

void for_each(const Formats& formats, const std::function<void(const Format&)>& body);

// Multiples of 2^-12, on which float32 geometry is exact. Every third is a multiple of 1/8, which
// puts some on the edges and centres of pixels.
Values random_coordinates(const Shape& shape, double low, double high, uint32_t seed);
Values random_indices(const Shape& shape, int32_t count, uint32_t seed);

// Puts the wild values in turn at every seventh place.
template <size_t kCount>
Values sprinkled(Values values, const double (&wild)[kCount]) {
  for (size_t i = 0; i < values.size(); i += 7) values[i] = wild[i / 7 % kCount];
  return values;
}

// Starts unaligned and ends with its allocation. On a device it is uninitialised, for initcheck.
class Scratch {
 public:
  explicit Scratch(size_t size);
  fastbev_workspace workspace{};

 private:
  std::vector<uint8_t> host_;
  fastbev::DeviceBuffer resident_;
};

// Makes the call with just the workspace that it asks for.
using Call = std::function<fastbev_status(fastbev_workspace*)>;
void run(const Format& format, const std::vector<const Array*>& outputs, const Call& call);

}  // namespace test
