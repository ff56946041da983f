// Lens models: a ray in the camera frame to a pixel.
#pragma once

#include <cmath>

#include "core/portable.hpp"
#include "fastbev.h"

namespace fastbev::detail {

template <class Real>
struct Ray {
  Real x, y, z;

  FASTBEV_INLINE Real angle_from_axis() const { return std::atan2(std::sqrt(x * x + y * y), z); }
};

template <class Real>
struct Lens {
  int32_t model;
  bool distorted;
  Real k[8];
  Real max_angle;    // where the distortion folds back or the field of view ends
  Real max_radius2;  // the square of its tangent, for a pinhole

  // To the plane that the focal lengths scale. False where the lens is not valid.
  template <class Number>
  FASTBEV_INLINE bool project(Ray<Number> ray, Number& a, Number& b) const {
    return model == FASTBEV_LENS_FISHEYE ? fisheye(ray, a, b) : pinhole(ray, a, b);
  }

  // A pinhole's radial factor at the squared radius s, and its derivative by s. False past a pole.
  template <class Number>
  FASTBEV_INLINE bool radial(Number s, Number& factor, Number& slope) const {
    const Number top = 1 + s * (k[0] + s * (k[1] + s * k[4]));
    const Number bottom = 1 + s * (k[5] + s * (k[6] + s * k[7]));
    factor = top / bottom;
    slope =
        (k[0] + s * (2 * k[1] + 3 * s * k[4]) - factor * (k[5] + s * (2 * k[6] + 3 * s * k[7]))) /
        bottom;
    return bottom > 0;
  }

  template <class Number>
  FASTBEV_INLINE bool pinhole(Ray<Number> ray, Number& a, Number& b) const {
    if (!(ray.z > 0)) return false;
    const Number x = ray.x / ray.z, y = ray.y / ray.z, s = x * x + y * y;
    if (!(s <= max_radius2)) return false;
    a = x;
    b = y;
    if (!distorted) return true;
    Number factor, slope;
    radial(s, factor, slope);
    const Real p1 = k[2], p2 = k[3];
    a = x * factor + 2 * p1 * x * y + p2 * (s + 2 * x * x);
    b = y * factor + 2 * p2 * x * y + p1 * (s + 2 * y * y);
    // Tangential terms can fold the image too, which shows in the Jacobian.
    const Number xx = factor + 2 * x * x * slope + 2 * p1 * y + 6 * p2 * x;
    const Number yy = factor + 2 * y * y * slope + 2 * p2 * x + 6 * p1 * y;
    const Number xy = 2 * (x * y * slope + p1 * x + p2 * y);
    return xx > 0 && xx * yy > xy * xy;
  }

  template <class Number>
  FASTBEV_INLINE bool fisheye(Ray<Number> ray, Number& a, Number& b) const {
    using std::atan2, std::sqrt;
    const Number across = sqrt(ray.x * ray.x + ray.y * ray.y);
    const Number angle = atan2(across, ray.z), s = angle * angle;
    const Number radius = angle * (1 + s * (k[0] + s * (k[1] + s * (k[2] + s * k[3]))));
    const Number scale = across > 0 ? radius / across : 1 / ray.z;
    a = ray.x * scale;
    b = ray.y * scale;
    return angle <= max_angle && (across > 0 || ray.z > 0);
  }
};

// Checks the description and finds where the lens stops being valid. `owner` is for messages.
Lens<double> make_lens(const fastbev_lens& description, const char* owner);

}  // namespace fastbev::detail
