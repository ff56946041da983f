// Deformable sampling and its gradients against plain loops.
#include <algorithm>

#include "support/linear.hpp"

using namespace test;

namespace {

using Sizes = std::vector<std::pair<int32_t, int32_t>>;

struct Options {
  int64_t anchors = 0, points = 4;
  Sizes levels = {{3, 5}, {2, 2}};
  int64_t queries = 7, heads = 2, batch = 2, cameras = anchors > 0 ? 3 : 1;
  bool wild = false;
};

struct Deformation {
  Deformation(const Options& options, const Format& format)
      : shape{options.batch, options.queries, options.heads, int64_t(options.levels.size()),
              options.points},
        pairs{shape[0], shape[1], shape[2], shape[3], shape[4], 2} {
    for (const auto& [height, width] : options.levels) {
      levels.push_back({height, width, pixels});
      pixels += height * width;
    }
    const auto add = [&](fastbev_tensor& tensor, int32_t dtype, const Shape& size,
                         const Values& values) {
      tensor = arrays.emplace_back(format.numbers(dtype, size, values)).tensor();
      return arrays.back().values();
    };
    const auto add_coordinates = [&](fastbev_tensor& tensor, const Shape& size, double low,
                                     double high) {
      const Values values = random_coordinates(size, low, high, 3 + arrays.size());
      return add(tensor, format.number_type(), size,
                 options.wild ? sprinkled(values, kWildCoordinates) : values);
    };
    tensors.levels = levels.data();
    tensors.level_count = int32_t(levels.size());
    weights = add(tensors.weights, format.number_type(), shape,
                  random_values(format.number_type(), shape, 3));
    locations = add_coordinates(tensors.locations, pairs, options.anchors ? -1.5 : -0.3, 1.3);
    if (options.anchors == 0) return;
    const Shape views{options.batch, options.cameras, options.queries};
    anchors = add_coordinates(tensors.anchors, {views[0], views[1], views[2], options.anchors, 2},
                              -0.1, 1.1);
    // The first query has no camera and the second has all. Any byte but 0 is true.
    seen = random_indices(views, 2, 9);
    for (size_t i = 0; i < seen.size(); ++i) {
      const size_t query = i % options.queries;
      seen[i] = query < 2 ? query : seen[i] * (1 + i % 255);
    }
    add(tensors.seen, FASTBEV_UINT8, views, seen);
  }

  Shape shape, pairs;
  std::vector<fastbev_level> levels;
  int32_t pixels = 0;
  Values locations, weights, anchors, seen;
  std::vector<Array> arrays;
  fastbev_deformation tensors{};
};

Linear sampling(const Options& options, const Deformation& given, int64_t channels) {
  const int64_t heads = options.heads, queries = options.queries, cameras = options.cameras;
  Linear linear({options.batch, cameras, given.pixels, heads, channels}, 4,
                {options.batch, queries, heads, channels}, 3);
  for (size_t point = 0; point < given.weights.size(); ++point) {
    const size_t line = point / options.points, row = line / given.levels.size();
    const size_t head = row % heads, query = row / heads % queries, b = row / heads / queries;
    const fastbev_level level = given.levels[line % given.levels.size()];
    std::vector<size_t> maps;
    for (size_t map = b * cameras; map < (b + 1) * cameras; ++map) {
      if (options.anchors == 0 || given.seen[map * queries + query] != 0) maps.push_back(map);
    }
    const double scale_x = options.anchors ? 1 : level.width,
                 scale_y = options.anchors ? 1 : level.height;
    for (size_t map : maps) {
      double x = given.locations[2 * point] * scale_x - 0.5;
      double y = given.locations[2 * point + 1] * scale_y - 0.5;
      if (options.anchors > 0) {
        const size_t anchor =
            (map * queries + query) * options.anchors + point % options.points % options.anchors;
        x += given.anchors[2 * anchor] * level.width;
        y += given.anchors[2 * anchor + 1] * level.height;
      }
      for (Corner corner : bilinear_corners(x, y, level.height, level.width, Edge::kZeros)) {
        corner.weight /= maps.size();
        corner.by_x *= scale_x / maps.size();
        corner.by_y *= scale_y / maps.size();
        linear.terms.push_back(
            {((map * given.pixels + level.start + corner.pixel) * heads + head) * channels,
             row * channels, point, given.weights[point], corner});
      }
    }
  }
  return linear;
}

void expect_right(const Options& options, const Formats& formats) {
  INFO(text(options.anchors, " anchors, ", options.levels.size(), " levels, ", options.points,
            " points"));
  for_each(formats, [&](const Format& format) {
    const Deformation given(options, format);
    const Linear linear = sampling(options, given, format.channels);
    linear.expect_forward(format, [&](auto values, auto output, auto) {
      return fastbev_deform(&given.tensors, values, output, nullptr);
    });
    linear.expect_transposed(format, [&](auto output, auto values, auto workspace) {
      return fastbev_deform_backward(&given.tensors, output, values, workspace, nullptr);
    });

    INFO(text("the points' gradients"));
    const Values input = linear.from.random(format.dtype),
                 gradient = linear.to.random(format.dtype);
    const Array values = linear.from.array(format, false, input);
    const Array output = linear.to.array(format, false, gradient);
    const Array locations = format.numbers(format.number_type(), given.pairs);
    const Array weights = format.numbers(format.number_type(), given.shape);
    run(format, {&locations, &weights}, [&](auto) {
      return fastbev_deform_points_backward(&given.tensors, &values.tensor(), &output.tensor(),
                                            &locations.tensor(), &weights.tensor(), nullptr);
    });
    expect_sums(locations, linear.by_position(input, gradient, given.weights.size()), kFloat32Sum);
    expect_sums(weights, linear.by_scale(input, gradient, given.weights.size()), kFloat32Sum);
  });
}

}  // namespace

