// The native engine: its layers, the stages around them, and the lists that it refuses.
#include "support/allocations.hpp"
#include "support/drive.hpp"

using namespace test;

namespace {

using Tensors = std::map<std::string, Values>;
constexpr Kept kKinds[] = {Kept::kInt8, Kept::kFloat16};

fastbev_pipeline_options reusing(int32_t mode) {
  fastbev_pipeline_options options{};
  options.reuse = mode;
  return options;
}

// As the list has them: in levels, and the images with a fourth channel.
Values stored(const Drive& drive, const std::string& name) {
  Values values;
  for (const double value : drive.values(name)) {
    values.push_back(value / drive.toy.list.buffer(name).scale);
    if (name == "images" && values.size() % 4 == 3) values.push_back(0);
  }
  return values;
}

void expect_layers(const Drive& drive, const char* graph, const std::vector<std::string>& inputs,
                   const std::vector<std::string>& outputs) {
  INFO(text(graph));
  Tensors values;
  for (const std::string& name : inputs) values[name] = stored(drive, name);
  drive.toy.list.run(graph, values);
  const bool exact = drive.toy.list.buffer("bev").type == Kept::kInt8;
  for (const std::string& name : outputs) {
    const Values& expected = values[name];
    REQUIRE(std::count(expected.begin(), expected.end(), expected[0]) < 0.8 * expected.size());
    expect_all_near(stored(drive, name), expected, exact ? 0 : 0.02);
  }
}

// Sums in another order may fall to the other side of a tie, but only now and then.
void expect_stored(const Drive& drive, const std::string& name, const Values& halves) {
  INFO(text(name));
  const LayerList::Buffer& buffer = drive.toy.list.buffer(name);
  const Values found = drive.values(name);
  Values expected;
  size_t different = 0;
  for (const double value : halves) {
    expected.push_back(rounded(value, buffer.type, buffer.scale) * buffer.scale);
    different += std::abs(expected.back() - found[expected.size() - 1]) > 0.01;
  }
  REQUIRE((expected != Values(expected.size()) && different <= expected.size() / 100));
  expect_all_near(found, expected, buffer.type == Kept::kInt8 ? buffer.scale : 0.01);
}

void expect_projected(const Drive& drive, const Scene& scene) {
  const Array features = dense(drive.toy.tensor("features"), drive.values("features"));
  const Array bev = dense(drive.toy.tensor("projected"));
  scene.plan({5, 8, FASTBEV_BILINEAR, FASTBEV_OVERLAP_MEAN})
      .project(batched(channels_first(features.tensor())), channels_first(bev.tensor()), nullptr);
  expect_stored(drive, "projected", bev.values());
}

Values warped(const Toy& toy, const Values& history, const Pose& before, const Pose& now) {
  Values motion(12);
  for (int i = 0; i < 12; ++i) {
    for (int k = 0; k < 3; ++k) {
      const double shift = i % 4 == 3 ? now[4 * k + 3] : 0;
      motion[i] += now[4 * k + i / 4] * (before[4 * k + i % 4] - shift);
    }
  }
  const Array pose = dense({"", FASTBEV_FLOAT32, {1, 3, 4}}, motion);
  const Array from = dense(toy.tensor("history"), history), to = dense(toy.tensor("history"));
  const fastbev_motion moving{pose.tensor(), toy.scene.grid(), FASTBEV_BILINEAR};
  const fastbev_tensor input = channels_first(from.tensor()), output = channels_first(to.tensor());
  REQUIRE_OK(fastbev_warp(&moving, &input, &output, nullptr));
  return to.values();
}

fastbev_status try_edited(Toy toy, const std::string& from, const std::string& to) {
  return try_bundle(toy.edit(from, to, "layers.json").bytes());
}

}  // namespace

TEST_CASE("the_native_engine_computes_what_its_layer_list_says") {
  for (const Kept kind : kKinds) {
    Drive drive(layered_toy(kind), reusing(FASTBEV_REUSE_ALL_TILES));
    drive.step(0.0);
    REQUIRE(drive.step(0.5).result.history_age > 0);
    expect_layers(drive, "image", {"images"}, {"features"});
    expect_layers(drive, "encoder", {"projected", "earlier"}, {"bev", "history"});
    expect_layers(drive, "probe", {"bev"}, {"signature"});
    expect_layers(drive, "heads", {"bev"}, {"maps", "segmentation"});
    REQUIRE((drive.engine.loaded == 0 && drive.engine.runs == 0));
  }
}

