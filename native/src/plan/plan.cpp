#include "plan/plan.hpp"

#include "core/error.hpp"
#include "plan/format.hpp"
#include "plan/scene.hpp"

using namespace fastbev::detail;

namespace {

Table checked_table(Extent features, Extent grid, int32_t sampling) {
  require_map_extent(features);
  require_grid_extent(grid);
  FASTBEV_REQUIRE(sampling == FASTBEV_BILINEAR || sampling == FASTBEV_NEAREST,
                  "unknown sampling %d", sampling);
  return Table(features, grid, sampling == FASTBEV_BILINEAR);
}

}  // namespace

fastbev_plan::fastbev_plan(Extent features, Extent grid, int32_t sampling, int32_t overlap)
    : forward(checked_table(features, grid, sampling)), overlap(overlap) {}

namespace fastbev::detail {

std::unique_ptr<Plan> build_plan(const fastbev_rig* rig, const fastbev_grid* grid,
                                 const fastbev_plan_options& options) {
  const Scene scene(rig, grid, options.overlap);
  const Extent map{rig->camera_count, options.feature_height, options.feature_width};
  auto plan = std::make_unique<Plan>(map, scene.extent(), options.sampling, options.overlap);
  Table& table = plan->forward;
  table.fill([&](Pixel cell, std::vector<Sample>& samples) {
    Sightings sightings;
    scene.look(scene.centre(cell), sightings);
    for (const Sighting& s : sightings) {
      const Camera& camera = scene.cameras()[s.camera];
      const double x = (s.sight.u + 0.5) * map.columns / camera.width() - 0.5;
      const double y = (s.sight.v + 0.5) * map.rows / camera.height() - 0.5;
      samples.push_back(
          make_sample(table.packing, map, s.camera, x, y, table.bilinear, float(s.weight)));
    }
  });
  plan->fingerprint = scene.fingerprint();
  plan->checksum = checksum_of(*plan);
  return plan;
}

std::unique_ptr<Plan> build_homography_plan(const float* pixel_from_cell, Extent map, Extent grid) {
  auto plan = std::make_unique<Plan>(map, grid, FASTBEV_BILINEAR, FASTBEV_OVERLAP_FIRST);
  plan->forward.fill([&](Pixel cell, std::vector<Sample>& samples) {
    const auto row = [&](int i) {
      const float* h = pixel_from_cell + 3 * i;
      return double(h[0]) * cell.column + double(h[1]) * cell.row + h[2];
    };
    const double w = row(2);
    if (!(w > 0)) return;
    const double x = row(0) / w, y = row(1) / w;
    if (x >= -0.5 && x < map.columns - 0.5 && y >= -0.5 && y < map.rows - 0.5) {
      samples.push_back(make_sample(plan->forward.packing, map, 0, x, y, true, 1));
    }
  });
  return plan;
}

}  // namespace fastbev::detail