TEST_CASE("deform_every_type_and_width") { expect_right({}, every_type_and_width()); }

TEST_CASE("deform_anchored_every_type_and_width") { expect_right({4}, every_type_and_width()); }

TEST_CASE("deform_every_spacing") {
  for (int64_t anchors : {0, 2}) expect_right({anchors}, every_spacing());
}

TEST_CASE("deform_every_count_of_levels_and_points") {
  const Sizes pyramid = {{5, 7}, {3, 4}, {2, 2}, {1, 2}};
  for (int64_t anchors : {0, 4}) {
    for (int levels : {1, 3, 4}) {
      for (int64_t points : {1, 3, 4, 8}) {
        expect_right({anchors, points, {pyramid.begin(), pyramid.begin() + levels}, 5, 3},
                     few_formats());
      }
    }
  }
}

TEST_CASE("deform_one_point_of_every_type_and_width") {
  for (int64_t anchors : {0, 1}) {
    Options options{anchors, 1, {{5, 7}}};
    expect_right(options, every_type_and_width());
    options.wild = true;
    expect_right(options, few_formats());
  }
}

TEST_CASE("deform_anchors_that_do_not_divide_the_points") {
  for (int64_t anchors : {1, 3}) expect_right({anchors, 8}, few_formats());
}

TEST_CASE("deform_levels_one_pixel_wide") {
  for (int64_t anchors : {0, 2})
    expect_right({anchors, 4, {{1, 5}, {4, 1}, {1, 1}}}, few_formats());
}

TEST_CASE("deform_the_most_levels_and_cameras") {
  expect_right({0, 5, Sizes(FASTBEV_MAX_LEVELS, {2, 3})}, few_formats());
  expect_right({2, 3, {{2, 3}}, 3, 1, 1, FASTBEV_MAX_CAMERAS}, few_formats());
}

TEST_CASE("deform_eight_heads_as_in_bevformer") {
  expect_right({4, 8, {{5, 7}, {3, 4}, {2, 2}, {1, 2}}, 9, 8, 1, 6},
               {{FASTBEV_FLOAT32, 32}, {FASTBEV_FLOAT16, 32, kDense, true}});
}

TEST_CASE("deform_wild_locations_and_anchors") {
  for (int64_t anchors : {0, 4}) {
    Options options{anchors};
    options.wild = true;
    expect_right(options, few_formats());
  }
}

TEST_CASE("deform_long_lists_repeat_without_allocating") {
  for (int64_t anchors : {0, 4})
    expect_right({anchors, 8, {{2, 2}}, 301, 1, 1}, repeated_formats());
}

