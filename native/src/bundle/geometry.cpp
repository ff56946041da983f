#include "bundle/geometry.hpp"

#include <algorithm>
#include <cstring>

#include "core/error.hpp"
#include "fastbev_operators.h"

namespace fastbev::detail {
namespace {

constexpr double kFarthest = 1e6;  // metres

int32_t side(const Json& json) { return int32_t(json.whole(1, FASTBEV_MAX_SIDE)); }

fastbev_lens lens_of(const Json& json) {
  fastbev_lens lens{
      json["model"].choice({"pinhole", "fisheye", "unified", "double_sphere", "polynomial"}),
      json["fx"].number(),
      json["fy"].number(),
      json["cx"].number(),
      json["cy"].number(),
      {},
      0};
  double* next = lens.distortion;
  for (const Json& value : json["distortion"].items(0, std::size(lens.distortion))) {
    *next++ = value.number();
  }
  if (const Json* cone = json.find("fov_deg")) lens.fov_deg = cone->number();
  return lens;
}

fastbev_camera camera_of(const Json& json, const Archive& archive) {
  fastbev_camera camera{};
  camera.name = json["name"].text().c_str();
  for (const unsigned char letter : json["name"].text()) {
    if (letter < ' ' || letter == 0x7f) json["name"].refuse("has a control character");
  }
  camera.width = side(json["width"]);
  camera.height = side(json["height"]);
  camera.lens = lens_of(json["lens"]);
  json["ego_from_camera"].numbers(camera.ego_from_camera, 12);
  if (const Json* mirror = json.find("mirror")) {
    camera.mirror_x = mirror->items(2, 2)[0].boolean();
    camera.mirror_y = mirror->items(2, 2)[1].boolean();
  }
  if (const Json* padding = json.find("padding")) padding->numbers(camera.padding, 4);
  if (const Json* name = json.find("mask")) {
    const std::string_view mask = archive.entry(name->text());
    if (mask.size() != size_t(camera.width) * camera.height) {
      name->refuse("has %zu bytes, expected %d x %d", mask.size(), camera.width, camera.height);
    }
    camera.mask = reinterpret_cast<const uint8_t*>(mask.data());
  }
  return camera;
}

}  // namespace

OwnedGrid::OwnedGrid(const Json& json)
    : grid_{json["x0"].number(-kFarthest, kFarthest),
            json["y0"].number(-kFarthest, kFarthest),
            json["cell"].number(1e-6, kFarthest),
            side(json["rows"]),
            side(json["columns"]),
            nullptr,
            0} {
  if (const Json* heights = json.find("heights")) {
    for (const Json& height : heights->items(1, FASTBEV_MAX_LIVE_HEIGHTS)) {
      heights_.push_back(height.number(-kFarthest, kFarthest));
    }
  }
  require_grid(view());
}

OwnedRig::OwnedRig(const double (&footprint)[4]) {
  require_footprint(footprint);
  std::copy_n(footprint, 4, rig_.footprint);
}

OwnedRig::OwnedRig(const Json& json, const Archive& archive) {
  if (const Json* footprint = json.find("footprint")) footprint->numbers(rig_.footprint, 4);
  require_footprint(rig_.footprint);
  for (const Json& camera : json["cameras"].items(1, FASTBEV_MAX_CAMERAS)) {
    add(camera_of(camera, archive));
  }
}

void OwnedRig::add(const fastbev_camera& camera) {
  const Camera checked(camera, size());
  FASTBEV_REQUIRE(!checked.ground_only(), "%s is placed by a homography: a model needs its pose",
                  checked.label().c_str());
  const auto kept = [&](const void* data, size_t size) {
    const auto* bytes = static_cast<const char*>(data);
    return storage_.emplace_back(bytes, bytes + size).data();
  };
  const std::string name = camera.name != nullptr ? camera.name : std::to_string(size());
  for (const fastbev_camera& earlier : cameras_) {
    FASTBEV_REQUIRE(name != earlier.name, "two cameras are named %s", name.c_str());
  }
  fastbev_camera copy = camera;
  copy.name = kept(name.c_str(), name.size() + 1);
  if (camera.mask != nullptr) {
    copy.mask = reinterpret_cast<uint8_t*>(kept(camera.mask, size_t(camera.width) * camera.height));
  }
  cameras_.push_back(copy);
  rig_.cameras = cameras_.data();
  rig_.camera_count = int32_t(cameras_.size());
}

}  // namespace fastbev::detail
