// A Python Rig and Grid as the C ABI's structs, with the storage that those point into.
#pragma once

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <deque>

#include "convert.hpp"

class Cameras {
 public:
  // Quoted names suit messages. A pipeline needs them plain, since it matches cameras by name.
  explicit Cameras(nb::handle python_rig, bool quoted = false) {
    for (const nb::handle camera : python_rig) cameras_.push_back(camera_of(camera, quoted));
    rig.cameras = cameras_.data();
    rig.camera_count = int32_t(cameras_.size());
    if (const nb::object footprint = python_rig.attr("footprint"); !footprint.is_none()) {
      copy(footprint.attr("x") + footprint.attr("y"), rig.footprint);
    }
  }

  fastbev_rig rig{};

 private:
  using Mask = nb::ndarray<const bool, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

  template <size_t N>
  static void copy(nb::handle from, double (&to)[N]) {
    const auto values = nb::cast<std::vector<double>>(from);
    std::copy_n(values.begin(), std::min(values.size(), N), to);
  }

  static fastbev_lens lens_of(nb::handle from) {
    const auto number = [&](const char* name) { return nb::cast<double>(from.attr(name)); };
    // In the enum's order.
    const std::vector<std::string> models = {"pinhole", "fisheye", "unified", "double_sphere",
                                             "polynomial"};
    const auto model =
        std::find(models.begin(), models.end(), nb::cast<std::string>(from.attr("model")));
    fastbev_lens lens{int32_t(model - models.begin()),
                      number("fx"),
                      number("fy"),
                      number("cx"),
                      number("cy"),
                      {},
                      from.attr("fov_deg").is_none() ? 0 : number("fov_deg")};
    copy(from.attr("parameters"), lens.distortion);
    return lens;
  }

  fastbev_camera camera_of(nb::handle from, bool quoted) {
    fastbev_camera camera{};
    const nb::object name = from.attr("name");
    camera.name = names_.emplace_back((quoted ? nb::repr(name) : nb::str(name)).c_str()).c_str();
    camera.width = nb::cast<int32_t>(from.attr("width"));
    camera.height = nb::cast<int32_t>(from.attr("height"));
    camera.lens = lens_of(from.attr("lens"));
    if (from.attr("ego_from_camera").is_none()) {
      camera.placement = FASTBEV_PLACED_BY_HOMOGRAPHY;
      copy(from.attr("ray_from_ground").attr("ravel")().attr("tolist")(), camera.ray_from_ground);
    } else {
      copy(from.attr("ego_from_camera").attr("ravel")().attr("tolist")(), camera.ego_from_camera);
    }
    camera.mirror_x = nb::cast<bool>(from.attr("mirror")[0]);
    camera.mirror_y = nb::cast<bool>(from.attr("mirror")[1]);
    copy(from.attr("padding"), camera.padding);
    if (!from.attr("mask").is_none()) {
      masks_.push_back(nb::cast<Mask>(from.attr("mask")));
      camera.mask = reinterpret_cast<const uint8_t*>(masks_.back().data());
    }
    return camera;
  }

  std::vector<fastbev_camera> cameras_;
  std::deque<std::string> names_;
  std::vector<Mask> masks_;
};

class Scene : public Cameras {
 public:
  Scene(nb::handle python_rig, nb::handle python_grid) : Cameras(python_rig, true) {
    heights_ = nb::cast<std::vector<double>>(python_grid.attr("heights"));
    const nb::object shape = python_grid.attr("shape");
    grid = {nb::cast<double>(python_grid.attr("x")[0]),
            nb::cast<double>(python_grid.attr("y")[0]),
            nb::cast<double>(python_grid.attr("cell")),
            nb::cast<int32_t>(shape[1]),
            nb::cast<int32_t>(shape[2]),
            heights_.data(),
            int32_t(heights_.size())};
  }

  fastbev_grid grid{};

 private:
  std::vector<double> heights_;
};
