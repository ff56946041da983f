// Without VNNI, x86 adds two products of an unsigned and a signed byte in 16 bits, which saturates.
// That cannot happen here: a map that is never negative has the levels 0 to 127, and on such a
// processor any other map meets unsigned weights, which take other kernels.
//
// Each layer is wrapped in transposes, and its weights are rearranged by nodes. ONNX Runtime
// cancels the first and works out the second when the session opens.
#include "integer_graph.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "protobuf.hpp"

namespace fastbev {
namespace {

using namespace protobuf;
using Name = std::string;
using Names = std::vector<Name>;
using Sizes = std::vector<int64_t>;

// From onnx.proto.
enum Type { kFloat = 1, kUint8 = 2, kInt8 = 3, kInt32 = 6, kInt64 = 7, kHalf = 10 };
enum { kOpsets = 8, kGraph = 7 };
enum { kNodes = 1, kInitializers = 5, kInputs = 11, kOutputs = 12, kValueInfos = 13 };
enum { kNodeInputs = 1, kNodeOutputs = 2, kOperator = 4, kAttributes = 5, kDomain = 7 };

constexpr std::string_view kMicrosoft = "com.microsoft";
constexpr int64_t kWidestWindow = 7, kLeastChannels = 8;  // for unfolding a map
constexpr int64_t kBlock = 4;  // the quick kernels take a multiple of this many channels
// QLinearConv's bias is a whole number of products, each at most this share of an output's step.
constexpr float kCoarsestProduct = 0.05f;

// Narrow groups leave VNNI's kernels idle, so a few of them are quicker filled out with zeros.
constexpr int64_t kMostFilledGroups = 4;

bool has_vnni() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

std::string attribute(std::string_view name, int64_t value) {
  return encoded(kAttributes, encoded(1, name) + encoded(3, value) + encoded(20, 2));
}

std::string attribute(std::string_view name, const Sizes& values) {
  std::string body = encoded(1, name) + encoded(20, 7);
  for (const int64_t value : values) body += encoded(8, value);
  return encoded(kAttributes, body);
}

std::string_view tensor_type(const Field& port) {
  return field(field(port.bytes, 2).bytes, 1).bytes;
}

struct Node {
  std::string op;
  Names inputs, outputs;
  std::string rest;  // its other fields, encoded

  std::string_view find(std::string_view name) const {
    for (const Field& each : fields(rest, kAttributes)) {
      if (field(each.bytes, 1).bytes == name) return each.bytes;
    }
    return {};
  }
  int64_t number(std::string_view name, int64_t absent) const {
    return find(name).empty() ? absent : field(find(name), 3).value;
  }
  Sizes sizes(std::string_view name, size_t count, int64_t absent) const {
    Sizes values = integers(find(name), 8);
    values.resize(count, absent);
    return values;
  }
  Name input(size_t index) const { return index < inputs.size() ? inputs[index] : ""; }
};

struct Constant {
  int64_t type = 0;
  Sizes shape;
  std::string bytes;

  Constant() = default;
  explicit Constant(std::string_view tensor)
      : type(field(tensor, 2).value), shape(integers(tensor, 1)), bytes(field(tensor, 9).bytes) {}

  bool has_a_byte_each() const {
    double count = 1;
    for (const int64_t size : shape) count *= double(std::max<int64_t>(size, 0));
    return count > 0 && count == double(bytes.size());
  }