TEST_CASE("the_native_engine_s_images_and_projections_are_those_of_the_operators") {
  for (const int64_t channels : {16, 8, 4}) {
    INFO(text(channels, " channels"));
    Drive drive(layered_toy(Kept::kInt8, channels));
    Shot shot(drive.toy.scene, 0);
    drive.step(shot).expect(FASTBEV_OK, 0);
    const Array images = dense(drive.toy.tensor("images"));
    const fastbev_tensor input = channels_first(images.tensor());
    REQUIRE_OK(fastbev_preprocess(&drive.toy.preprocessing, shot.images.data(),
                                  drive.toy.fits.data(), &input, nullptr));
    expect_stored(drive, "images", images.values());
    Scene scene = fitted(drive.toy);
    expect_projected(drive, scene);

    scene.cameras[0].ego_from_camera[7] += 0.11;
    const Values poses = camera_poses(scene);
    Shot moved(drive.toy.scene, 0.1);
    moved.frame.ego_from_camera = poses.data();
    drive.step(moved).expect(FASTBEV_OK, 0);
    expect_projected(drive, scene);
  }
}

TEST_CASE("the_native_engine_recalls_each_history_from_where_it_wrote_it") {
  for (const Kept kind : kKinds) {
    for (const int32_t places : {16, 5}) {  // with 5, a frame writes the place that it recalls
      fastbev_pipeline_options options{};
      options.history_frames = places;
      Drive drive(layered_toy(kind), options);
      std::vector<Values> histories;
      for (int tenth = 0; tenth < 8; ++tenth) {
        const double age = drive.step(tenth / 10.0).result.history_age;
        histories.push_back(drive.values("history"));
        REQUIRE((age > 0) == (tenth >= 4));
        const int then = tenth - int(std::lround(10 * age));
        if (age == 0) {
          REQUIRE(drive.values("earlier") == Values(histories[0].size()));
        } else {
          expect_stored(
              drive, "earlier",
              warped(drive.toy, histories[then], pose_at(then / 10.0), pose_at(tenth / 10.0)));
        }
      }
    }
  }
}

TEST_CASE("the_native_engine_gives_the_same_bits_on_any_stream_and_with_frames_in_flight") {
  for (const Kept kind : kKinds) {
    const Toy toy = layered_toy(kind);
    fastbev_pipeline_options options =
        reusing(kind == Kept::kInt8 ? FASTBEV_REUSE_ALWAYS : FASTBEV_REUSE_ON);
    const std::vector<Outcome> expected = Drive(toy, options).follow(0, 8);
    REQUIRE((!expected.back().boxes.empty() && expected[6] != expected[7]));
    REQUIRE(Drive(toy, options, Drive::kDefaultStream).follow(0, 8) == expected);
    options.timers = 1;
    Drive drive(toy, options);
    for (int tenth = 0; tenth < 8; tenth += 2) {
      const Shot first(toy.scene, tenth / 10.0), second(toy.scene, (tenth + 1) / 10.0);
      REQUIRE_OK(fastbev_pipeline_submit(drive.pipeline, &first.frame));
      REQUIRE_OK(fastbev_pipeline_submit(drive.pipeline, &second.frame));
      REQUIRE((drive.collect() == expected[tenth] && drive.collect() == expected[tenth + 1]));
    }
  }
}

TEST_CASE("alone_the_native_engine_allocates_nothing_in_a_frame") {
  Drive drive(layered_toy(Kept::kInt8), reusing(FASTBEV_REUSE_ALWAYS));
  const Shot shots[] = {{drive.toy.scene, 0}, {drive.toy.scene, 1}};
  Values poses = camera_poses(drive.toy.scene);
  poses[3] += 0.1;
  const size_t at_start = heap_allocations();
  for (int index = 0; index < 12; ++index) {
    fastbev_frame frame = shots[index % 2].frame;
    std::copy_n(shots[0].frame.world_from_ego, 12, frame.world_from_ego);
    frame.stamp_ns = index * 100'000'000;
    frame.ego_from_camera = index % 3 == 2 ? poses.data() : nullptr;
    fastbev_result result;
    REQUIRE_OK(fastbev_pipeline_step(drive.pipeline, &frame, &result));
  }
  REQUIRE_NEAR(heap_allocations() - at_start, 0, 0);
}

