#include "toy.hpp"

#include <cmath>

namespace test {
namespace {

constexpr int32_t kFloat = FASTBEV_FLOAT32;

std::string requoted(std::string json) {
  std::replace(json.begin(), json.end(), '\'', '"');
  return json;
}

template <class Items, class Describe>
std::string joined(const Items& items, Describe describe) {
  std::string all;
  for (const auto& item : items) all += (all.empty() ? "" : ",") + describe(item);
  return all;
}

std::string tensor_json(const Port& port) {
  const char* type = port.dtype == kFloat          ? "float32"
                     : port.dtype == FASTBEV_INT32 ? "int32"
                                                   : "float16";
  return text("'", port.name, "':{'dtype':'", type, "','shape':", json_list(port.shape), "}");
}

std::string grid_json(const Scene& scene, const std::vector<double>& heights = {}) {
  return text("'grid':{'x0':", scene.x0, ",'y0':", scene.y0, ",'cell':", scene.cell,
              ",'rows':", scene.rows, ",'columns':", scene.columns,
              heights.empty() ? "" : ",'heights':" + json_list(heights), "}");
}

std::string camera_json(const fastbev_camera& camera) {
  const fastbev_lens& lens = camera.lens;
  return text("{'name':'", camera.name, "','width':", camera.width, ",'height':", camera.height,
              ",'lens':{'model':'", lens.model == FASTBEV_LENS_FISHEYE ? "fisheye" : "pinhole",
              "','fx':", lens.fx, ",'fy':", lens.fy, ",'cx':", lens.cx, ",'cy':", lens.cy,
              ",'distortion':[0,0,0,0]},'ego_from_camera':", json_list(camera.ego_from_camera),
              "}");
}

std::string graph_json(const Toy::Graph& graph) {
  const auto quoted = [](const std::string& name) { return "'" + name + "'"; };
  return text("{'name':'", graph.name, "','kind':'graph','graph':'", graph.name,
              ".onnx','inputs':[", joined(graph.inputs, quoted), "],'outputs':[",
              joined(graph.outputs, quoted), "]},");
}

std::string stage_json(const char* kind, const std::string& keys) {
  return text("{'name':'", kind, "','kind':'", kind, "',", keys, "},");
}

std::string preprocess_json(const Toy& toy, const char* keys) {
  return stage_json("preprocess",
                    text("'output':'images',", keys, ",'mean':", json_list(toy.preprocessing.mean),
                         ",'deviation':", json_list(toy.preprocessing.deviation)));
}

std::string reference_json(Toy& toy, int frame) {
  const std::string blank = float32_bytes(Values(32 * 32));
  const auto image = [&](const fastbev_camera& camera) {
    const std::string entry = text(camera.name, "_", frame, ".bin");
    const auto seed = static_cast<uint32_t>(toy.entries.size());
    for (const double level : random_values(FASTBEV_UINT8, {kSmallHeight, kSmallWidth, 3}, seed)) {
      toy.entries[entry] += static_cast<char>(static_cast<int>(level));
    }
    return text("{'entry':'", entry, "','width':", kSmallWidth, ",'height':", kSmallHeight, "}");
  };
  const auto sketched = [&](const Port& port) {
    const std::string entry = text(port.name, "_", frame, ".bin");
    toy.entries[entry] = blank;
    return text("'", port.name, "':'", entry, "'");
  };
  const std::string images = joined(toy.scene.cameras, image);
  return text("{'stamp_ns':", frame * 500'000'000,
              ",'world_from_ego':", json_list(pose_at(frame * 0.5)), ",'images':[", images,
              "],'sketches':{", joined(toy.tensors, sketched), "}}");
}

void write_entries(Toy& toy, const char* map_classes, std::string stages) {
  const bool history = stages.find("recall") != stages.npos;
  stages = history ? stages + "{'name':'remember','kind':'remember'}"
                   : stages.substr(0, stages.size() - 1);
  toy.write_graphs();
  toy.entries["decoded_boxes.bin"] = float32_bytes(Values(FASTBEV_BOX_VALUES + 2, 1));
  const bool mapped = *map_classes != 0;
  if (mapped) toy.entries["decoded_map.bin"] = float32_bytes(Values(32 * 32));
  const std::string frames = joined(std::array<int, kToyReferences>{0, 1},
                                    [&](int frame) { return reference_json(toy, frame); });
  toy.entries["manifest.json"] = requoted(
      text("{'format':1,'precision':'", toy.tensors[0].dtype == kFloat ? "float32" : "float16",
           "','classes':['car','person'],'map_classes':[", map_classes, "],", grid_json(toy.scene),
           ",'rig':", rig_json(toy.scene), ",'history_seconds':", history * kHistorySeconds,
           ",'tensors':{", joined(toy.tensors, tensor_json), "},'stages':[", stages,
           "],'verification':{'tolerance':0.01,'frames':[", frames,
           "],'decoded':{'boxes':'decoded_boxes.bin'",
           mapped ? ",'segmentation':'decoded_map.bin'" : "", "}},'about':{}}"));
}

std::string reuse_json() {
  return stage_json("reuse",
                    "'graph':'heads.onnx','inputs':['bev'],'outputs':['maps','segmentation'],"
                    "'tile_graph':'tiles.onnx','tile_inputs':['tile_bev','tile_planes'],"
                    "'tile_outputs':['tile_maps','tile_segmentation'],'signature':'signature',"
                    "'thresholds':[0.25],'mask':'mask.bin','max_age':2,'max_drift':0.5,"
                    "'drift_score':0.1,'doubt':[0.2,0.3],'batch_cost':0.01") +
         stage_json("decode",
                    "'maps':'maps','head':'shared_centres','upsample':true,'max_boxes':8,"
                    "'segmentation':'segmentation'");
}

// Of a layered toy.
LayerList layer_list(Kept kind, int64_t channels) {
  LayerList list;
  const auto buffer = [&](const char* name, const Shape& shape, float scale, bool is_tensor) {
    list.buffers.push_back({name, kind, shape, kind == Kept::kInt8 ? scale : 1, is_tensor, {}});
  };
  const auto floats = [&](const char* name, Kept type, const Shape& shape) {
    list.buffers.push_back({name, type, shape, 1, true, {}});
  };
  const Shape small{3, 5, 8, 32}, grid{1, 18, 23, 16}, wide{1, 18, 23, 32};
  buffer("images", {3, 10, 16, 4}, 0x1p-6f, true);
  buffer("stem", {3, 10, 16, 32}, 0.02f, false);
  buffer("pooled", small, 0.02f, false);
  for (const char* name : {"grouped", "depthwise", "shift"}) buffer(name, small, 0.03f, false);
  list.buffers.push_back(
      {"given", Kept::kFloat32, small, 1, false, random_values(FASTBEV_FLOAT32, small, 9)});
  buffer("features", {3, 5, 8, channels}, 0x1p-6f, true);
  buffer("projected", wide, 0x1p-5f, true);
  buffer("earlier", grid, 0x1p-4f, true);
  buffer("coarse", {1, 9, 12, 16}, 0.03f, false);
  for (const char* name : {"bev", "history"}) buffer(name, grid, 0x1p-5f, true);
  buffer("decoded", wide, 0.04f, false);
  floats("signature", Kept::kFloat32, {1, 18, 23, 1});
  floats("maps", Kept::kFloat32, {1, 18, 23, kToyMaps});
  floats("segmentation", Kept::kFloat32, {1, 18, 23, 2});

  list.add({"image", "constant", "", {"shift"}, 1, 1, 1, 1, {{"given"}}});
  list.add({"image", "stem", "images", {"stem"}, 3}).low = 0;
  list.add({"image", "pool", "stem", {"pooled"}, 3, 2, 1, 1, {}, true, true});
  Values& table =
      list.add({"image", "grouped", "pooled", {"grouped"}, 3, 1, 2, 1, {{"pooled"}, {"shift"}}})
          .table;
  for (int segment = 0; segment < 1024; ++segment) {
    table.insert(table.end(), {segment < 512 ? 0.25 : 1, -0.5});
  }
  list.add({"image", "depthwise", "grouped", {"depthwise"}, 3, 1, 32, 1, {}, true}).high = 2;
  list.add({"image", "features", "depthwise", {"features"}, 1, 1, 1, 1, {}, true});
  list.add({"encoder", "strided", "projected", {"coarse"}, 3, 2});
  list.add({"encoder",
            "dilated",
            "projected",
            {"bev", "history"},
            3,
            1,
            1,
            2,
            {{"coarse", 2}, {"earlier"}}})
      .mask = random_values(FASTBEV_FLOAT32, {18, 23}, 5);
  list.add({"probe", "probe", "bev", {"signature"}});
  list.add({"heads", "decoder", "bev", {"decoded"}, 3}).low = 0;
  list.add({"heads", "maps", "decoded", {"maps"}, 1, 1, 1, 1, {}, true});
  list.add({"heads", "segmentation", "decoded", {"segmentation"}, 1, 1, 1, 1, {}, true});
  return list;
}

Scene toy_scene() {
  Scene scene;
  scene.cameras = {posed_camera("front", 48, 36, 25.3, {1.7, 0.1, 1.5}, 3, 17),
                   posed_camera("left", 32, 20, 14.1, {0.9, 0.8, 1.9}, 52, 28),
                   posed_camera("right", 64, 32, 23.7, {0.8, -0.9, 1.3}, -48, 33)};
  scene.cameras[0].lens.fy = 23.9;
  scene.x0 = -2.13;
  scene.y0 = -3.77;
  scene.cell = 1.25;
  scene.rows = 6;
  scene.columns = 9;
  scene.heights = {0, 0.7};
  return scene;
}

}  // namespace

const Port& Toy::tensor(const std::string& name) const {
  for (const Port& port : tensors) {
    if (port.name == name) return port;
  }
  throw std::runtime_error(text("the toy has no tensor ", name));
}

std::vector<Port> Toy::ports(const std::vector<std::string>& names) const {
  std::vector<Port> found;
  for (const std::string& name : names) found.push_back(tensor(name));
  return found;
}

Toy& Toy::edit(const std::string& from, const std::string& to, const std::string& entry) {
  std::string& manifest = entries.at(entry);
  const size_t at = manifest.find(requoted(from));
  if (at == manifest.npos) FAIL(text(entry, " has no ", from));
  manifest.replace(at, from.size(), requoted(to));
  return *this;
}

Toy& Toy::cut(const std::string& start, const std::string& end) {
  const std::string& manifest = entries.at("manifest.json");
  const size_t first = manifest.find(requoted(start));
  return edit(manifest.substr(first, manifest.find(requoted(end), first) - first), "");
}

Toy& Toy::retype(const Port& port) {
  const Port& old = tensor(port.name);
  edit(tensor_json(old), tensor_json(port));
  tensors[&old - tensors.data()] = port;
  write_graphs();
  return *this;
}

void Toy::write_graphs() {
  for (const Graph& graph : graphs) {
    entries[graph.name + ".onnx"] = onnx_model(ports(graph.inputs), ports(graph.outputs));
  }
}

Toy lifting_toy(int32_t dtype) {
  Toy toy;
  toy.scene = toy_scene();
  toy.scene.cameras[2].lens.model = FASTBEV_LENS_FISHEYE;
  toy.scene.footprint = {-1.03, 2.01, -0.93, 0.87};
  toy.preprocessing = {FASTBEV_FILTER_AREA, FASTBEV_RGB, {120, 110, 100}, {58, 57, 60}};
  toy.fits = {{16, 12, 0, -2}, {16, 10, 0, 0}, {16, 8, 0, 2}};
  toy.decoding.head = FASTBEV_HEAD_SHARED_CENTRES;
  toy.decoding.upsample = 1;
  toy.tensors = {{"images", dtype, {3, 10, 16, 3}},
                 {"earlier", dtype, {1, 6, 9, 4}},
                 {"directions", kFloat, {3, 5, 8, 3}},
                 {"origins", kFloat, {3, 1, 1, 3}},
                 {"spacing", kFloat, {3, 1, 1, 1}},
                 {"features", dtype, {3, 5, 8, 2}},
                 {"depth", dtype, {3, 5, 8, 3}},
                 {"projected", dtype, {1, 6, 9, 4}},
                 {"splatted", dtype, {1, 6, 9, 2}},
                 {"bev", dtype, {1, 6, 9, 4}},
                 {"maps", kFloat, {1, 6, 9, 1 + kToyClasses + 10}},
                 {"segmentation", kFloat, {1, 6, 9, 2}}};
  toy.graphs = {{"image", {"images", "directions", "origins", "spacing"}, {"features", "depth"}},
                {"encoder", {"projected", "splatted", "earlier"}, {"bev"}},
                {"heads", {"bev", "origins"}, {"maps", "segmentation"}}};
  write_entries(
      toy, "'road','lane'",
      preprocess_json(toy, "'filter':'area','order':'rgb'") +
          stage_json("recall", "'output':'earlier','history':'bev'," + grid_json(toy.scene)) +
          stage_json("rays", "'directions':'directions','origins':'origins','spacing':'spacing'") +
          graph_json(toy.graphs[0]) +
          stage_json("project", "'input':'features','output':'projected'," +
                                    grid_json(toy.scene, toy.scene.heights)) +
          stage_json("splat", text("'features':'features','depth':'depth','output':'splatted',",
                                   grid_json(toy.scene, {0}), ",'depths':", json_list(kToyDepths),
                                   ",'z':[-1,1.5]")) +
          graph_json(toy.graphs[1]) + graph_json(toy.graphs[2]) +
          stage_json("decode",
                     "'maps':'maps','head':'shared_centres','upsample':true,'max_boxes':8,"
                     "'segmentation':'segmentation'"));
  return toy;
}

Toy query_toy() {
  Toy toy;
  toy.scene = toy_scene();
  for (fastbev_camera& camera : toy.scene.cameras) {
    camera.width = 30;
    camera.height = 36;
    camera.lens.cx = 14.2;
  }
  toy.preprocessing = {FASTBEV_FILTER_BILINEAR, FASTBEV_BGR, {103, 116, 123}, {57, 58, 59}};
  toy.fits.assign(3, {15, 18, 0, 0});
  toy.decoding.head = FASTBEV_HEAD_QUERIES;
  toy.tensors = {{"images", kFloat, {3, 20, 16, 3}},
                 {"earlier", kFloat, {1, 6, 9, 4}},
                 {"flag", kFloat, {1}},
                 {"can_bus", kFloat, {1, 18}},
                 {"queries", FASTBEV_INT32, {3, 40}},
                 {"positions", kFloat, {3, 40, 2, 2}},
                 {"slots", FASTBEV_INT32, {3, 54}},
                 {"counts", kFloat, {54}},
                 {"features", kFloat, {3, 5, 4, 2}},
                 {"bev", kFloat, {1, 6, 9, 4}},
                 {"maps", kFloat, {1, 1, 11, kToyClasses + 10}}};
  toy.graphs = {
      {"image", {"images"}, {"features"}},
      {"encoder",
       {"features", "earlier", "flag", "can_bus", "queries", "positions", "slots", "counts"},
       {"bev"}},
      {"heads", {"bev"}, {"maps"}}};
  const Scene& scene = toy.scene;
  Values points;
  for (int32_t query = 0; query < scene.rows * scene.columns; ++query) {
    for (const double z : scene.heights) {
      points.insert(points.end(), {scene.x0 + (query % scene.columns + 0.5) * scene.cell,
                                   scene.y0 + (query / scene.columns + 0.5) * scene.cell, z});
    }
  }
  toy.entries["points.bin"] = float32_bytes(points);
  write_entries(
      toy, "",
      preprocess_json(toy, "'filter':'bilinear','order':'bgr','scale':0.5") +
          stage_json("recall",
                     "'output':'earlier','history':'bev','flag':'flag','can_bus':'can_bus'") +
          stage_json("anchors", text("'points':'points.bin','per_pixel':", json_list(kPerPixel),
                                     ",'queries':'queries','positions':'positions',"
                                     "'slots':'slots','counts':'counts'")) +
          graph_json(toy.graphs[0]) + graph_json(toy.graphs[1]) + graph_json(toy.graphs[2]) +
          stage_json("decode", "'maps':'maps','head':'queries','upsample':false,'max_boxes':8"));
  return toy;
}

Toy reuse_toy(const ReuseLayout& layout) {
  Toy toy = lifting_toy();
  toy.entries.clear();
  toy.scene.x0 = layout.x0;
  toy.scene.cell = 0.5;
  const int64_t rows = toy.scene.rows = layout.rows, columns = toy.scene.columns = layout.columns;
  const int64_t batch = layout.batch, side = layout.side;
  toy.tensors = {{"images", layout.dtype, {3, 10, 16, 3}},
                 {"bev", layout.dtype, {1, rows, columns, kToyBev}},
                 {"signature", kFloat, {1, rows, columns, 1}},
                 {"tile_bev", layout.dtype, {batch, side + 2, side + 2, kToyBev}},
                 {"tile_planes", layout.dtype, {batch, side + 2, side + 2, 2}},
                 {"tile_maps", kFloat, {batch, side, side, kToyMaps}},
                 {"tile_segmentation", kFloat, {batch, side, side, 2}},
                 {"maps", kFloat, {1, rows, columns, kToyMaps}},
                 {"segmentation", kFloat, {1, rows, columns, 2}}};
  if (layout.history) {
    toy.tensors.insert(toy.tensors.begin() + 1, {"earlier", layout.dtype, toy.tensor("bev").shape});
  }
  toy.graphs = {{"encoder", {"images"}, {"bev"}},
                {"probe", {"bev"}, {"signature"}},
                {"heads", {"bev"}, {"maps", "segmentation"}},
                {"tiles", {"tile_bev", "tile_planes"}, {"tile_maps", "tile_segmentation"}}};
  toy.entries["mask.bin"] = float32_bytes(Values(rows * columns, 1));
  write_entries(
      toy, "'road','lane'",
      preprocess_json(toy, "'filter':'area','order':'rgb'") +
          (layout.history ? stage_json("recall", "'output':'earlier','history':'bev'") : "") +
          graph_json(toy.graphs[0]) + graph_json(toy.graphs[1]) + reuse_json());
  return toy;
}

Toy layered_toy(Kept kind, int64_t channels, const std::string& left_out) {
  Toy toy = reuse_toy({FASTBEV_FLOAT16});
  toy.entries = {{"mask.bin", toy.entries["mask.bin"]}};
  toy.scene.heights.clear();
  while (int64_t(toy.scene.heights.size()) < 32 / channels) {
    toy.scene.heights.push_back(0.13 * double(toy.scene.heights.size()));
  }
  const Shape grid{1, 18, 23, kToyBev};
  toy.tensors.insert(toy.tensors.begin() + 1, {{"earlier", FASTBEV_FLOAT16, grid},
                                               {"history", FASTBEV_FLOAT16, grid},
                                               {"features", FASTBEV_FLOAT16, {3, 5, 8, channels}},
                                               {"projected", FASTBEV_FLOAT16, {1, 18, 23, 32}}});
  toy.graphs[0] = {"encoder", {"projected", "earlier"}, {"bev", "history"}};
  toy.graphs.push_back({"image", {"images"}, {"features"}});
  write_entries(
      toy, "'road','lane'",
      preprocess_json(toy, "'filter':'area','order':'rgb'") +
          stage_json("recall", "'output':'earlier','history':'history'," + grid_json(toy.scene)) +
          graph_json(toy.graphs.back()) +
          stage_json("project", "'input':'features','output':'projected'," +
                                    grid_json(toy.scene, toy.scene.heights)) +
          graph_json(toy.graphs[0]) + graph_json(toy.graphs[1]) + reuse_json());
  toy.list = layer_list(kind, channels);
  for (LayerList::Buffer& buffer : toy.list.buffers) {
    if (buffer.name != "features" || left_out != "image") continue;
    buffer.type = Kept::kFloat16, buffer.scale = 1;  // as another engine writes it
  }
  toy.list.write(toy.entries, left_out);
  toy.native = true;
  return toy.edit("'name':'reuse'", "'name':'heads'")
      .edit("'verification':{",
            "'layers':{'list':'layers.json','arrays':'layers.bin'},"
            "'verification':{'layers':" +
                toy.list.checksums() + ",");
}

Toy sampling_toy(bool fixed) {
  Toy toy = lifting_toy();
  toy.entries.clear();
  toy.tensors = {{"images", kFloat, {3, 10, 16, 3}},
                 {"poses", kFloat, {1, 3, 3, 4}},
                 {"intrinsics", kFloat, {1, 3, 2, 3}},
                 {"optics", kFloat, {1, 3, FASTBEV_OPTICS}},
                 {"cells", FASTBEV_INT32, {3, 2, 5, 8}},
                 {"sum_of", FASTBEV_INT32, {7}},
                 {"row_of", FASTBEV_INT32, {7}},
                 {"seen", FASTBEV_INT32, {1, 3, 4}},
                 {"features", kFloat, {3, 5, 8, 2}},
                 {"depth", kFloat, {3, 5, 8, 2}},
                 {"values", kFloat, {1, 3, 40, 1, 2}},
                 {"locations", kFloat, {1, 4, 1, 1, 1, 2}},
                 {"weights", kFloat, {1, 4, 1, 1, 1}},
                 {"anchors", kFloat, {1, 3, 4, 1, 2}},
                 {"rows", kFloat, {6, 2}},
                 {"shares", kFloat, {7}},
                 {"splatted", kFloat, {1, 6, 9, 4}},
                 {"sampled", kFloat, {1, 4, 2}},
                 {"pooled", kFloat, {5, 2}},
                 {"maps", kFloat, {1, 6, 9, kToyMaps}}};
  toy.graphs = {
      {"geometry", {"poses", "intrinsics", "optics"}, {"cells", "sum_of", "row_of", "seen"}},
      {"image",
       {"images"},
       {"features", "depth", "values", "locations", "weights", "anchors", "rows", "shares"}},
      {"heads", {"splatted", "sampled", "pooled"}, {"maps"}}};
  write_entries(
      toy, "",
      preprocess_json(toy, "'filter':'area','order':'rgb'") +
          stage_json("calibration",
                     "'ego_from_camera':'poses','intrinsics':'intrinsics','optics':'optics'") +
          graph_json(toy.graphs[0]) + graph_json(toy.graphs[1]) +
          stage_json("splat",
                     "'features':'features','depth':'depth','cells':'cells','heights':2,"
                     "'output':'splatted'") +
          stage_json("deform",
                     "'values':'values','locations':'locations','weights':'weights',"
                     "'anchors':'anchors','seen':'seen','levels':[[5,8]],'output':'sampled'") +
          stage_json("pool",
                     "'rows':'rows','weights':'shares','sum_of':'sum_of','row_of':'row_of',"
                     "'output':'pooled'") +
          graph_json(toy.graphs[2]) +
          stage_json("decode",
                     "'maps':'maps','head':'shared_centres','upsample':true,'max_boxes':8"));
  if (fixed) toy.edit("'graph':'geometry.onnx'", "'when':'calibration','graph':'geometry.onnx'");
  return toy;
}

Scene fitted(const Toy& toy) {
  Scene scene = toy.scene;
  for (size_t n = 0; n < scene.cameras.size(); ++n) {
    fastbev_camera& camera = scene.cameras[n];
    const double scale = 1.0 * toy.fits[n].width / camera.width;
    camera.lens.fx *= scale;
    camera.lens.fy *= scale;
    camera.lens.cx = (camera.lens.cx + 0.5) * scale - 0.5;
    camera.lens.cy = (camera.lens.cy + 0.5) * scale - 0.5 + toy.fits[n].top;
    camera.padding[1] = std::max(toy.fits[n].top, 0);
    camera.height = static_cast<int32_t>(toy.tensor("images").shape[1]);
    camera.width = static_cast<int32_t>(toy.tensor("images").shape[2]);
  }
  return scene;
}

Values camera_poses(const Scene& scene) {
  Values poses;
  for (const fastbev_camera& camera : scene.cameras) {
    poses.insert(poses.end(), camera.ego_from_camera, camera.ego_from_camera + 12);
  }
  return poses;
}

std::string rig_json(const Scene& scene) {
  return text("{'cameras':[", joined(scene.cameras, camera_json),
              "],'footprint':", json_list(scene.footprint), "}");
}

Pose pose_at(double seconds, double speed) {
  constexpr double kTurnRate = 0.2;
  const double yaw = kTurnRate * seconds - 0.3, radius = speed / kTurnRate;
  const double c = std::cos(yaw), s = std::sin(yaw);
  return {c, -s, 0, 4'000'000 + radius * s, s, c, 0, -650'000 - radius * c, 0, 0, 1, 31};
}

}  // namespace test