  std::vector<float> floats() const {
    std::vector<float> values(type == kFloat ? bytes.size() / sizeof(float) : 0);
    if (!values.empty()) std::memcpy(values.data(), bytes.data(), values.size() * sizeof(float));
    return values;
  }
};

// INT8 weights (O, I, h, w) with `groups` filled out with zeros.
Constant filled(const Constant& weights, int64_t groups) {
  Constant made = weights;
  made.shape[1] *= groups;
  made.bytes.assign(weights.bytes.size() * groups, 0);
  const size_t outputs = weights.shape[0], row = weights.bytes.size() / outputs;
  for (size_t output = 0; output < outputs; ++output) {
    made.bytes.replace((output * groups + output * groups / outputs) * row, row, weights.bytes,
                       output * row, row);
  }
  return made;
}

// The same convolution, of rows in which kBlock pixels count as one. It has a stride of one block.
Constant blocked(const Constant& weights, int64_t stride, int64_t pad) {
  const int64_t outputs = weights.shape[0], inputs = weights.shape[1], rows = weights.shape[2],
                columns = weights.shape[3], lead = -pad & (kBlock - 1);
  const int64_t blocks = (lead + kBlock - stride + columns - 1) / kBlock + 1;
  Constant made = weights;
  made.shape = {outputs * kBlock / stride, inputs * kBlock, rows, blocks};
  made.bytes.assign(made.shape[0] * made.shape[1] * rows * blocks, 0);
  for (int64_t turn = 0; turn < kBlock / stride; ++turn) {
    for (int64_t i = 0; i < int64_t(weights.bytes.size()); ++i) {
      const int64_t x = lead + turn * stride + i % columns, y = i / columns % rows;
      const int64_t input = x % kBlock * inputs + i / columns / rows % inputs;
      const int64_t output = turn * outputs + i / columns / rows / inputs;
      made.bytes[((output * made.shape[1] + input) * rows + y) * blocks + x / kBlock] =
          weights.bytes[i];
    }
  }
  return made;
}

// A QuantizeLinear's result, in unsigned bytes.
struct Levels {
  Name values, scale;
  uint8_t zero;  // 0 for a map that is never negative, and otherwise 128
};

class Rewriter {
 public:
  explicit Rewriter(std::string_view graph) : graph_(graph) {
    for (const Field& tensor : fields(graph, kInitializers)) {
      constants_[Name(field(tensor.bytes, 8).bytes)] = Constant(tensor.bytes);
    }
    for (const Field& stored : fields(graph, kNodes)) {
      Node& node = nodes_.emplace_back();
      for (const Field& part : fields(stored.bytes)) {
        if (part.number == kNodeInputs) node.inputs.emplace_back(part.bytes);
        if (part.number == kNodeOutputs) node.outputs.emplace_back(part.bytes);
        if (part.number == kOperator) node.op = part.bytes;
        if (part.number == kAttributes) node.rest += part.whole;
      }
      if (node.outputs.empty()) throw Malformed();
    }
    for (const Field& port : fields(graph, kInputs)) {
      for (const Field& axis : fields(field(tensor_type(port), 2).bytes, 1)) {
        shapes_[Name(field(port.bytes, 1).bytes)].push_back(field(axis.bytes, 1).value);
      }
    }
    for (const Field& port : fields(graph, kOutputs)) results_.emplace(field(port.bytes, 1).bytes);
  }

  std::string rewritten() {
    widen();
    const std::vector<Node> given = std::exchange(nodes_, {});
    for (const Node& node : given) {
      for (const Name& name : node.inputs) readers_[name].push_back(&node);
    }
    for (const Node& node : given) {
      if (!(node.op == "QuantizeLinear" && quantise(node)) &&
          !(node.op == "DequantizeLinear" && dequantise(node)) &&
          !(node.op == "Conv" && convolve(node))) {
        nodes_.push_back(node);
      }
      note(node);
    }
    std::string graph = needed_nodes() + added_;
    for (const Field& part : fields(graph_)) {
      if (part.number != kNodes && part.number != kValueInfos) graph += part.whole;
    }
    return graph;
  }

 private:
  // The provider has no float16 arithmetic, and each cast would be a pass over a map.
  void widen() {
    std::map<Name, Name> wide;
    std::set<Name> floats, narrow_results;
    const auto cast_up = [&](const Name& name) {
      floats.insert(wide[name] = cast(name, kFloat));
      if (constants_.count(name) != 0) constants_[wide[name]].shape = constants_[name].shape;
    };
    std::vector<Node> given = std::exchange(nodes_, {});
    for (const Name& name : half_ports(kOutputs)) narrow_results.insert(name);
    for (const Name& name : half_ports(kInputs)) cast_up(name);
    for (const Field& tensor : fields(graph_, kInitializers)) {
      if (field(tensor.bytes, 2).value == kHalf) cast_up(Name(field(tensor.bytes, 8).bytes));
    }
    for (Node& node : given) {
      for (Name& name : node.inputs) name = wide.count(name) != 0 ? wide[name] : name;
      const Name first = node.outputs[0];
      const int64_t to = node.op == "Cast" ? node.number("to", 0) : 0;
      const bool from_float = floats.count(node.input(0)) != 0;
      if (to == kHalf || to == kFloat) {
        node.rest = attribute("to", kFloat);
        if (from_float && results_.count(first) == 0) {
          wide[first] = node.inputs[0];
          continue;
        }
      }
      const Constant value(field(node.find("value"), 5).bytes);
      if (node.op == "Constant") constants_[first] = value;
      const Names outputs = node.outputs;
      for (Name& name : node.outputs) {
        if (narrow_results.count(name) != 0 && value.type != kHalf) name = wide[name] = fresh();
      }
      if (to == kHalf || to == kFloat || node.op == "Conv" || node.op == "DequantizeLinear" ||
          (from_float && (node.op == "Relu" || node.op == "Add"))) {
        floats.insert(node.outputs[0]);
      }
      nodes_.push_back(node);
      if (value.type == kHalf) cast_up(first);
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (outputs[i] == node.outputs[i]) continue;
        nodes_.push_back({"Cast", {node.outputs[i]}, {outputs[i]}, attribute("to", kHalf)});
      }
    }
  }

