// Frames, and where they come from.
#pragma once

#include <functional>

#include "cameras.hpp"
#include "fastbev_pipeline.hpp"
#include "poses.hpp"

namespace fastbev::app {

// Room for one image of each camera, pinned if the pipeline is on a GPU.
class Frame {
 public:
  Frame(const Cameras& cameras, int32_t device);

  uint8_t* pixels(size_t camera) const { return pixels_[camera]; }
  size_t bytes(size_t camera) const { return image_bytes(images_[camera]); }
  bool has(size_t camera) const { return images_[camera].data != nullptr; }
  void mark(size_t camera, bool filled) {
    images_[camera].data = filled ? pixels(camera) : nullptr;
  }
  fastbev_frame described() const;

  int64_t number = 0;
  Pose pose;

 private:
  std::vector<fastbev_image> images_;
  std::vector<uint8_t*> pixels_;
  std::vector<std::vector<uint8_t>> pageable_;
  std::vector<PinnedBuffer> pinned_;
};

class Source {
 public:
  virtual ~Source() = default;
  // False at the end, and once a stop is asked. `idle` is called before any wait.
  virtual bool next(Frame& frame, const std::function<void()>& idle) = 0;
  // The files that it reads.
  virtual Texts paths() const { return {}; }
};

const Options& source_options();

// The cameras' files, or else the reference frames; with `endless`, a standing vehicle's repeats of
// the first of those.
std::unique_ptr<Source> open_source(const Arguments& arguments, const Bundle& bundle,
                                    const Cameras& cameras, bool endless);

}  // namespace fastbev::app
