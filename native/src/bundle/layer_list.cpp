#include "bundle/layer_list.hpp"

#include <algorithm>
#include <cstring>
#include <set>

#include "../../common/printable.hpp"
#include "core/error.hpp"
#include "engine/elementwise.hpp"

namespace fastbev::detail::engine {
namespace {

constexpr int64_t kVersion = 1, kAlignment = 16;
constexpr size_t kMaxBuffers = 8192, kMaxLayers = 4096, kMaxName = 200;
constexpr int64_t kMaxWindow = 1024, kMaxChannels = 1 << 20;
constexpr int64_t kMaxTerms = INT32_MAX / (128 * 128);  // so that any INT8 sum fits int32
constexpr int64_t kMaxArrayBytes = int64_t{2} << 30;    // counting shared arrays for each use
constexpr double kMaxProducts = 0x1p42;

template <class Values, class Value>
bool holds(const Values& values, const Value& value) {
  return std::find(values.begin(), values.end(), value) != values.end();
}

std::string name_of(const Json& json) {
  const std::string& name = json.text();
  if (name.empty() || printable(name, kMaxName) != name) {
    json.refuse("is not 1 to %zu letters of printable ASCII", kMaxName);
  }
  return name;
}

class Reader {
 public:
  Reader(Networks& list, std::string_view arrays, const Program& program)
      : list_(list), arrays_(arrays), program_(program) {}

  void read(const Json& root) {
    const std::vector<Json>& buffers = root["buffers"].items(0, kMaxBuffers);
    for (const Json& json : buffers) add_buffer(json);
    const std::vector<Json>& layers = root["layers"].items(0, kMaxLayers);
    int stage = 0;
    for (const Json& json : root["graphs"].items(0, FASTBEV_MAX_STAGES)) {
      const std::string& name = json["stage"].text();
      const auto count = int(program_.stages.size());
      while (stage < count && program_.stages[stage].name != name) ++stage;
      if (stage == count || !graph_spec(program_.stages[stage])) {
        json["stage"].refuse("is %.64s, which is not the next of the stages with a graph",
                             name.c_str());
      }
      add_graph(json, stage++, layers);
    }
    if (list_.layers.size() != layers.size())
      root["layers"].refuse("has some that are in no graph");
    for (TensorId id = 0; id < TensorId(program_.tensors.size()); ++id) {
      if (list_.recast(id)) require_recastable(buffers[list_.tensor_buffers[id]], id);
    }
  }

 private:
  // ---- Arrays ----

  std::string_view bytes(const Json& json, int64_t size) {
    const std::vector<Json>& place = json.items(2, 2);
    const auto all = int64_t(arrays_.size());
    const int64_t offset = place[0].whole(0, all), given = place[1].whole(0, all - offset);
    if (offset % kAlignment != 0) json.refuse("does not start at a multiple of 16 bytes");
    if (given != size) json.refuse("has %" PRId64 " bytes, expected %" PRId64, given, size);
    array_bytes_ += size;
    if (array_bytes_ > kMaxArrayBytes) json.refuse("is past the arrays' limit of 2 GiB");
    return arrays_.substr(offset, size);
  }

  template <class T>
  std::vector<T> array(const Json& json, int64_t count) {
    const std::string_view found = bytes(json, count * int64_t{sizeof(T)});
    std::vector<T> values(count);
    std::memcpy(values.data(), found.data(), found.size());
    return values;
  }