TEST_CASE("the_native_engine_reuses_the_tiles_that_did_not_change") {
  Toy toy = layered_toy(Kept::kInt8);
  toy.edit("'drift_score':0.1,'doubt':[0.2,0.3]", "'drift_score':1")
      .edit("'max_age':2", "'max_age':0.25");
  Drive drive(toy, reusing(FASTBEV_REUSE_ALWAYS)), whole(toy);
  const auto step = [&](int tenth, bool changed) {
    Shot shot(toy.scene, 0);
    shot.frame.stamp_ns += tenth * 100'000'000;
    if (changed) shot.fill(1, Shot(toy.scene, 1).pixels[1]);
    REQUIRE(whole.step(shot).result.work_share == 1);
    const fastbev_result result = drive.step(shot).result;
    REQUIRE((result.tile_count == 30 && result.work_share == result.tiles_computed / 30.0));
    return result.tiles_computed;
  };
  REQUIRE((step(0, false) == 30 && step(1, false) == 0));
  const Values before = whole.values("segmentation");
  expect_all_near(drive.values("maps"), whole.values("maps"), 1e-5);
  expect_all_near(drive.values("segmentation"), before, 0);

  const int32_t computed = step(2, true);
  REQUIRE((computed > 0 && computed < 30));
  const Values found = drive.values("segmentation"), now = whole.values("segmentation");
  int fresh = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    REQUIRE((found[i] == now[i] || found[i] == before[i]));
    fresh += found[i] != before[i];
  }
  REQUIRE((fresh > 0 && step(3, true) == 30));
  REQUIRE(drive.values("maps") == whole.values("maps"));
}

TEST_CASE("a_graph_that_is_left_out_goes_to_the_other_engine") {
  const Toy toy = layered_toy(Kept::kFloat16, 16, "probe");
  Drive drive(toy, reusing(FASTBEV_REUSE_ALL_TILES));
  const int runs = drive.engine.runs;
  drive.step(0.0);
  REQUIRE((drive.engine.loaded == 1 && drive.engine.runs == runs + 1));
  expect_layers(drive, "heads", {"bev"}, {"maps", "segmentation"});

  const OpenBundle bundle = open_bundle(toy.bytes());
  const char* reason = "";
  REQUIRE_OK(fastbev_bundle_left_out(bundle.get(), 2, &reason));
  REQUIRE(reason == nullptr);
  REQUIRE_OK(fastbev_bundle_left_out(bundle.get(), 5, &reason));
  REQUIRE(reason == std::string("it has attention"));
  REQUIRE_INVALID(fastbev_bundle_left_out(bundle.get(), 9, &reason));
  fastbev_pipeline* none = nullptr;
  REQUIRE_REFUSED_NAMING(fastbev_pipeline_open(bundle.get(), nullptr, &drive.options, &none),
                         FASTBEV_INVALID_ARGUMENT, "probe (it has attention)");
}

TEST_CASE("an_engine_of_the_caller_s_own_still_gets_every_graph") {
  for (const bool newer : {false, true}) {
    Toy toy = layered_toy(Kept::kInt8);
    if (newer) toy.edit("'version':1", "'version':2", "layers.json");
    toy.native = newer;
    Drive drive(toy);
    drive.step(0.0);
    REQUIRE((drive.engine.loaded == 5 && drive.tensor("bev").dtype == FASTBEV_FLOAT16));
  }
}

TEST_CASE("a_tensor_in_the_native_engine_s_own_form_can_only_be_copied") {
  Drive drive(layered_toy(Kept::kInt8));
  fastbev_tensor tensor;
  for (const char* name : {"images", "bev", "history", "tile_bev"}) {
    REQUIRE_REFUSED_NAMING(fastbev_pipeline_tensor(drive.pipeline, name, &tensor),
                           FASTBEV_INVALID_ARGUMENT, "fastbev_pipeline_read");
  }
  REQUIRE_INVALID(fastbev_pipeline_read(drive.pipeline, "bev", &tensor, sizeof tensor));
}

