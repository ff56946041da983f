// Bundles and pipelines. fastbev.Pipeline sees to it that one thread at a time comes here.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>

#include <cstring>

#include "../onnxruntime/integer_graph.hpp"
#include "image.hpp"
#include "python_engine.hpp"
#include "scene.hpp"

namespace {

using Bundle = Owned<fastbev_bundle, fastbev_bundle_close>;
using Tracker = Owned<fastbev_tracker, fastbev_tracker_close>;
template <class T>
using Values = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;
using Numbers = Values<double>;

fastbev_bundle_info info_of(const Bundle& bundle) {
  fastbev_bundle_info info{};
  check(fastbev_bundle_describe(bundle.handle, &info));
  return info;
}

nb::object latest_message() {
  const char* text = fastbev_last_error();
  return nb::steal(PyUnicode_DecodeUTF8(text, Py_ssize_t(std::strlen(text)), "replace"));
}

template <class T>
nb::bytearray copy_of(const T* values, size_t count) {
  return nb::bytearray(values, values != nullptr ? count * sizeof(T) : 0);
}

const double* numbers_of(const std::optional<Numbers>& numbers, size_t count) {
  if (numbers && numbers->size() != count) throw Refusal("an array of a frame has the wrong size");
  return numbers ? numbers->data() : nullptr;
}

// From (images, stamp_ns, world_from_ego, ego_from_camera, can, negative_quaternion, ready) and
// whatever owns the images. The tuple must outlive it.
struct Frame : fastbev_frame {
  explicit Frame(const nb::tuple& fields) : fastbev_frame{} {
    for (const nb::handle image : fields[0]) {
      if (image_count == FASTBEV_MAX_CAMERAS) throw Refusal("a frame has too many images");
      storage[image_count++] = nb::cast<fastbev_image>(image);
    }
    const auto array = [&](size_t field, size_t count) {
      return numbers_of(nb::cast<std::optional<Numbers>>(fields[field], false), count);
    };
    images = storage;
    stamp_ns = nb::cast<int64_t>(fields[1]);
    std::copy_n(numbers_of(nb::cast<Numbers>(fields[2], false), 12), 12, world_from_ego);
    ego_from_camera = array(3, 12 * size_t(image_count));
    can = array(4, FASTBEV_CAN_VALUES);
    negative_quaternion = nb::cast<bool>(fields[5]);
    ready = pointer(nb::cast<uintptr_t>(fields[6]));
  }

  fastbev_image storage[FASTBEV_MAX_CAMERAS];
};

// A result's tracks stay in the pipeline until they are read or the next frame is collected, so
// that boxes do not wait for them. Any thread may read a result, so this keeps the GIL.
class LazyTracks {
 public:
  explicit LazyTracks(const fastbev_pipeline* pipeline = nullptr) : pipeline_(pipeline) {}

  void fetch() {
    if (pipeline_ == nullptr) return;
    const fastbev_track* tracks = nullptr;
    int32_t count = 0;
    status_ = fastbev_pipeline_tracks(std::exchange(pipeline_, nullptr), &tracks, &count);
    tracks_.assign(tracks, tracks + count);
  }

  nb::bytearray records() {
    fetch();
    check(status_);
    return copy_of(tracks_.data(), tracks_.size());
  }

 private:
  const fastbev_pipeline* pipeline_;
  fastbev_status status_ = FASTBEV_OK;
  std::vector<fastbev_track> tracks_;
};

class Pipeline {
 public:
  Pipeline(const Bundle& bundle, nb::handle graphs, nb::handle rig, int device, uintptr_t stream,
           bool any_rig, float min_score, int history_frames, bool timers, bool cuda_graph,
           bool device_images, const std::tuple<int32_t, double, double>& reuse)
      : engine_(graphs) {
    const fastbev_bundle_info info = info_of(bundle);
    cells_ = size_t(info.grid.rows) * size_t(info.grid.columns);
    layers_ = size_t(info.map_class_count);
    stages_ = size_t(info.stage_count);
    const fastbev_binding* outputs = nullptr;
    int32_t count = 0;
    check(fastbev_bundle_outputs(bundle.handle, &outputs, &count));
    for (int32_t n = 0; n < count; ++n) outputs_.emplace_back(outputs[n].name);
    std::optional<Cameras> cameras;
    if (!rig.is_none()) cameras.emplace(rig);
    const auto [mode, threshold_scale, max_age] = reuse;
    const fastbev_pipeline_options options{
        device,  pointer(stream), cameras ? &cameras->rig : nullptr,
        any_rig, min_score,       history_frames,
        timers,  cuda_graph,      device_images,
        mode,    threshold_scale, max_age};
    engine_.call(fastbev_pipeline_open, bundle.handle, engine_.get(), &options, &pipeline_.handle);
  }
  ~Pipeline() { tracks_->fetch(); }

