// Two cameras' frames to one picture, on the CPU or on the CUDA device given as the argument.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fastbev.hpp>

// Level and 1.5 m up. A direction of 1 looks forward, and -1 back.
static fastbev_camera level_camera(const char* name, double direction) {
  fastbev_camera camera{};
  camera.name = name;
  camera.width = 1280;
  camera.height = 720;
  camera.lens = {FASTBEV_LENS_PINHOLE, 500, 500, 640, 360, {}, 0};
  const double pose[] = {0, 0, direction, 0, -direction, 0, 0, 0, 0, -1, 0, 1.5};
  std::memcpy(camera.ego_from_camera, pose, sizeof pose);
  return camera;
}

int main(int count, char** arguments) try {
  const int32_t device = count > 1 ? std::stoi(arguments[1]) : FASTBEV_HOST;
  const fastbev_camera cameras[] = {level_camera("front", 1), level_camera("rear", -1)};
  const fastbev_rig rig{cameras, 2, {}};
  const fastbev_grid grid{-10, -5, 0.05, 200, 400, nullptr, 0};
  fastbev::Runner runner(fastbev::View(rig, grid, {}), device);

  // For each frame: have the cameras write into input(), run, and read output().
  std::memset(runner.input(0).data, 200, 720 * 1280 * 3);
  std::memset(runner.input(1).data, 100, 720 * 1280 * 3);
  const fastbev::Timing timing = runner.run();

  const fastbev_tensor& picture = runner.output();
  const auto* pixels = static_cast<const uint8_t*>(picture.data);
  const int top = pixels[0], bottom = pixels[(picture.shape[0] - 1) * picture.strides[0]];
  std::printf("top %d, bottom %d; upload %.3f ms, kernel %.3f ms, download %.3f ms\n", top, bottom,
              timing.upload_ms, timing.kernel_ms, timing.download_ms);
  return top == 200 && bottom == 100 ? EXIT_SUCCESS : EXIT_FAILURE;  // forward is up
} catch (const std::exception& error) {
  (void)std::fprintf(stderr, "fastbev: %s\n", error.what());
  return EXIT_FAILURE;
}