// A GPU's blocks sort their queries if there are several hundred for each multiprocessor.
TEST_CASE("lengthy_deform_many_queries_of_several_heads") {
  expect_right({0, 1, {{40, 50}}, 18'001, 3, 2}, {{FASTBEV_FLOAT16, 8, kDense, true}});
  expect_right({1, 1, {{9, 11}}, 41'003, 2, 1, 2}, {{FASTBEV_FLOAT32, 1}});
}

TEST_CASE("deform_entries_of_several_runs") {
  expect_right({1, 3, {{6, 19}}, 1'500, 1, 1, 2}, {{FASTBEV_FLOAT16, 32, kDense, true}});
}

// The CPU reorders them in blocks, and this fills the largest for two threads.
HOST_TEST_CASE("lengthy_deform_very_many_queries") {
  expect_right({0, 1, {{40, 50}}, 163'840, 1, 1}, {{FASTBEV_FLOAT32, 1}});
  expect_right({1, 1, {{9, 11}}, 4'099, 1, 1, 11}, {{FASTBEV_FLOAT32, 1}});
}

// A GPU spreads 32 channels down strips of pixels, in pieces, and shares crowded ones among warps.
TEST_CASE("deform_tall_sparse_and_crowded_levels") {
  Formats formats{
      {FASTBEV_FLOAT32, 32}, {FASTBEV_BFLOAT16, 64}, {FASTBEV_FLOAT16, 32, kDense, true}};
  formats.back().repeats = true;
  expect_right({0, 5, {{35, 17}, {9, 16}, {4, 9}, {2, 3}}, 420, 1, 1}, formats);
}

TEST_CASE("deform_a_nan_reaches_only_its_own_taps_and_channel") {
  const Options options{0, 3, {{7, 11}, {2, 3}}, 40, 2, 1};
  for (const int32_t dtype : kFloatTypes) {
    const Format format{dtype, 32};
    const Deformation given(options, format);
    const Linear linear = sampling(options, given, format.channels);
    // A tap with no share may count or not, so its pixel and its query stay finite. Those of points
    // that hang over an edge lie next to it.
    Values values = linear.from.random(dtype), gradient = linear.to.random(dtype);
    const auto spoil = [&](Values& data, size_t Term::* side, std::vector<size_t> places) {
      for (size_t i = 0; i < 2 * places.size(); ++i) {
        const size_t row = (places[i / 2] * options.heads + i % 2) * format.channels;
        if (std::none_of(linear.terms.begin(), linear.terms.end(), [&](const Term& term) {
              return term.*side == row && term.corner.weight == 0;
            }))
          data[row + 3 * i] = i % 3 == 0 ? NAN : INFINITY;
      }
      REQUIRE(std::any_of(data.begin(), data.end(), [](double x) { return !std::isfinite(x); }));
    };
    spoil(values, &Term::from, {0, 25, 38, 51});
    spoil(gradient, &Term::to, {0, 7, 12, 19, 33});
    const Array from = linear.from.array(format, false, values),
                to = linear.to.array(format, false);
    REQUIRE_OK(fastbev_deform(&given.tensors, &from.tensor(), &to.tensor(), nullptr));
    expect_sums(to, linear.forward(values), kFloat32Sum);
    const Array given_gradient = linear.to.array(format, false, gradient),
                result = linear.from.array(format, false);
    run(format, {&result}, [&](fastbev_workspace* workspace) {
      return fastbev_deform_backward(&given.tensors, &given_gradient.tensor(), &result.tensor(),
                                     workspace, nullptr);
    });
    expect_sums(result, linear.transposed(gradient), kFloat32Sum);
  }
}

TEST_CASE("deform_a_large_map_at_few_points") {
  expect_right({0, 3, {{37, 41}, {19, 21}}, 5, 2, 1}, {{FASTBEV_FLOAT16, 8}});
}

TEST_CASE("deform_with_an_empty_axis_gives_zeros_or_nothing") {
  for (int64_t anchors : {0, 2}) {
    for (int64_t Options::* axis :
         {&Options::points, &Options::queries, &Options::heads, &Options::batch}) {
      Options options{anchors};
      options.*axis = 0;
      expect_right(options, {Format{}});
    }
    expect_right({anchors}, {{FASTBEV_FLOAT32, 0}});
  }
}