  void submit(const nb::tuple& fields) {
    const Frame frame(fields);
    engine_.call(fastbev_pipeline_submit, pipeline_.handle, &frame);
    in_flight_.push_back(fields);
  }

  nb::tuple collect() {
    tracks_->fetch();
    nb::object memory;  // released whatever the status
    if (!in_flight_.empty()) {
      memory = std::move(in_flight_.front());
      in_flight_.pop_front();
    }
    fastbev_result result{};
    const auto status = engine_.call(fastbev_pipeline_collect, pipeline_.handle, &result);
    return copied(status, result, memory[2]);
  }

  nb::tuple step(const nb::tuple& fields) {
    if (!in_flight_.empty()) throw Refusal("a frame is in flight: collect it before a step");
    submit(fields);
    return collect();
  }

  void keep_probabilities() {
    engine_.call(fastbev_pipeline_keep_probabilities, pipeline_.handle);
    has_probabilities_ = true;
  }

  void reset() { engine_.call(fastbev_pipeline_reset, pipeline_.handle); }

  void set_rig(nb::handle rig) {
    const Cameras cameras(rig);
    engine_.call(fastbev_pipeline_set_rig, pipeline_.handle, &cameras.rig);
  }

  void read(const nb::bytes& name, nb::ndarray<nb::c_contig, nb::device::cpu> values) const {
    call(fastbev_pipeline_read, pipeline_.handle, name.c_str(), values.data(), values.nbytes());
  }

  size_t arena_bytes() const { return fastbev_pipeline_arena_bytes(pipeline_.handle); }

  void close() {
    tracks_->fetch();
    {
      const nb::gil_scoped_release release;
      fastbev_pipeline_close(std::exchange(pipeline_.handle, nullptr));
    }
    in_flight_.clear();
  }

 private:
  nb::tuple copied(fastbev_status status, const fastbev_result& result, nb::handle pose) {
    const nb::object message = status == FASTBEV_OK ? nb::none() : latest_message();
    const size_t count = size_t(result.box_count);
    nb::list outputs;
    for (const std::string& name : outputs_) {
      fastbev_tensor found{};
      check(fastbev_pipeline_output(pipeline_.handle, name.c_str(), &found));
      const auto words = size_t(found.shape[0] * found.strides[0]);
      outputs.append(copy_of(static_cast<const uint32_t*>(found.data), words));
    }
    tracks_ = std::make_shared<LazyTracks>(pipeline_.handle);
    fastbev_tensor chances{};
    if (has_probabilities_) check(fastbev_pipeline_probabilities(pipeline_.handle, &chances));
    return nb::make_tuple(
        message, result.stamp_ns, copy_of(result.boxes, count * FASTBEV_BOX_VALUES),
        copy_of(result.scores, count), copy_of(result.labels, count),
        copy_of(result.segmentation, layers_ * cells_), copy_of(result.sight, cells_),
        result.cameras, result.events, result.history_age,
        copy_of(result.stage_milliseconds, stages_), result.tiles_computed, result.tile_count,
        result.work_share, outputs, tracks_, pose,
        copy_of(static_cast<const float*>(chances.data), layers_ * cells_));
  }

