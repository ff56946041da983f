// Every operator is a list of weighted copies of rows. This applies such a list in float64.
#pragma once

#include "operands.hpp"

namespace test {

// The error allowed in a sum, as a share of its terms' sizes.
constexpr double kFloat32Sum = 2e-6;
constexpr double kFloat32Geometry = 2e-5;  // positions are rounded too

struct Sum {
  double value = 0, size = 0;

  void add(double term, double bound) {
    value += term;
    size += bound;
  }
};
using Sums = std::vector<Sum>;

// Also allows one rounding to the array's type. A sum of no terms must be exactly 0, and one that
// is not finite must not be.
void expect_sums(const Array& actual, const Sums& expected, double precision);

// A pixel's share of a sample, and how that changes with the sample's position.
struct Corner {
  size_t pixel = 0;
  double weight = 1, by_x = 0, by_y = 0;
};

enum class Edge { kZeros, kRepeats };
std::vector<Corner> bilinear_corners(double x, double y, int64_t height, int64_t width, Edge edge);

// to += scale * corner.weight * from, for each channel.
struct Term {
  size_t from, to;   // the elements of the first channel
  size_t point = 0;  // whose position and scale these are
  double scale = 1;
  Corner corner{};
};

struct Side {
  Shape shape;
  int channel_axis;
  uint32_t seed;

  size_t step() const;
  Values random(int32_t dtype) const { return random_values(dtype, shape, seed); }
  Array array(const Format& format, bool planar, const Values& values = {}) const;
};

struct Linear {
  Linear(const Shape& from_shape, int from_axis, const Shape& to_shape, int to_axis);

  Sums forward(const Values& input) const;
  Sums transposed(const Values& gradient) const;
  // The gradients of <forward(input), gradient>: one for each point, and then two.
  Sums by_scale(const Values& input, const Values& gradient, size_t points) const;
  Sums by_position(const Values& input, const Values& gradient, size_t points) const;

  // Each gives the call random data to read and an array to write.
  using Apply = std::function<fastbev_status(const fastbev_tensor* read,
                                             const fastbev_tensor* written, fastbev_workspace*)>;
  void expect_forward(const Format& format, const Apply& apply) const;
  void expect_transposed(const Format& format, const Apply& apply) const;

  Side from, to;
  std::vector<Term> terms;
  double precision = kFloat32Sum;

 private:
  Sum dot(const Term& term, const Values& input, const Values& gradient) const;

  size_t channels_, from_step_, to_step_;
};

}  // namespace test
