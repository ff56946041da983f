// An image is passed as the tuple of `fastbev.Image.described`, or as None for no frame.
#pragma once

#include <nanobind/stl/tuple.h>

#include "convert.hpp"
#include "fastbev_stages.h"

namespace nanobind::detail {
template <>
struct type_caster<fastbev_image> {
  NB_TYPE_CASTER(fastbev_image, const_name("tuple"))

  template <class CastFlags>
  bool from_python(handle source, CastFlags, cleanup_list*) noexcept {
    value = {};
    if (source.is_none()) return true;
    std::tuple<uintptr_t, uintptr_t, int64_t, int64_t, int, int, int, int, int, int> fields;
    if (!try_cast(source, fields)) return false;
    value = std::apply(
        [](uintptr_t data, uintptr_t chroma, auto... rest) {
          return fastbev_image{pointer(data), pointer(chroma), rest...};
        },
        fields);
    return true;
  }
};
}  // namespace nanobind::detail