TEST_CASE("a_profile_has_every_layer_of_a_frame_once") {
  Drive drive(layered_toy(Kept::kInt8), reusing(FASTBEV_REUSE_ALWAYS));
  const Outcome fresh = drive.step(0.0);
  const Shot shot(drive.toy.scene, 0.5);
  const fastbev_launch* launches = nullptr;
  int32_t count = 0, layers = 0;
  REQUIRE_OK(fastbev_pipeline_profile(drive.pipeline, &shot.frame, &launches, &count));
  for (const fastbev_launch* each = launches; each < launches + count; ++each) {
    layers += each->layer_count;
    REQUIRE((each->microseconds > 0 && each->bytes_read > 0));
    if (each->stage != std::string("project")) continue;
    REQUIRE((each->bytes_read == 3 * 5 * 8 * 16 && each->bytes_written == 18 * 23 * 32));
  }
  REQUIRE(layers == int(drive.toy.list.layers.size()) - 1);  // one is constant
  REQUIRE(drive.step(0.0) == fresh);
}

HOST_TEST_CASE("a_layer_list_that_does_not_add_up_is_refused") {
  const Toy toy = layered_toy(Kept::kInt8);
  const char* const edits[][3] = {
      {"'name':'pool'", "'name':'stem'", "an earlier layer's"},
      {"'name':'stem'", "'name':'st\\nem'", "printable"},
      {"'elements':1920", "'elements':1921", "elements"},
      {"'tensor':'bev'", "'tensor':'history'", "another buffer"},
      {"'tensor':'maps'", "'tensor':'nothing'", "no tensor"},
      {"'tensor':'maps',", "", "never writes"},
      {"'features','type':'int8'", "'features','type':'float32'", "a form that a stage cannot use"},
      {"'maps','type':'float32'", "'maps','type':'float16'", "a form that a stage cannot use"},
      {"'stem','type':'int8'", "'stem','type':'int32'", "int32"},
      {"'input':{'buffer':0", "'input':{'buffer':99", "whole number"},
      {"'input':{'buffer':2", "'input':{'buffer':4", "no earlier layer"},
      {"'outputs':[{'buffer':4", "'outputs':[{'buffer':3", "something else writes"},
      {"[3,10,16,4]", "[3,10,8,8]", "multiple of 16 bytes"},
      {"[3,10,16,4]", "[3,11,16,4]", "covers"},
      {"[3,10,16,4]", "[1,30,16,4]", "other images"},
      {"[3,10,16,4]", "[3,65536,65536,4]", "2^31"},
      {"'size':[3,3]", "'size':[3,2]", "bytes, expected"},
      {"'stride':[1,1]", "'stride':[0,1]", "whole number"},
      {"'stride':[1,1]", "'stride':[1024,1]", "off the map"},
      {"'stride':[2,2],'padding':[1,1]", "'stride':[2,2],'padding':[3,1]", "holds no pixel"},
      {"'size':[3,3]", "'size':[1024,1024]", "terms"},
      {"'groups':2", "'groups':3", "divide"},
      {"'weights':[", "'weights':[8,0],'unused':[", "multiple of 16"},
      {"'weights':[", "'weights':[16,99999999],'unused':[", "whole number"},
      {"'stage':'image'", "'stage':'project'", "stages with a graph"},
      {"'first':0", "'first':1", "whole number"}};
  for (const auto& [from, to, mention] : edits) {
    INFO(text(to));
    REQUIRE_REFUSED_NAMING(try_edited(toy, from, to), FASTBEV_BAD_FORMAT, mention);
  }
  const std::string& json = toy.entries.at("layers.json");
  const auto with_word = [&](const std::string& key, uint32_t word) {
    Toy changed = toy;
    const size_t offset = std::stoul(json.substr(json.find('"' + key + "\":[") + key.size() + 4));
    changed.entries["layers.bin"].replace(offset, 4, reinterpret_cast<const char*>(&word), 4);
    return try_bundle(changed.bytes());
  };
  for (const char* key : {"multipliers", "biases", "table", "mask", "scale", "inverse_scale"}) {
    REQUIRE_REFUSED_NAMING(with_word(key, 0x7f800000), FASTBEV_BAD_FORMAT, "not finite");
  }
  REQUIRE_REFUSED_NAMING(with_word("range", 0x7fc00000), FASTBEV_BAD_FORMAT, "rise");
  REQUIRE_REFUSED_NAMING(with_word("scale", 0), FASTBEV_BAD_FORMAT, "positive");
  REQUIRE_REFUSED_NAMING(with_word("rows", 8), FASTBEV_BAD_FORMAT, "misplaced");
  REQUIRE_REFUSED_NAMING(with_word("columns", -16), FASTBEV_BAD_FORMAT, "misplaced");
  REQUIRE_REFUSED_NAMING(with_word("rows", 1 << 30), FASTBEV_BAD_FORMAT, "covers");
}