  PythonEngine engine_;
  std::deque<nb::object> in_flight_;                          // what owns each frame's images
  Owned<fastbev_pipeline, fastbev_pipeline_close> pipeline_;  // last, so that it closes first
  std::shared_ptr<LazyTracks> tracks_ = std::make_shared<LazyTracks>();
  std::vector<std::string> outputs_;
  size_t cells_ = 0, layers_ = 0, stages_ = 0;
  bool has_probabilities_ = false;
};

// It keeps the GIL, which is all that guards a tracker.
nb::bytearray track(Tracker& tracker, const Values<float>& boxes, const Values<float>& scores,
                    const Values<int32_t>& labels, const Numbers& pose, int64_t stamp_ns) {
  const size_t rows = scores.size();
  if (rows > INT32_MAX || labels.size() != rows || boxes.size() != rows * FASTBEV_BOX_VALUES) {
    throw Refusal("boxes, scores and labels differ in number");
  }
  fastbev_tracker_frame frame{stamp_ns,      {},           int32_t(rows), boxes.data(),
                              scores.data(), labels.data()};
  std::copy_n(numbers_of(pose, 12), 12, frame.world_from_ego);
  const fastbev_track* tracks = nullptr;
  int32_t count = 0;
  check(fastbev_tracker_step(tracker.handle, &frame, &tracks, &count));
  return copy_of(tracks, size_t(count));
}

nb::tuple verify(const Bundle& bundle, nb::handle graphs, int device, uintptr_t stream,
                 bool cuda_graph) {
  PythonEngine engine(graphs);
  fastbev_pipeline_options options{};
  options.device = device;
  options.stream = pointer(stream);
  options.cuda_graph = cuda_graph;
  fastbev_verification found{};
  const fastbev_status status =
      engine.call(fastbev_bundle_verify, bundle.handle, engine.get(), &options, &found);
  const nb::object message = status == FASTBEV_OK ? nb::none() : latest_message();
  const std::vector<double> errors(found.errors, found.errors + info_of(bundle).stage_count);
  return nb::make_tuple(errors, found.tolerance, found.first_different, message);
}

struct Event : Owned<void, fastbev_event_destroy> {
  explicit Event(int device) : device(device) { call(fastbev_event_create, device, &handle); }
  int device;
};

}  // namespace

void bind_pipelines(nb::module_& module) {
  module.def("with_integer_kernels", [](nb::bytes onnx) {
    const std::string graph = fastbev::with_integer_kernels({onnx.c_str(), onnx.size()});
    return nb::bytes(graph.data(), graph.size());
  });

  nb::class_<Bundle>(module, "Bundle")
      .def_static("open",
                  [](nb::bytes path) { return make<Bundle>(fastbev_bundle_open, path.c_str()); })
      .def_static("from_bytes",
                  [](nb::bytes data) {
                    return make<Bundle>(fastbev_bundle_from_bytes, data.data(), data.size());
                  })
      .def("entry",
           [](const Bundle& bundle, nb::bytes name) {
             const void* bytes = nullptr;
             size_t size = 0;
             check(fastbev_bundle_entry(bundle.handle, name.c_str(), &bytes, &size));
             return nb::bytes(bytes, size);
           })
      .def("reference_image",
           [](const Bundle& bundle, int frame, int camera,
              nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu> rgb) {
             call(fastbev_bundle_reference_image, bundle.handle, frame, camera, rgb.data(),
                  rgb.size());
           })
      .def("left_out",
           [](const Bundle& bundle, int stage) {
             const char* reason = nullptr;
             check(fastbev_bundle_left_out(bundle.handle, stage, &reason));
             return reason ? reason : "";
           })
      .def("verify", verify);

  nb::class_<LazyTracks>(module, "LazyTracks").def("records", &LazyTracks::records);

  nb::class_<Pipeline>(module, "Pipeline")
      .def(nb::init<const Bundle&, nb::handle, nb::handle, int, uintptr_t, bool, float, int, bool,
                    bool, bool, const std::tuple<int32_t, double, double>&>(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("submit", &Pipeline::submit)
      .def("collect", &Pipeline::collect)
      .def("step", &Pipeline::step)
      .def("keep_probabilities", &Pipeline::keep_probabilities)
      .def("reset", &Pipeline::reset)
      .def("set_rig", &Pipeline::set_rig)
      .def("read", &Pipeline::read)
      .def("close", &Pipeline::close)
      .def_prop_ro("arena_bytes", &Pipeline::arena_bytes);

  nb::class_<Tracker>(module, "Tracker")
      .def_static("open",
                  [](int32_t max_boxes) { return make<Tracker>(fastbev_tracker_open, max_boxes); })
      .def("step", track)
      .def("reset", [](Tracker& tracker) { check(fastbev_tracker_reset(tracker.handle)); });

  nb::class_<Event>(module, "Event")
      .def(nb::init<int>())
      .def("record", [](const Event& event, uintptr_t stream) {
        check(fastbev_event_record(event.device, event.handle, pointer(stream)));
        return uintptr_t(event.handle);
      });
}
