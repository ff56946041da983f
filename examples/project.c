/* One camera to a bird's-eye view in C99: by the two-call form, and by a plan.
 *
 * The camera is level, 1.5 m up and looks forward. Each pixel of its image holds its own row
 * number, so the result shows which row a cell was read from.
 */
#include <fastbev.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HEIGHT = 720, WIDTH = 1280, ROWS = 5, COLUMNS = 21 };

static float image[HEIGHT][WIDTH];
static float bev[ROWS][COLUMNS]; /* cells of 1 m, centred at x = -10 to 10 and y = -2 to 2 */

static void check(int status) {
  if (status != FASTBEV_OK) {
    (void)fprintf(stderr, "fastbev: %s\n", fastbev_last_error());
    exit(EXIT_FAILURE);
  }
}

static void project_by_matrix(void) {
  /* With x = column - 10 and y = row - 2: u = 640 - 500 y / x, and v = 360 + 500 * 1.5 / x. */
  const float pixel_from_cell[9] = {640, -500, -5400, 360, 0, -2850, 1, 0, -10};
  check(fastbev_init(pixel_from_cell));
  check(fastbev_project(&image[0][0], &bev[0][0], HEIGHT, WIDTH, 1, ROWS, COLUMNS, 1));
}

static void project_by_plan(void) {
  const fastbev_camera camera = {
      .name = "front",
      .width = WIDTH,
      .height = HEIGHT,
      .lens = {.model = FASTBEV_LENS_PINHOLE, .fx = 500, .fy = 500, .cx = 640, .cy = 360},
      .ego_from_camera = {0, 0, 1, 0, -1, 0, 0, 0, 0, -1, 0, 1.5},
  };
  const fastbev_rig rig = {.cameras = &camera, .camera_count = 1};
  const fastbev_grid grid = {.x0 = -10.5, .y0 = -2.5, .cell = 1, .rows = ROWS, .columns = COLUMNS};
  const fastbev_plan_options options = {.feature_height = HEIGHT, .feature_width = WIDTH};
  fastbev_plan* plan = NULL;
  check(fastbev_plan_build(&rig, &grid, &options, &plan));

  const fastbev_tensor input = {
      .data = image,
      .dtype = FASTBEV_FLOAT32,
      .device = FASTBEV_HOST,
      .rank = 5,
      .shape = {1, 1, 1, HEIGHT, WIDTH, 0},
      .strides = {HEIGHT * WIDTH, HEIGHT * WIDTH, HEIGHT * WIDTH, WIDTH, 1, 0},
  };
  const fastbev_tensor output = {
      .data = bev,
      .dtype = FASTBEV_FLOAT32,
      .device = FASTBEV_HOST,
      .rank = 4,
      .shape = {1, 1, ROWS, COLUMNS, 0, 0},
      .strides = {ROWS * COLUMNS, ROWS * COLUMNS, COLUMNS, 1, 0, 0},
  };
  check(fastbev_plan_project(plan, &input, &output, NULL)); /* once for each frame */
  fastbev_plan_destroy(plan);
}

/* The ground 10 m ahead is at row 360 + 500 * 1.5 / 10. The ground behind is unseen, so 0. */
static bool is_right(const char* method) {
  const float ahead = bev[2][COLUMNS - 1];
  const float behind = bev[2][0];
  (void)printf("%s: 10 m ahead reads row %.1f, 10 m behind is %.1f\n", method, ahead, behind);
  return (ahead > 434.99f) && (ahead < 435.01f) && (behind == 0.0f);
}

int main(void) {
  for (int row = 0; row < HEIGHT; ++row) {
    for (int column = 0; column < WIDTH; ++column) {
      image[row][column] = (float)row;
    }
  }
  project_by_matrix();
  const bool by_matrix = is_right("matrix");
  (void)memset(bev, 0, sizeof(bev));
  project_by_plan();
  const bool by_plan = is_right("plan");
  return (by_matrix && by_plan) ? EXIT_SUCCESS : EXIT_FAILURE;
}
