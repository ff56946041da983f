// Owning C++17 wrappers over fastbev.h, which documents the behaviour. Failures throw
// fastbev::Error. No CUDA header is needed.
#ifndef FASTBEV_HPP
#define FASTBEV_HPP

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "fastbev.h"

namespace fastbev {
// Keeps these symbols apart from the library's own when it is linked statically.
inline namespace abi1 {

class Error : public std::runtime_error {
 public:
  Error(fastbev_status status, const std::string& reason)
      : std::runtime_error(reason), status_(status) {}
  fastbev_status status() const noexcept { return status_; }

 private:
  fastbev_status status_;
};

inline void check(fastbev_status status) {
  if (status != FASTBEV_OK) throw Error(status, fastbev_last_error());
}

// ---- Describing memory. A shape ends in (C, H, W) however the memory is ordered. ---------------

using Shape = std::initializer_list<int64_t>;

inline int64_t element_bytes(int32_t dtype) {
  return dtype == FASTBEV_FLOAT32 || dtype == FASTBEV_INT32 ? 4 : dtype == FASTBEV_UINT8 ? 1 : 2;
}

// Planar, with rows pitch_bytes apart. A pitch of 0 leaves no gap.
inline fastbev_tensor pitched(const void* data, int32_t dtype, int32_t device, Shape shape,
                              int64_t pitch_bytes) {
  const auto rank = static_cast<int32_t>(shape.size());
  if (rank < 3 || rank > FASTBEV_MAX_RANK) {
    throw Error(FASTBEV_INVALID_ARGUMENT, "a shape has 3 to 6 axes, got " + std::to_string(rank));
  }
  if (pitch_bytes % element_bytes(dtype) != 0) {
    throw Error(FASTBEV_INVALID_ARGUMENT, "a pitch must be a whole number of elements");
  }
  fastbev_tensor tensor{const_cast<void*>(data), dtype, device, rank, {}, {}};
  int64_t stride = 1;
  for (int32_t axis = rank - 1; axis >= 0; --axis) {
    if (axis == rank - 2 && pitch_bytes != 0) stride = pitch_bytes / element_bytes(dtype);
    tensor.shape[axis] = shape.begin()[axis];
    tensor.strides[axis] = stride;
    if (__builtin_mul_overflow(stride, tensor.shape[axis], &stride)) {
      throw Error(FASTBEV_INVALID_ARGUMENT, "the shape is too large to address");
    }
  }
  return tensor;
}

inline fastbev_tensor planar(const void* data, int32_t dtype, int32_t device, Shape shape) {
  return pitched(data, dtype, device, shape, 0);
}

inline fastbev_tensor channels_last(const void* data, int32_t dtype, int32_t device, Shape shape) {
  fastbev_tensor tensor = planar(data, dtype, device, shape);
  const int32_t channel = tensor.rank - 3, row = channel + 1, column = channel + 2;
  tensor.strides[channel] = 1;
  tensor.strides[column] = tensor.shape[channel];
  tensor.strides[row] = tensor.shape[channel] * tensor.shape[column];
  return tensor;
}

// An (H, W, 3) uint8 image or picture, with rows pitch_bytes apart. A pitch of 0 leaves no gap.
inline fastbev_tensor image(const void* data, int32_t device, int64_t height, int64_t width,
                            int64_t pitch_bytes = 0) {
  fastbev_tensor tensor = planar(data, FASTBEV_UINT8, device, {height, width, 3});
  if (pitch_bytes != 0) tensor.strides[0] = pitch_bytes;
  return tensor;
}

// ---- Handles, all move-only --------------------------------------------------------------------

namespace detail {

template <class T, void (*Destroy)(T*)>
class Handle {
 public:
  T* get() const noexcept { return owned_.get(); }

 protected:
  template <class Create, class... Arguments>
  void create(Create function, Arguments... arguments) {
    T* created = nullptr;
    check(function(arguments..., &created));
    owned_.reset(created);
  }

 private:
  struct Deleter {
    void operator()(T* handle) const noexcept { Destroy(handle); }
  };
  std::unique_ptr<T, Deleter> owned_;
};

template <bool Pinned>
class Buffer : public Handle<void, fastbev_cuda_free> {
 public:
  Buffer() = default;
  Buffer(int32_t device, size_t size) : size_(size) {
    create(fastbev_cuda_allocate, device, size, int32_t{Pinned});
  }
  size_t size() const noexcept { return get() ? size_ : 0; }

 private:
  size_t size_ = 0;
};

}  // namespace detail

using DeviceBuffer = detail::Buffer<false>;
using PinnedBuffer = detail::Buffer<true>;

class Stream : public detail::Handle<void, fastbev_stream_destroy> {
 public:
  explicit Stream(int32_t device) : device_(device) { create(fastbev_stream_create, device); }
  int32_t device() const noexcept { return device_; }
  void copy(void* to, const void* from, size_t size) const {
    check(fastbev_cuda_copy(device_, to, from, size, get()));
  }
  void synchronize() const { check(fastbev_stream_synchronize(device_, get())); }

 private:
  int32_t device_;
};

class Event : public detail::Handle<void, fastbev_event_destroy> {
 public:
  explicit Event(int32_t device) { create(fastbev_event_create, device); }
  void record(const Stream& stream) {
    check(fastbev_event_record(stream.device(), get(), stream.get()));
  }
  // Waits for this event.
  float milliseconds_since(const Event& start) const {
    float milliseconds = 0;
    check(fastbev_event_elapsed(start.get(), get(), &milliseconds));
    return milliseconds;
  }
};

class Plan : public detail::Handle<fastbev_plan, fastbev_plan_destroy> {
 public:
  Plan(const fastbev_rig& rig, const fastbev_grid& grid, const fastbev_plan_options& options) {
    create(fastbev_plan_build, &rig, &grid, &options);
  }
  static Plan load(const std::string& path) {
    Plan plan;
    plan.create(fastbev_plan_load, path.c_str());
    return plan;
  }
  static Plan from_bytes(const void* bytes, size_t size) {
    Plan plan;
    plan.create(fastbev_plan_from_bytes, bytes, size);
    return plan;
  }

  void save(const std::string& path) const { check(fastbev_plan_save(get(), path.c_str())); }
  std::vector<uint8_t> to_bytes() const {
    std::vector<uint8_t> bytes(info().stored_bytes);
    check(fastbev_plan_to_bytes(get(), bytes.data(), bytes.size()));
    return bytes;
  }
  fastbev_plan_info info() const {
    fastbev_plan_info described{};
    check(fastbev_plan_describe(get(), &described));
    return described;
  }
  // (Z, Y, X)
  std::vector<uint8_t> seen() const {
    const fastbev_plan_info sizes = info();
    std::vector<uint8_t> cells(static_cast<size_t>(sizes.heights * sizes.rows * sizes.columns));
    check(fastbev_plan_seen(get(), cells.data(), cells.size()));
    return cells;
  }

  void project(const fastbev_tensor& features, const fastbev_tensor& bev,
               fastbev_stream stream = nullptr) const {
    check(fastbev_plan_project(get(), &features, &bev, stream));
  }
  void project_backward(const fastbev_tensor& bev_gradient, const fastbev_tensor& feature_gradient,
                        fastbev_stream stream = nullptr) const {
    check(fastbev_plan_project_backward(get(), &bev_gradient, &feature_gradient, stream));
  }

 private:
  Plan() = default;
};

// As a set of cameras, in which bit n stands for camera n.
constexpr uint64_t kAllCameras = ~uint64_t{0};

class View : public detail::Handle<fastbev_view, fastbev_view_destroy> {
 public:
  struct Size {
    int32_t height, width;
  };

  View(const fastbev_rig& rig, const fastbev_grid& grid, const fastbev_view_options& options)
      : picture_size_{grid.columns, grid.rows} {
    create(fastbev_view_build, &rig, &grid, &options);
    for (int32_t n = 0; n < rig.camera_count; ++n) {
      image_sizes_.push_back({rig.cameras[n].height, rig.cameras[n].width});
    }
  }

  const std::vector<Size>& image_sizes() const noexcept { return image_sizes_; }
  Size picture_size() const noexcept { return picture_size_; }
  // (height, width) of the picture
  std::vector<uint8_t> seen(uint64_t cameras = kAllCameras) const {
    std::vector<uint8_t> pixels(static_cast<size_t>(picture_size_.height * picture_size_.width));
    check(fastbev_view_seen(get(), cameras, pixels.data(), pixels.size()));
    return pixels;
  }
  void render(const std::vector<fastbev_tensor>& images, const fastbev_tensor& picture,
              fastbev_stream stream = nullptr) const {
    const auto count = static_cast<int32_t>(images.size());
    check(fastbev_view_render(get(), images.data(), count, &picture, stream));
  }

 private:
  std::vector<Size> image_sizes_;
  Size picture_size_;
};

// ---- Host frames in, host result out -----------------------------------------------------------

struct FeatureFormat {
  int32_t dtype = FASTBEV_FLOAT32;
  int64_t channels = 1;
  int64_t batch = 1;
  bool channels_last = false;
};

struct Timing {
  float upload_ms = 0, kernel_ms = 0, download_ms = 0;
};

// Fill input(), call run(), read output(). Owns its plan or view, a stream, events, and pinned and
// device buffers, and allocates nothing after the first run. With FASTBEV_HOST as the device it
// runs on the CPU and copies nothing. One thread at a time.
class Runner {
 public:
  Runner(Plan plan, const FeatureFormat& format, int32_t device) : plan_(std::move(plan)) {
    const fastbev_plan_info sizes = plan_->info();
    if (format.batch < 1 || format.channels < 1) {
      throw Error(FASTBEV_INVALID_ARGUMENT, "batch and channels must be positive");
    }
    if (device != FASTBEV_HOST) cuda_.emplace(device);
    const auto describe = format.channels_last ? channels_last : planar;
    inputs_.push_back(stage(describe(nullptr, format.dtype, FASTBEV_HOST,
                                     {format.batch, sizes.cameras, format.channels,
                                      sizes.options.feature_height, sizes.options.feature_width})));
    output_ =
        stage(describe(nullptr, format.dtype, FASTBEV_HOST,
                       {format.batch, sizes.heights * format.channels, sizes.rows, sizes.columns}));
    operands_.resize(1);
  }

  Runner(View view, int32_t device) : view_(std::move(view)) {
    if (device != FASTBEV_HOST) cuda_.emplace(device);
    for (const View::Size& size : view_->image_sizes()) {
      inputs_.push_back(stage(image(nullptr, FASTBEV_HOST, size.height, size.width)));
    }
    const View::Size size = view_->picture_size();
    output_ = stage(image(nullptr, FASTBEV_HOST, size.height, size.width));
    operands_.resize(inputs_.size());
  }

  // Host memory with no gaps: a plan's features, or the image of one of a view's cameras.
  const fastbev_tensor& input(size_t camera = 0) const { return inputs_.at(camera).host; }
  const fastbev_tensor& output() const noexcept { return output_.host; }

  // Returns when output() is ready. A view treats cameras that are not in the set as dropped.
  Timing run(uint64_t cameras = kAllCameras) {
    if (plan_ && cameras != kAllCameras) {
      throw Error(FASTBEV_INVALID_ARGUMENT, "only a view can drop cameras");
    }
    for (size_t n = 0; n < inputs_.size(); ++n) {
      operands_[n] = inputs_[n].operand;
      if (!(cameras >> n & 1)) operands_[n].data = nullptr;
    }
    return cuda_ ? run_on_device(*cuda_) : run_on_host();
  }

 private:
  struct Cuda {
    explicit Cuda(int32_t device)
        : stream(device), started(device), uploaded(device), computed(device), finished(device) {}
    Stream stream;
    Event started, uploaded, computed, finished;
  };

  struct Staged {
    fastbev_tensor host{}, operand{};  // the caller's side and the kernel's; the same on the CPU
    std::vector<uint8_t> pageable;
    PinnedBuffer pinned;
    DeviceBuffer resident;
  };

  Staged stage(const fastbev_tensor& dense) const {
    const auto size = static_cast<size_t>(dense.shape[0] * dense.strides[0]) *
                      static_cast<size_t>(element_bytes(dense.dtype));
    Staged staged;
    staged.host = staged.operand = dense;
    if (cuda_) {
      staged.operand.device = cuda_->stream.device();
      staged.pinned = PinnedBuffer(staged.operand.device, size);
      staged.resident = DeviceBuffer(staged.operand.device, size);
      staged.host.data = staged.pinned.get();
      staged.operand.data = staged.resident.get();
      std::fill_n(static_cast<uint8_t*>(staged.host.data), size, uint8_t{0});
    } else {
      staged.pageable.resize(size);
      staged.host.data = staged.operand.data = staged.pageable.data();
    }
    return staged;
  }

  void launch(fastbev_stream stream) const {
    if (plan_) plan_->project(operands_[0], output_.operand, stream);
    if (view_) view_->render(operands_, output_.operand, stream);
  }

  Timing run_on_host() const {
    const auto start = std::chrono::steady_clock::now();
    launch(nullptr);
    const std::chrono::duration<float, std::milli> spent = std::chrono::steady_clock::now() - start;
    return {0, spent.count(), 0};
  }

  Timing run_on_device(Cuda& cuda) const {
    cuda.started.record(cuda.stream);
    for (size_t n = 0; n < inputs_.size(); ++n) {
      const PinnedBuffer& frame = inputs_[n].pinned;
      if (operands_[n].data) cuda.stream.copy(operands_[n].data, frame.get(), frame.size());
    }
    cuda.uploaded.record(cuda.stream);
    launch(cuda.stream.get());
    cuda.computed.record(cuda.stream);
    cuda.stream.copy(output_.pinned.get(), output_.resident.get(), output_.pinned.size());
    cuda.finished.record(cuda.stream);
    return {cuda.uploaded.milliseconds_since(cuda.started),
            cuda.computed.milliseconds_since(cuda.uploaded),
            cuda.finished.milliseconds_since(cuda.computed)};
  }

  std::optional<Plan> plan_;
  std::optional<View> view_;
  std::optional<Cuda> cuda_;
  std::vector<Staged> inputs_;
  Staged output_;
  std::vector<fastbev_tensor> operands_;
};

}  // namespace abi1
}  // namespace fastbev

#endif  // FASTBEV_HPP