  Names half_ports(uint64_t number) const {
    Names names;
    for (const Field& port : fields(graph_, number)) {
      const int64_t type = field(tensor_type(port), 1).value;
      if (type == kHalf) names.emplace_back(field(port.bytes, 1).bytes);
    }
    return names;
  }

  void note(const Node& node) {
    static const std::set<std::string> kKeepSigns{"Add", "Concat", "MaxPool", "Transpose"};
    static const std::set<std::string> kKeepShapes{"Cast", "DequantizeLinear", "QuantizeLinear",
                                                   "Relu"};
    const auto known = [&](const Name& name) { return never_negative_.count(name) != 0; };
    if (node.op == "Relu" || (kKeepSigns.count(node.op) != 0 &&
                              std::all_of(node.inputs.begin(), node.inputs.end(), known))) {
      never_negative_.insert(node.outputs[0]);
    }
    makers_[node.outputs[0]] = &node;
    // Only as far as a stem.
    const Sizes from = shapes_[node.input(0)];
    if (kKeepShapes.count(node.op) != 0) shapes_[node.outputs[0]] = from;
    if (node.op == "Transpose" && from.size() == 4 &&
        node.sizes("perm", 4, 0) == Sizes{0, 3, 1, 2}) {
      shapes_[node.outputs[0]] = {from[0], from[3], from[1], from[2]};
    }
  }

  bool quantise(const Node& node) {
    const Name source = node.input(0), result = node.outputs[0];
    const auto dequantises = [&](const Node* reader) {
      return reader->op == "DequantizeLinear" && reader->input(0) == result &&
             scale_of(*reader) > 0;
    };
    if (!(scale_of(node) > 0) || results_.count(result) != 0 ||
        !std::all_of(readers_[result].begin(), readers_[result].end(), dequantises)) {
      return false;
    }
    Levels levels{"", node.inputs[1], uint8_t(never_negative_.count(source) != 0 ? 0 : 128)};
    // Unsigned levels do the work of a ReLU.
    const Node* relu = maker(source, "Relu");
    const Name before = relu != nullptr ? relu->input(0) : source;
    const Node* conv = maker(before, "Conv");
    if (conv != nullptr && is_read_once(source) && is_read_once(before)) {
      levels.values = requantised(*conv, levels, scale_of(node));
    }
    if (levels.values.empty()) {
      levels.values = add("QuantizeLinear", {before, levels.scale, byte(levels.zero)});
    }
    if (levels.zero == 0) levels.values = add("Clip", {levels.values, "", byte(127)});
    levels_[result] = levels;
    return true;
  }

  bool dequantise(const Node& node) {
    const auto found = levels_.find(node.input(0));
    if (found == levels_.end()) return false;
    const Levels levels{found->second.values, node.inputs[1], found->second.zero};
    nodes_.push_back({node.op, {levels.values, levels.scale, byte(levels.zero)}, node.outputs, ""});
    rounded_[node.outputs[0]] = levels;
    if (levels.zero == 0) never_negative_.insert(node.outputs[0]);
    return true;
  }

