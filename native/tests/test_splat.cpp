// Depth-weighted pooling and its gradients against plain loops, from cells and from a plan.
#include <memory>

#include "support/linear.hpp"

using namespace test;

namespace {

struct Options {
  Shape shape{1, 3, 5, 4, 3};  // of the cells
  int32_t heights = 2, rows = 5, columns = 7;
  int64_t batch = 2;
  // The last cells stay empty, and some points have none.
  Values cells = sprinkled(random_indices(shape, heights * rows * columns * 3 / 4 + 1, 7), {-1.0});
  bool poisoned = false;
};

using PlanHandle = std::unique_ptr<fastbev_splat_plan, decltype(&fastbev_splat_plan_destroy)>;

PlanHandle plan_of(const Options& options) {
  const Array cells(FASTBEV_INT32, options.shape, kScattered, options.cells, FASTBEV_HOST);
  fastbev_splat_plan* plan = nullptr;
  REQUIRE_OK(fastbev_splat_plan_build(&cells.tensor(), options.heights, options.rows,
                                      options.columns, &plan));
  return {plan, fastbev_splat_plan_destroy};
}

Linear pooling(const Options& options, const Values& depth, int64_t channels) {
  const Shape& shape = options.shape;
  Linear linear({options.batch, shape[1], channels, shape[3], shape[4]}, 2,
                {options.batch, options.heights * channels, options.rows, options.columns}, 1);
  const size_t pixels = linear.from.step(), area = linear.to.step();
  for (size_t point = 0; point < depth.size(); ++point) {
    const double index = options.cells[point % options.cells.size()];
    if (index < 0 || index >= options.heights * area) continue;
    const size_t cell = static_cast<size_t>(index), map = point / pixels / shape[2];
    const size_t layer = map / shape[1] * options.heights + cell / area;
    linear.terms.push_back({map * channels * pixels + point % pixels,
                            layer * channels * area + cell % area, point, depth[point]});
  }
  return linear;
}

// Spoils one channel of two pixels, one depth that is used, and every depth that is not.
void poison(const Options& options, Values& features, Values& depth) {
  features.front() = NAN;
  features.back() = INFINITY;
  depth[depth.size() / 2 + 1] = NAN;
  for (size_t point = 0; point < depth.size(); ++point) {
    if (options.cells[point % options.cells.size()] < 0) depth[point] = NAN;
  }
}

void expect_right(const Options& options, const fastbev_splatting& splatting,
                  const Format& format) {
  Shape shape = options.shape;
  shape[0] = options.batch;
  Values weights = random_values(format.number_type(), shape, 3);
  Values input =
      random_values(format.dtype, {shape[0], shape[1], format.channels, shape[3], shape[4]}, 1);
  if (options.poisoned) poison(options, input, weights);
  const Linear linear = pooling(options, weights, format.channels);
  const Array depth = format.numbers(format.number_type(), shape, weights);
  const Array features = linear.from.array(format, false, input),
              bev = linear.to.array(format, false);
  run(format, {&bev}, [&](fastbev_workspace* workspace) {
    return fastbev_splat(&splatting, &features.tensor(), &depth.tensor(), &bev.tensor(),
                         splatting.plan ? nullptr : workspace, nullptr);
  });
  expect_sums(bev, linear.forward(input), kFloat32Sum);

  const Values gradient = linear.to.random(format.dtype);
  const Array bev_gradient = linear.to.array(format, false, gradient);
  const auto expect_gradients = [&](bool of_features, bool of_depth) {
    INFO(text("gradients of the features ", of_features, ", of depth ", of_depth));
    const Array by_features = linear.from.array(format, false);
    const Array by_depth = format.numbers(format.number_type(), shape);
    const fastbev_tensor left_out{};
    run(format, {&by_features, &by_depth}, [&](auto) {
      return fastbev_splat_backward(&splatting, &features.tensor(), &depth.tensor(),
                                    &bev_gradient.tensor(),
                                    of_features ? &by_features.tensor() : nullptr,
                                    of_depth ? &by_depth.tensor() : &left_out, nullptr);
    });
    if (of_features) expect_sums(by_features, linear.transposed(gradient), kFloat32Sum);
    if (of_depth)
      expect_sums(by_depth, linear.by_scale(input, gradient, weights.size()), kFloat32Sum);
  };
  expect_gradients(true, true);
  if (format.spacing != kPadded) return;
  expect_gradients(true, false);
  expect_gradients(false, true);
}

void expect_right_from_cells(const Options& options, const Formats& formats) {
  INFO(text("from cells"));
  for_each(formats, [&](const Format& format) {
    const Array cells = format.numbers(FASTBEV_INT32, options.shape, options.cells);
    expect_right(options, {nullptr, cells.tensor(), options.heights}, format);
  });
}

void expect_right_from_a_plan(const Options& options, const Formats& formats) {
  INFO(text("from a plan"));
  const PlanHandle plan = plan_of(options);
  for_each(formats,
           [&](const Format& format) { expect_right(options, {plan.get(), {}, 0}, format); });
}

void expect_right(const Options& options, const Formats& formats) {
  expect_right_from_cells(options, formats);
  expect_right_from_a_plan(options, formats);
}

// What a GPU gives to its matrix units.
Formats matrix_formats(std::initializer_list<int64_t> widths) {
  Formats formats;
  for (int64_t channels : widths) {
    for (int32_t dtype : kFloatTypes) formats.push_back({dtype, channels, kDense, true});
    formats.push_back({channels % 64 == 0 ? FASTBEV_BFLOAT16 : FASTBEV_FLOAT16, channels});
  }
  return formats;
}

// As from a camera: a column's rows share a cell, and so do pairs of depths.
Options along_rays() {
  Options options{{1, 2, 22, 19, 3}, 1, 6, 11, 1};
  for (size_t point = 0; point < options.cells.size(); ++point) {
    const size_t plane = point / (19 * 3), ray = plane / 22 * 2 + point % 3;
    if (options.cells[point] >= 0) options.cells[point] = ray * 11 + plane % 22 / 2;
  }
  return options;
}

}  // namespace