  // Empty if it is absent.
  std::vector<float> finite(const Json* json, int64_t count) {
    if (json == nullptr) return {};
    std::vector<float> values = array<float>(*json, count);
    if (!std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); })) {
      json->refuse("holds a number that is not finite");
    }
    return values;
  }

  float factor(const Json* json) { return json ? finite(json, 1)[0] : 1; }

  // ---- Buffers ----

  void add_buffer(const Json& json) {
    Buffer buffer{name_of(json["name"]),
                  Type(json["type"].choice({"int8", "float16", "float32", "int32"})),
                  0,
                  kNoTensor,
                  1,
                  {}};
    buffer.elements = json["elements"].whole(1, INT32_MAX / size_of(buffer.type));
    buffer.scale = factor(json.find("scale"));
    if (!std::isnormal(buffer.scale) || buffer.scale < 0) json["scale"].refuse("is not positive");
    if (const Json* data = json.find("data")) buffer.data = bytes(*data, buffer.bytes());
    if (const Json* name = json.find("tensor")) {
      const TensorId id = buffer.tensor = program_.find_tensor(name->text());
      if (id == kNoTensor || list_.tensor_buffers[id] != kNoBuffer || !buffer.data.empty()) {
        name->refuse("is %.64s, which is no tensor, is a constant, or has another buffer",
                     name->text().c_str());
      }
      const TensorSpec& tensor = program_.tensors[id];
      const bool padded = id == program_.find<PreprocessSpec>()->output &&
                          buffer.elements == tensor.elements / 3 * 4;
      if (buffer.elements != tensor.elements && !padded) {
        json["elements"].refuse("differ from the %" PRId64 " of the tensor", tensor.elements);
      }
      list_.tensor_buffers[id] = BufferId(list_.buffers.size());
      list_.is_recast[id] = padded || buffer.type != type_of(tensor);
    }
    written_.push_back(buffer.data.empty() ? kNever : kConstant);
    list_.buffers.push_back(std::move(buffer));
  }

  // Of a view, unless they are also its depths.
  static TensorId features_of(const StageSpec& stage) {
    const auto of_splat = [](const auto* spec) {
      return spec->features == spec->depth ? kNoTensor : spec->features;
    };
    if (const auto* spec = std::get_if<SplatSpec>(&stage.details)) return of_splat(spec);
    if (const auto* spec = std::get_if<CellSplatSpec>(&stage.details)) return of_splat(spec);
    return std::get<ProjectSpec>(stage.details).input;
  }

  // Only layers, and a few of the stages around them, know any other form than the manifest's.
  void require_recastable(const Json& json, TensorId id) const {
    const Buffer& buffer = *list_.recast(id);
    const TensorSpec& tensor = program_.tensors[id];
    const bool levels = buffer.type == Type::kInt8;
    bool fits = buffer.type != Type::kInt32 && tensor.dtype != FASTBEV_INT32;
    for (const OutputSpec& output : program_.outputs) fits &= output.tensor != id;
    for (size_t index = 0; index < program_.stages.size(); ++index) {
      const StageSpec& stage = program_.stages[index];
      const bool reads = holds(stage.read, id), writes = holds(stage.written, id);
      if (const auto* reuse = std::get_if<ReuseSpec>(&stage.details)) {
        fits &= id != reuse->signature && !writes && !holds(reuse->tiles.inputs, id) &&
                !holds(reuse->tiles.outputs, id);
      }
      if (list_.graph_of(int(index))) continue;
      if (const auto* recall = std::get_if<RecallSpec>(&stage.details)) {
        if (id == recall->history || id == recall->output) {
          fits &= levels && list_.recast(recall->output);
          continue;
        }
      }
      if (writes && stage.kind == "preprocess") {
        fits &= buffer.elements != tensor.elements && buffer.type != Type::kFloat32;
      } else if (stage.kind == "project" || stage.kind == "splat") {
        const bool is_map = writes || (reads && id == features_of(stage));
        fits &= is_map ? levels && tensor.dtype == FASTBEV_FLOAT16 : !reads;
      } else {
        fits &= !reads && !writes;
      }
    }
    if (!fits) json.refuse("keeps %s in a form that a stage cannot use", tensor.name.c_str());
  }

  const Buffer& buffer(BufferId id) const { return list_.buffers[id]; }
  BufferId id_of(const Json& json) const {
    return BufferId(json.whole(0, int64_t(list_.buffers.size()) - 1));
  }

  // ---- Graphs ----

  void add_graph(const Json& json, int stage, const std::vector<Json>& layers) {
    const auto first = int32_t(list_.layers.size());
    json["first"].whole(first, first);
    const auto end = int32_t(json["end"].whole(first + 1, int64_t(layers.size())));
    const GraphSpec& spec = *graph_spec(program_.stages[stage]);
    for (int32_t index = first; index < end; ++index) {
      Layer layer = layer_of(layers[index]);
      if (!names_.insert(layer.name).second) layers[index]["name"].refuse("is an earlier layer's");
      list_.is_constant.push_back(follow(layers[index], layer, spec, stage));
      layer.joins &= index > first && list_.is_constant[index] == list_.is_constant[index - 1];
      list_.layers.push_back(std::move(layer));
    }
    for (const TensorId id : spec.outputs) {
      const BufferId made = list_.tensor_buffers[id];
      if (made != kNoBuffer && written_[made] == stage) continue;
      json.refuse("never writes its output %s", program_.tensors[id].name.c_str());
    }
    list_.stage_graphs[stage] = int32_t(list_.graphs.size());
    list_.graphs.push_back({program_.stages[stage].name, first, end});
  }

  // Holds a layer to what was written before it. Returns whether it is constant.
  bool follow(const Json& json, const Layer& layer, const GraphSpec& spec, int stage) {
    bool constant = true;
    for (const BufferId id : layer.reads) {
      constant &= written_[id] == kConstant;
      if (written_[id] == kConstant || written_[id] == stage) continue;
      if (holds(spec.inputs, buffer(id).tensor)) continue;
      json.refuse(
          "reads %s, which is no input of its graph, and which no earlier layer there writes",
          buffer(id).name.c_str());
    }
    for (const BufferId id : layer.writes) constant &= buffer(id).tensor == kNoTensor;
    for (const BufferId id : layer.writes) {
      const TensorId tensor = buffer(id).tensor;
      if (written_[id] != kNever || (tensor != kNoTensor && !holds(spec.outputs, tensor))) {
        json.refuse("writes %s, which something else writes too", buffer(id).name.c_str());
      }
      written_[id] = constant ? kConstant : stage;
    }
    return constant;
  }

  // ---- Layers ----

  Layer layer_of(const Json& json) {
    Layer layer{
        name_of(json["name"]), {}, json.find("joins") && json["joins"].boolean(), {}, {}, {}};
    const int kind = json["kind"].choice({"convolution", "max_pool", "elementwise"});
    if (kind == 2) {
      const std::shared_ptr<const Elementwise> made =
          read_elementwise(json, arrays_, list_.buffers);
      layer.details = made;
      layer.reads = made->reads;
      layer.writes = made->writes;
      double steps = double(made->code.size());
      for (const int32_t size : made->sizes) steps *= size;
      add_work(json, steps);
      return layer;
    }
    layer.shape = shape_of(json["shape"]);
    if (kind == 0) {
      layer.details = convolution(json, layer);
    } else {
      layer.details = max_pool(json, layer);
    }
    return layer;
  }

  static Shape shape_of(const Json& json) {
    int32_t sizes[4];
    int64_t elements = 1;
    for (int axis = 0; axis < 4; ++axis) {
      sizes[axis] = int32_t(json.items(4, 4)[axis].whole(1, axis == 3 ? kMaxChannels : 1 << 29));
      elements *= sizes[axis];
      if (elements > INT32_MAX) json.refuse("is past the limit of 2^31 elements");
    }
    return {sizes[0], sizes[1], sizes[2], sizes[3]};
  }

  Source source(const Json& json, Layer& layer, bool may_be_narrow = false) {
    Source found{
        id_of(json["buffer"]), shape_of(json["shape"]), {}, {}, factor(json.find("scale"))};
    const Buffer& from = buffer(found.buffer);
    const Shape& shape = found.shape;
    const int64_t step = kAlignment / size_of(from.type);
    const bool tables = json.find("rows") || json.find("columns");
    if (from.type == Type::kInt32) json["buffer"].refuse("is int32");
    if (shape.channels % step != 0 && !(may_be_narrow && !tables && shape.channels == 4)) {
      json["shape"].refuse("has pixels that are no multiple of 16 bytes");
    }
    const auto last_of = [&](const char* key, int64_t count, std::vector<int32_t>& table) {
      table = array<int32_t>(json[key], count);
      for (const int32_t start : table) {
        if (start < 0 || start % step != 0) json[key].refuse("holds the misplaced start %d", start);
      }
      return int64_t{*std::max_element(table.begin(), table.end())};
    };
    const int64_t end = !tables
                            ? shape.elements()
                            : last_of("rows", int64_t{shape.images} * shape.rows, found.rows) +
                                  last_of("columns", shape.columns, found.columns) + shape.channels;
    if (tables ? end > from.elements : end != from.elements) {
      json.refuse("covers %" PRId64 " elements of %s, which has %" PRId64, end, from.name.c_str(),
                  from.elements);
    }
    if (!holds(layer.reads, found.buffer)) layer.reads.push_back(found.buffer);
    return found;
  }

  Source input(const Json& json, Layer& layer, bool may_be_narrow) {
    Source found = source(json, layer, may_be_narrow);
    if (size_of(buffer(found.buffer).type) > 2) json["buffer"].refuse("is not INT8 or float16");
    if (found.shape.images != layer.shape.images) json["shape"].refuse("has other images");
    return found;
  }

  BufferId output(const Json& json, Layer& layer) const {
    const BufferId id = id_of(json);
    if (buffer(id).type == Type::kInt32 || buffer(id).elements != layer.shape.elements()) {
      json.refuse("is %s, which is int32 or not of the layer's size", buffer(id).name.c_str());
    }
    return layer.writes.emplace_back(id);
  }

  static Window window_of(const Json& json, const Shape& from, const Shape& to, bool pools) {
    Window window{};
    for (int axis = 0; axis < 2; ++axis) {
      const auto number = [&](const char* key, int64_t least) {
        return int32_t(json[key].items(2, 2)[axis].whole(least, kMaxWindow));
      };
      const int64_t size = window.size[axis] = number("size", 1);
      const int64_t stride = window.stride[axis] = number("stride", 1);
      const int64_t padding = window.padding[axis] = number("padding", 0);
      const int64_t dilation = window.dilation[axis] = number("dilation", 1);
      const int64_t given = axis ? from.columns : from.rows, made = axis ? to.columns : to.rows;
      const int64_t last = (made - 1) * stride - padding;
      if (last >= given + (pools ? 0 : kMaxWindow)) json.refuse("ends off the map");
      for (int64_t start = -padding; pools && start < 0 && start <= last; start += stride) {
        const int64_t tap = ceil_div(-start, dilation);
        if (tap >= size || start + tap * dilation >= given) json.refuse("holds no pixel somewhere");
      }
    }
    return window;
  }

  void add_work(const Json& json, double products) {
    products_ += products;
    if (products_ > kMaxProducts) json.refuse("is past a frame's limit of 2^42 multiply-adds");
  }

  Convolution convolution(const Json& json, Layer& layer) {
    const Shape& shape = layer.shape;
    Convolution made{};
    made.groups = 1;
    if (const Json* given = json.find("input")) {
      const Source& from = made.input.emplace(input(*given, layer, true));
      made.window = window_of(json["window"], from.shape, shape, false);
      made.groups = int32_t(json["groups"].whole(1, shape.channels));
      if (shape.channels % made.groups != 0 || from.shape.channels % made.groups != 0) {
        json["groups"].refuse("do not divide the channels");
      }
      const int64_t terms =
          int64_t{made.window.size[0]} * made.window.size[1] * (from.shape.channels / made.groups);
      if (terms > kMaxTerms)
        json.refuse("sums more than the limit of %" PRId64 " terms", kMaxTerms);
      add_work(json, double(shape.elements() * terms));
      const Type type = buffer(from.buffer).type;
      made.weights = bytes(json["weights"], shape.channels * terms * size_of(type));
      for (size_t i = 1; type == Type::kFloat16 && i < made.weights.size(); i += 2) {
        if ((made.weights[i] & 0x7c) == 0x7c) json["weights"].refuse("hold one that is not finite");
      }
      made.multipliers = finite(&json["multipliers"], shape.channels);
      made.biases = finite(&json["biases"], shape.channels);
    } else {
      add_work(json, double(shape.elements()));
    }
    if (const Json* addends = json.find("addends")) {
      for (const Json& addend : addends->items(0, kMaxAddends)) {
        const Shape& own = made.addends.emplace_back(source(addend, layer)).shape;
        if (std::memcmp(&own, &shape, sizeof shape) != 0)
          addend["shape"].refuse("is not the layer's");
      }
    }
    if (const Json* range = json.find("range")) {
      const std::vector<float> ends = array<float>(*range, 2);
      made.low = ends[0];
      made.high = ends[1];
      if (!(made.low <= made.high)) range->refuse("does not rise");
    }
    made.table = finite(json.find("table"), int64_t{2} * kSegments);
    made.mask = finite(json.find("mask"), int64_t{shape.rows} * shape.columns);
    for (const Json& each : json["outputs"].items(1, kMaxDestinations)) {
      made.outputs.push_back({output(each["buffer"], layer), factor(each.find("inverse_scale"))});
    }
    return made;
  }

  MaxPool max_pool(const Json& json, Layer& layer) {
    MaxPool made{input(json["input"], layer, false), {}, output(json["output"], layer)};
    made.window = window_of(json["window"], made.input.shape, layer.shape, true);
    if (made.input.shape.channels != layer.shape.channels ||
        buffer(made.input.buffer).type != buffer(made.output).type) {
      json["output"].refuse("has other channels than the input, or another type");
    }
    add_work(json, double(layer.shape.elements() * made.window.size[0] * made.window.size[1]));
    return made;
  }

  static constexpr int kNever = -1, kConstant = -2;

  Networks& list_;
  std::string_view arrays_;
  const Program& program_;
  std::vector<int> written_;  // for each buffer: by the layers of which stage
  std::set<std::string> names_;
  int64_t array_bytes_ = 0;
  double products_ = 0;
};

}  // namespace