  // A convolution from levels to levels, or no name if that would not do.
  Name requantised(const Node& conv, const Levels& result, float step) {
    const Node* weights = integer_weights(conv);
    if (weights == nullptr || !conv.find("auto_pad").empty()) return "";
    const Levels& source = rounded_.at(conv.inputs[0]);
    const std::vector<float> scales = constants_[weights->inputs[1]].floats();
    std::vector<float> bias = constants_[conv.input(2)].floats();
    if (!conv.input(2).empty() && bias.size() != scales.size()) return "";
    bias.resize(scales.size());
    std::vector<int32_t> products;
    for (size_t i = 0; i < scales.size(); ++i) {
      const double product = double{constants_[source.scale].floats()[0]} * scales[i];
      const double count = std::nearbyint(bias[i] / product);
      if (!(product > 0 && product <= kCoarsestProduct * step && std::abs(count) < 1 << 30))
        return "";
      products.push_back(int32_t(count));
    }
    Constant values = constants_[weights->inputs[0]];
    Sizes pads = conv.sizes("pads", 4, 0), strides = conv.sizes("strides", 2, 1);
    int64_t groups = conv.number("group", 1);
    if (is_filled(conv) && values.shape[1] < 32 && values.shape[2] * values.shape[3] > 1) {
      values = filled(values, std::exchange(groups, 1));
    }
    Name maps = pixels(source.values), steps = weights->inputs[1],
         sums = constant(kInt32, products);
    const int64_t outputs = values.shape[0];
    const bool in_blocks = takes_blocks(conv, values.shape);
    if (in_blocks) {
      for (Name* each : {&steps, &sums}) *each = add("Tile", {*each, sizes({kBlock / strides[1]})});
      values = blocked(values, strides[1], pads[1]);
      maps = add("Reshape", {maps, sizes({0, 0, -1, values.shape[1]})});
      pads[1] = (pads[1] + kBlock - 1) / kBlock;
      pads[3] = values.shape[3] - 1 - pads[1];
      strides[1] = 1;
    }
    const auto [matrix, zero] = matched(values, source);
    maps =
        add("QLinearConv",
            {maps, source.scale, byte(source.zero), matrix, steps, zero, result.scale,
             byte(result.zero), sums},
            attribute("pads", pads) + attribute("strides", strides) + attribute("group", groups) +
                attribute("dilations", conv.sizes("dilations", 2, 1)) +
                attribute("channels_last", 1) + encoded(kDomain, kMicrosoft));
    return planes(in_blocks ? add("Reshape", {maps, sizes({0, 0, -1, outputs})}) : maps);
  }

  // Whether it is a stem, of an image whose rows are whole blocks of pixels, and pads as usual.
  bool takes_blocks(const Node& conv, const Sizes& weights) {
    const Sizes &image = shapes_[conv.inputs[0]], pads = conv.sizes("pads", 4, 0);
    const int64_t stride = conv.sizes("strides", 2, 1)[1], width = weights[3];
    return weights[1] < kBlock && conv.number("group", 1) == 1 && image.size() == 4 &&
           image[3] > 0 && image[3] % kBlock == 0 && (stride == 1 || stride == 2) &&
           width <= kWidestWindow && width % 2 == 1 && pads[1] == width / 2 &&
           pads[3] == width / 2 && conv.sizes("dilations", 2, 1)[1] == 1;
  }

  static bool is_filled(const Node& conv) {
    const int64_t groups = conv.number("group", 1);
    return groups == 1 || (has_vnni() && groups > 1 && groups <= kMostFilledGroups);
  }

  // One whose result is needed in floating point, as a matrix product.
  bool convolve(const Node& conv) {
    const Node* weights = integer_weights(conv);
    const Sizes shape = constants_[weights != nullptr ? weights->inputs[0] : conv.input(1)].shape;
    const int64_t groups = conv.number("group", 1);
    if (shape.size() != 4 || !conv.find("auto_pad").empty()) return false;
    const bool pointwise = shape[2] == 1 && shape[3] == 1;
    const bool unfolds =
        shape[1] >= kLeastChannels && std::max(shape[2], shape[3]) <= kWidestWindow;
    const auto matrix = [&](const Name& values) {
      return add("Reshape", {transposed(values, {2, 3, 1, 0}), sizes({-1, shape[0]})});
    };
    Name result;
    if (weights != nullptr && is_filled(conv) && (pointwise || unfolds)) {
      const Levels& source = rounded_.at(conv.inputs[0]);
      const auto [values, zero] = matched(filled(constants_[weights->inputs[0]], groups), source);
      const Name maps = pixels(source.values), outside = byte(source.zero);
      result =
          pointwise ? unfolded(conv, shape, maps, outside) : gathered(conv, shape, maps, outside);
      result = add(
          "MatMulIntegerToFloat",
          {result, matrix(values), source.scale, weights->inputs[1], outside, zero, conv.input(2)},
          encoded(kDomain, kMicrosoft));
    } else if (pointwise && groups == 1) {
      result = add("MatMul",
                   {unfolded(conv, shape, pixels(conv.inputs[0]), ""), matrix(conv.inputs[1])});
      if (!conv.input(2).empty()) result = add("Add", {result, conv.inputs[2]});
    } else {
      return false;
    }
    nodes_.push_back({"Transpose", {result}, conv.outputs, attribute("perm", {0, 3, 1, 2})});
    return true;
  }