TEST_CASE("splat_cells_every_type_and_width") {
  expect_right_from_cells({}, every_type_and_width());
}

TEST_CASE("splat_plan_every_type_and_width") {
  expect_right_from_a_plan({}, every_type_and_width());
}

TEST_CASE("splat_plan_on_matrix_units") {
  expect_right_from_a_plan({}, matrix_formats({16, 32, 48, 64, 80, 96, 160}));
  expect_right_from_a_plan(along_rays(), matrix_formats({16, 32, 80}));
}

TEST_CASE("splat_every_spacing_and_either_gradient_alone") { expect_right({}, every_spacing()); }

TEST_CASE("splat_cells_of_each_sample") {
  expect_right_from_cells({{2, 3, 5, 4, 3}}, few_formats());
}

TEST_CASE("splat_a_nan_reaches_only_its_own_cells") {
  for (Options options : {Options{}, along_rays()}) {
    options.poisoned = true;
    expect_right(options, few_formats());
    expect_right_from_a_plan(options, matrix_formats({16, 32, 80}));
  }
}

TEST_CASE("splat_leaves_out_cells_that_are_out_of_range") {
  Options options;
  options.cells = sprinkled(options.cells, kWildIndices);
  options.cells[1] = options.heights * options.rows * options.columns;
  options.cells[2] = options.cells[1] - 1;
  expect_right(options, few_formats());
}

TEST_CASE("splat_no_point_on_the_grid_gives_zeros") {
  Options options;
  options.cells.assign(options.cells.size(), -1);
  expect_right(options, few_formats());
}

TEST_CASE("splat_axes_of_one") {
  expect_right({{1, 1, 1, 1, 1}, 1, 1, 1, 1, {0}}, few_formats());
  expect_right({{1, 2, 3, 5, 1}, 1, 7, 1}, few_formats());
  expect_right({{1, 2, 3, 1, 5}, 3, 1, 7}, few_formats());
}

// A plan's tiles number depths with a byte.
TEST_CASE("splat_more_depths_than_a_byte_holds") {
  for (int64_t depths : {255, 256, FASTBEV_MAX_DEPTHS}) {
    INFO(text(depths, " depths"));
    expect_right({{1, 1, depths, 2, 1}, 1, 5, 7, 1}, matrix_formats({32}));
  }
}

TEST_CASE("splat_long_lists_repeat_without_allocating") {
  Options options{{1, 2, 9, 17, 11}, 1, 3, 5, 1};
  for (size_t point = 0; point < options.cells.size(); ++point) {
    if (point % 5 != 0) options.cells[point] = 6;
  }
  expect_right(options, repeated_formats());
}

// The host marks where runs of rows start, 32 rows to a word.
TEST_CASE("splat_runs_down_tall_columns") {
  for (int64_t rows : {32, 33, 70}) {
    INFO(text(rows, " rows"));
    Options options{{1, 2, 2, rows, 5}, 1, 3, 5};
    for (size_t point = 0; point < options.cells.size(); ++point) {
      const size_t column = point % 5, line = point / 5;
      options.cells[point] = double((line / (1 + 12 * column) + column) % 14) - 1;
    }
    expect_right_from_cells(options, few_formats());
  }
}

TEST_CASE("splat_a_large_grid_of_few_points") {
  expect_right({{1, 3, 5, 4, 3}, 1, 35, 67, 1}, {{FASTBEV_FLOAT16, 32, kDense, true}});
}

TEST_CASE("splat_with_no_samples_or_no_channels") {
  expect_right({{1, 3, 5, 4, 3}, 2, 5, 7, 0}, {Format{}});
  expect_right({}, {{FASTBEV_FLOAT32, 0}});
}

TEST_CASE("splat_a_batch_larger_than_one_launch") {
  expect_right_from_cells({{kPastOneLaunch, 1, 1, 1, 1}, 1, 1, 2, kPastOneLaunch},
                          {{FASTBEV_FLOAT32, 1}});
}