Type type_of(const TensorSpec& tensor) {
  return tensor.dtype == FASTBEV_FLOAT16   ? Type::kFloat16
         : tensor.dtype == FASTBEV_FLOAT32 ? Type::kFloat32
                                           : Type::kInt32;
}

const GraphSpec* graph_spec(const StageSpec& stage) {
  const auto* reuse = std::get_if<ReuseSpec>(&stage.details);
  return reuse ? &reuse->whole : std::get_if<GraphSpec>(&stage.details);
}

Networks::Networks(const Json* entries, const Archive& archive, const Program& program)
    : stage_graphs(program.stages.size(), -1),
      left_out(program.stages.size(), "the bundle has no layer list"),
      tensor_buffers(program.tensors.size(), kNoBuffer),
      is_recast(program.tensors.size()) {
  if (entries == nullptr) return;
  const Json root = Json::parse(archive.entry((*entries)["list"].text()), "layers.json");
  if (root["version"].whole(1, INT32_MAX) > kVersion) {
    left_out.assign(left_out.size(), "the layer list is newer than this fastbev");
    return;
  }
  Reader(*this, archive.entry((*entries)["arrays"].text()), program).read(root);
  const Json* reasons = root.find("left_out");
  for (size_t i = 0; i < left_out.size(); ++i) {
    const Json* reason = reasons ? reasons->find(program.stages[i].name) : nullptr;
    left_out[i] = reason ? printable(reason->text(), kMaxName) : "it is not in the layer list";
  }
}

uint32_t checksum(const LayerList& list, const Convolution& layer) {
  uint32_t crc = crc32(layer.weights);
  const auto add = [&](const std::vector<float>& values) {
    crc = crc32({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}, crc);
  };
  add(layer.multipliers);
  add(layer.biases);
  for (const Source& addend : layer.addends) add({addend.scale});
  add({layer.low, layer.high});
  add(layer.table);
  add(layer.mask);
  for (const Destination& output : layer.outputs) {
    add({output.inverse_scale, list.buffers[output.buffer].scale});
  }
  add({layer.input ? list.buffers[layer.input->buffer].scale : 1});
  return crc;
}

}  // namespace fastbev::detail::engine