  // As `unfolded`, in one pass: the pixels' numbers are unfolded, once. Pixel 0 is the outside.
  Name gathered(const Node& conv, const Sizes& weights, const Name& maps, const Name& outside) {
    const Name shape = add("Shape", {maps}), one = constant(kInt64, Sizes{1}, true);
    const Name sides = add("Slice", {shape, sizes({1}), sizes({3})});
    const Name end = add("Add", {add("ReduceProd", {sides}, attribute("keepdims", 0)), one});
    const Name map = add("Concat", {sizes({1}), sides, sizes({1})}, attribute("axis", 0));
    const Name numbers = add("Reshape", {add("Range", {one, end, one}), map});
    const Name windows = add("Squeeze", {unfolded(conv, weights, numbers, ""), sizes({0})});
    const Name rows = add("Reshape", {maps, sizes({0, -1, weights[1] * conv.number("group", 1)})});
    const Name all = add("Pad", {rows, sizes({0, 1, 0, 0, 0, 0}), outside});
    return add("Reshape",
               {add("Gather", {all, windows}, attribute("axis", 1)), sizes({0, 0, 0, -1})});
  }

  // (N, h, w, all that a result's window holds), row by row.
  Name unfolded(const Node& conv, const Sizes& weights, const Name& maps, const Name& outside) {
    const Sizes pads = conv.sizes("pads", 4, 0), strides = conv.sizes("strides", 2, 1),
                dilations = conv.sizes("dilations", 2, 1);
    Name result = maps;
    if (pads != Sizes(4, 0)) {
      result =
          add("Pad", {result, sizes({0, pads[0], pads[1], 0, 0, pads[2], pads[3], 0}), outside});
    }
    for (const int axis : {1, 0}) {
      const int64_t taps = weights[2 + axis],
                    gap = std::clamp<int64_t>(dilations[axis], 0, INT32_MAX);
      if (taps <= 1 && strides[axis] == 1) continue;
      Names parts;
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t end = tap + 1 < taps ? (tap + 1 - taps) * gap : INT32_MAX;
        parts.push_back(add("Slice", {result, sizes({tap * gap}), sizes({end}), sizes({1 + axis}),
                                      sizes({strides[axis]})}));
      }
      result = add("Concat", parts, attribute("axis", 3));
    }
    return result;
  }

  // The DequantizeLinear of a convolution's weights, if both they and its input are integers.
  const Node* integer_weights(const Node& conv) {
    const Node* node = maker(conv.input(1), "DequantizeLinear");
    if (node == nullptr || rounded_.count(conv.inputs[0]) == 0) return nullptr;
    const Constant& values = constants_[node->input(0)];
    const bool fits = values.type == kInt8 && values.shape.size() == 4 &&
                      node->number("axis", 1) == 0 && values.has_a_byte_each() &&
                      is_symmetric(*node) &&
                      int64_t(constants_[node->input(1)].floats().size()) == values.shape[0];
    return fits ? node : nullptr;
  }

  // Weights and their zero point, in a type that cannot saturate with `source`.
  std::pair<Name, Name> matched(const Constant& weights, const Levels& source) {
    const uint8_t zero = source.zero == 0 || has_vnni() ? 0 : 128;
    std::vector<uint8_t> values(weights.bytes.begin(), weights.bytes.end());
    for (uint8_t& value : values) value ^= zero;
    const Type type = zero == 0 ? kInt8 : kUint8;
    return {add("Reshape", {constant(type, values), sizes(weights.shape)}),
            constant(type, std::vector<uint8_t>{zero}, true)};
  }

  bool is_symmetric(const Node& node) {
    const Constant& zero = constants_[node.input(2)];
    return zero.type == kInt8 && !zero.bytes.empty() &&
           zero.bytes.find_first_not_of('\0') == Name::npos;
  }

