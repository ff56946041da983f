// The projection in plain float64 loops, for posed cameras without distortion. It never reads a
// plan, so faults of the planner show too.
#pragma once

#include <optional>
#include <vector>

#include "scene.hpp"

namespace test {

struct Pixel {
  double u, v;
};

// Where a camera sees a cell, which counts through (Z, Y, X).
std::optional<Pixel> locate(const Scene& scene, size_t camera, size_t cell);

struct Tap {
  size_t cell, camera, pixel;
  double weight;
};

std::vector<Tap> bilinear_taps(size_t cell, size_t camera, Pixel at, int32_t height, int32_t width);

class Oracle {
 public:
  // Blending takes each camera's share of each cell, as (Z, N, Y, X).
  Oracle(const Scene& scene, const fastbev_plan_options& options, const Values& shares = {});

  Values project(const Values& features, size_t batch, size_t channels) const;
  Values backward(const Values& bev_gradient, size_t batch, size_t channels) const;
  std::vector<uint8_t> seen() const;

 private:
  template <class Visit>
  void for_each_term(size_t batch, size_t channels, Visit visit) const;

  size_t cameras_, pixels_, heights_, area_;
  std::vector<Tap> taps_;
};

// Each projects random values with the library, and compares every element with the oracle's.
struct Trial {
  int32_t dtype;
  int64_t batch, channels;
  std::vector<std::pair<Layout, Layout>> layouts;  // of the features and of the BEV
};
void expect_right_projection(const Scene& scene, const fastbev::Plan& plan, const Oracle& oracle,
                             const Trial& trial);
void expect_right_backward(const Scene& scene, const fastbev::Plan& plan, const Oracle& oracle,
                           const Trial& trial);

}  // namespace test
