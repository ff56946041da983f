#include "scene.hpp"

#include <cmath>

namespace test {
namespace {

fastbev_camera unplaced_camera(int32_t width, int32_t height, double focal, double cx, double cy) {
  fastbev_camera camera{};
  camera.width = width;
  camera.height = height;
  camera.lens.fx = camera.lens.fy = focal;
  camera.lens.cx = cx;
  camera.lens.cy = cy;
  return camera;
}

}  // namespace

fastbev_rig Scene::rig() const {
  return {cameras.data(),
          static_cast<int32_t>(cameras.size()),
          {footprint[0], footprint[1], footprint[2], footprint[3]}};
}

fastbev_grid Scene::grid() const {
  return {x0, y0, cell, rows, columns, heights.data(), static_cast<int32_t>(heights.size())};
}

Shape Scene::feature_shape(int64_t batch, int64_t channels,
                           const fastbev_plan_options& options) const {
  return {batch, rig().camera_count, channels, options.feature_height, options.feature_width};
}

Shape Scene::bev_shape(int64_t batch, int64_t channels) const {
  return {batch, grid().height_count * channels, rows, columns};
}

Shape Scene::image_shape(size_t camera) const {
  return {3, cameras[camera].height, cameras[camera].width};
}

fastbev_camera posed_camera(const char* name, int32_t width, int32_t height, double focal,
                            const std::array<double, 3>& position, double yaw_deg,
                            double pitch_deg) {
  fastbev_camera camera = unplaced_camera(width, height, focal, width / 2.0, height / 2.0);
  camera.name = name;
  const double yaw = yaw_deg * M_PI / 180, pitch = pitch_deg * M_PI / 180;
  const double cy = std::cos(yaw), sy = std::sin(yaw), cp = std::cos(pitch), sp = std::sin(pitch);
  const double right[] = {sy, -cy, 0}, down[] = {-sp * cy, -sp * sy, -cp};
  const double forward[] = {cp * cy, cp * sy, -sp};
  for (int axis = 0; axis < 3; ++axis) {
    const double row[] = {right[axis], down[axis], forward[axis], position[axis]};
    std::copy_n(row, 4, camera.ego_from_camera + 4 * axis);
  }
  return camera;
}

fastbev_camera overhead_camera(int32_t width, int32_t height, double u0, double v0, double scale) {
  fastbev_camera camera = unplaced_camera(width, height, scale, u0, v0);
  const double ego_from_camera[] = {1, 0, 0, 0, 0, -1, 0, 0, 0, 0, -1, 1};
  std::copy_n(ego_from_camera, 12, camera.ego_from_camera);
  return camera;
}

Scene street(int32_t rows, int32_t columns, std::vector<double> heights) {
  Scene scene;
  scene.cameras = {posed_camera("front", 161, 91, 83.7, {1.7, 0.1, 1.5}, 3, 17),
                   posed_camera("left", 127, 97, 55.3, {0.9, 0.8, 1.9}, 52, 28),
                   posed_camera("right", 101, 83, 36.1, {0.8, -0.9, 1.3}, -48, 33)};
  scene.cameras[0].lens.fy = 79.1;
  scene.cameras[2].lens.model = FASTBEV_LENS_FISHEYE;
  scene.footprint = {-1.03, 3.51, -0.93, 0.87};
  scene.x0 = -4.13;
  scene.y0 = -4.77;
  scene.cell = 17.9 / std::max(rows, columns);
  scene.rows = rows;
  scene.columns = columns;
  scene.heights = std::move(heights);
  return scene;
}

Frames::Frames(const Scene& scene, const std::vector<Values>& pixels, Layout layout) {
  for (size_t n = 0; n < pixels.size(); ++n) {
    arrays.emplace_back(FASTBEV_UINT8, scene.image_shape(n), layout, pixels[n]);
    images.push_back(arrays.back().image());
  }
}

std::vector<Values> random_images(const Scene& scene, uint32_t seed) {
  std::vector<Values> images;
  for (size_t n = 0; n < scene.cameras.size(); ++n) {
    images.push_back(random_values(FASTBEV_UINT8, scene.image_shape(n), seed++));
  }
  return images;
}

Values render(const Scene& scene, const fastbev::View& view,
              const std::vector<fastbev_tensor>& images, Layout layout) {
  const Array picture(FASTBEV_UINT8, scene.picture_shape(), layout);
  view.render(images, picture.image());
  return picture.values();
}

}  // namespace test
