// Rigs and grids for tests. They are lopsided, because symmetry hides faults.
#pragma once

#include <array>
#include <vector>

#include "array.hpp"

namespace test {

struct Scene {
  std::vector<fastbev_camera> cameras;
  std::array<double, 4> footprint{};
  double x0 = 0, y0 = 0, cell = 1;
  int32_t rows = 1, columns = 1;
  std::vector<double> heights{0};

  fastbev_rig rig() const;
  fastbev_grid grid() const;
  fastbev::Plan plan(const fastbev_plan_options& options) const { return {rig(), grid(), options}; }
  fastbev::View view(const fastbev_view_options& options) const { return {rig(), grid(), options}; }

  Shape feature_shape(int64_t batch, int64_t channels, const fastbev_plan_options& options) const;
  Shape bev_shape(int64_t batch, int64_t channels) const;
  Shape image_shape(size_t camera) const;
  Shape picture_shape() const { return {3, columns, rows}; }
};

constexpr fastbev_plan_options kSmallMaps{13, 19, FASTBEV_BILINEAR, FASTBEV_OVERLAP_MEAN};

// A pinhole with its principal point at the middle. Positive pitch looks down.
fastbev_camera posed_camera(const char* name, int32_t width, int32_t height, double focal,
                            const std::array<double, 3>& position, double yaw_deg,
                            double pitch_deg);

// Sees the ground point (x, y) at pixel (u0 + scale x, v0 - scale y).
fastbev_camera overhead_camera(int32_t width, int32_t height, double u0, double v0, double scale);

// Cameras "front", "left" and "right" (a fisheye), of three sizes. Some cells are seen by none,
// some by one, two and all three. The extent is about the same for any rows and columns.
Scene street(int32_t rows = 23, int32_t columns = 37, std::vector<double> heights = {0, 0.7});

// The same three cameras over a finer grid of the ground alone.
inline Scene street_picture() { return street(75, 131, {0}); }

// One array for each camera, and their descriptions as (H, W, 3).
struct Frames {
  Frames(const Scene& scene, const std::vector<Values>& pixels, Layout layout = kChannelsLast);
  std::vector<Array> arrays;
  std::vector<fastbev_tensor> images;
};

std::vector<Values> random_images(const Scene& scene, uint32_t seed);
Values render(const Scene& scene, const fastbev::View& view,
              const std::vector<fastbev_tensor>& images, Layout layout = kChannelsLast);

}  // namespace test