  // Of a Q or DQ of a whole map; 0 for any other.
  float scale_of(const Node& node) {
    const std::vector<float> scales = constants_[node.input(1)].floats();
    return scales.size() == 1 && is_symmetric(node) ? scales[0] : 0;
  }

  const Node* maker(const Name& name, std::string_view op) const {
    const auto found = makers_.find(name);
    return found != makers_.end() && found->second->op == op ? found->second : nullptr;
  }

  bool is_read_once(const Name& name) {
    return readers_[name].size() == 1 && results_.count(name) == 0;
  }

  std::string needed_nodes() const {
    std::set<Name> needed = results_;
    std::vector<std::string> kept;
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
      const auto is_needed = [&](const Name& name) { return needed.count(name) != 0; };
      if (std::none_of(node->outputs.begin(), node->outputs.end(), is_needed)) continue;
      needed.insert(node->inputs.begin(), node->inputs.end());
      std::string body = encoded(kOperator, node->op) + node->rest;
      for (const Name& name : node->inputs) body += encoded(kNodeInputs, name);
      for (const Name& name : node->outputs) body += encoded(kNodeOutputs, name);
      kept.push_back(encoded(kNodes, body));
    }
    std::string all;
    for (auto node = kept.rbegin(); node != kept.rend(); ++node) all += *node;
    return all;
  }

  Name fresh() { return "integer graph/" + std::to_string(names_++); }

  Name add(std::string op, Names inputs, std::string rest = "") {
    nodes_.push_back({std::move(op), std::move(inputs), {fresh()}, std::move(rest)});
    return nodes_.back().outputs[0];
  }

  Name cast(const Name& name, Type type) { return add("Cast", {name}, attribute("to", type)); }
  Name transposed(const Name& name, const Sizes& axes) {
    return add("Transpose", {name}, attribute("perm", axes));
  }
  Name pixels(const Name& name) { return transposed(name, {0, 2, 3, 1}); }
  Name planes(const Name& name) { return transposed(name, {0, 3, 1, 2}); }

  template <class T>
  Name constant(Type type, const std::vector<T>& values, bool scalar = false) {
    Name name = fresh();
    const std::string_view bytes(reinterpret_cast<const char*>(values.data()),
                                 values.size() * sizeof(T));
    const std::string shape = scalar ? "" : encoded(1, int64_t(values.size()));
    added_ +=
        encoded(kInitializers, shape + encoded(2, type) + encoded(8, name) + encoded(9, bytes));
    return name;
  }
  Name sizes(const Sizes& values) { return constant(kInt64, values); }
  Name byte(uint8_t value) { return constant(kUint8, std::vector<uint8_t>{value}, true); }

  std::string_view graph_;
  std::vector<Node> nodes_;
  std::string added_;  // initializers
  int names_ = 0;
  std::set<Name> results_, never_negative_;
  std::map<Name, Constant> constants_;  // of type 0 for other names
  std::map<Name, Sizes> shapes_;
  std::map<Name, const Node*> makers_;
  std::map<Name, std::vector<const Node*>> readers_;
  std::map<Name, Levels> levels_, rounded_;  // by the result of a Q, and of its DQ
};

// Subgraphs read names from outside, which the rewriting would not follow.
bool is_plain_and_quantised(std::string_view graph) {
  bool quantised = false;
  for (const Field& node : fields(graph, kNodes)) {
    const std::string_view op = field(node.bytes, kOperator).bytes;
    const bool foreign = !field(node.bytes, kDomain).bytes.empty();
    if (foreign || op == "If" || op == "Loop" || op == "Scan" || op == "SequenceMap") return false;
    quantised |= op == "DequantizeLinear";
  }
  return quantised;
}

}  // namespace

std::string with_integer_kernels(std::string_view onnx) {
  try {
    const std::string_view graph = field(onnx, kGraph).bytes;
    if (!is_plain_and_quantised(graph)) return std::string(onnx);
    std::string model = encoded(kGraph, Rewriter(graph).rewritten());
    for (const Field& part : fields(onnx)) {
      if (part.number != kGraph) model += part.whole;
    }
    return model + encoded(kOpsets, encoded(1, kMicrosoft) + encoded(2, 1));
  } catch (const Malformed&) {
    return std::string(onnx);  // ONNX Runtime says what is wrong with it
  }
}

}  // namespace fastbev
