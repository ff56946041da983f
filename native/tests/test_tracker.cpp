// The tracker, alone and in a pipeline, and the map's probabilities.
#include <cstring>
#include <random>
#include <set>

#include "fastbev_pipeline.hpp"
#include "support/allocations.hpp"
#include "support/street.hpp"

using namespace test;

namespace {

using Tracks = std::vector<fastbev_track>;

struct Object {
  double x, y, vx = NAN, vy = NAN;  // in the frame of pose_at(0)
  double yaw = 0, length = 4.5, score = 0.9;
  int32_t label = 0;
};

// Seen from a vehicle that drives round a bend.
struct Watcher {
  static Pose pose(double seconds) {
    return moved(6 * seconds, seconds * seconds / 4, seconds / 9);
  }

  Tracks see(double seconds, const std::vector<Object>& objects) {
    std::vector<float> boxes, scores;
    std::vector<int32_t> labels;
    const Pose now = pose(seconds);
    const double turn = seconds / 9, c = std::cos(turn), s = std::sin(turn);
    for (const Object& each : objects) {
      const Point at = to_ego(now, to_world(pose_at(0), {each.x, each.y, 0.8}));
      for (const double value : {at[0], at[1], at[2], each.length, 1.8, 1.5, each.yaw - turn,
                                 c * each.vx + s * each.vy, c * each.vy - s * each.vx}) {
        boxes.push_back(float(value));
      }
      scores.push_back(float(each.score));
      labels.push_back(each.label);
    }
    fastbev_tracker_frame frame{kEpochNs + int64_t(seconds * 1e9),
                                {},
                                int32_t(objects.size()),
                                boxes.data(),
                                scores.data(),
                                labels.data()};
    std::copy(now.begin(), now.end(), frame.world_from_ego);
    const fastbev::Tracks found = tracker.step(frame);
    return {found.begin(), found.end()};
  }

  static double gap(const fastbev_track& track, double seconds, double x, double y) {
    const Point at = to_ego(pose(seconds), to_world(pose_at(0), {x, y, 0.8}));
    return std::hypot(track.box[0] - at[0], track.box[1] - at[1]);
  }

  fastbev::Tracker tracker{64};
};

Tracks tracks_of(const Drive& drive) {
  fastbev::Tracks found;
  REQUIRE_OK(fastbev_pipeline_tracks(drive.pipeline, &found.data, &found.count));
  return {found.begin(), found.end()};
}

bool same(const Tracks& a, const Tracks& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof a[0]) == 0;
}

fastbev_pipeline_options sure_boxes() {
  fastbev_pipeline_options options{};
  options.min_score = 0.5;
  options.reuse = FASTBEV_REUSE_OFF;
  return options;
}

}  // namespace

static_assert(sizeof(fastbev_track) == 72, "the Python package reads it by its layout");

HOST_TEST_CASE("a_track_follows_a_start_a_stop_and_a_turn_at_once") {
  const std::function<Object(double)> paths[] = {
      [](double t) { return Object{2 * std::pow(std::max(t - 3, 0.0), 2), 5}; },
      [](double t) { return Object{0.15 * std::max(t - 3, 0.0), 5}; },
      [](double t) {
        const double braking = std::clamp(t - 3, 0.0, 2.5);
        return Object{20 * (std::min(t, 3.0) + braking) - 4 * braking * braking - 50, 5};
      },
      [](double t) {
        return Object{15 * std::sin(0.6 * t), -15 * std::cos(0.6 * t), NAN, NAN, 0.6 * t};
      },
      [](double t) { return Object{9, 3 * std::max(t - 3, 0.0), NAN, NAN, 0, 0.6}; }};
  for (size_t path = 0; path < std::size(paths); ++path) {
    for (const int rate : {2, 10, 30}) {
      for (const bool velocities : {false, true}) {
        INFO(text("path ", path, " at ", rate, " Hz, velocities ", velocities));
        Watcher watcher;
        for (int frame = 0; frame < 7 * rate; ++frame) {
          const double now = double(frame) / rate;
          Object object = paths[path](now);
          if (const Object before = paths[path](now - 0.5); velocities) {  // as a network's lag
            object.vx = 2 * (object.x - before.x);
            object.vy = 2 * (object.y - before.y);
          }
          const Tracks tracks = watcher.see(now, {object});
          REQUIRE((tracks.size() == 1 && tracks[0].id == 0 && !tracks[0].coasting));
          REQUIRE(Watcher::gap(tracks[0], now, object.x, object.y) < 0.2);
          REQUIRE_NEAR(tracks[0].age, now, 1e-5);
        }
      }
    }
  }
}

HOST_TEST_CASE("a_standing_track_is_steadier_than_its_box_and_ignores_a_stray_one") {
  Watcher watcher;
  for (int frame = 0; frame < 40; ++frame) {
    const double now = frame / 10.0, error = frame == 30 ? 0.9 : frame % 2 ? 0.1 : -0.1;
    const Tracks tracks = watcher.see(now, {{20 + error, 4, 0, 0}});
    REQUIRE((tracks.size() == 1 && tracks[0].id == 0));
    REQUIRE((frame < 3 || Watcher::gap(tracks[0], now, 20, 4) < (frame < 30 ? 0.03 : 0.3)));
  }
}

HOST_TEST_CASE("a_standing_track_follows_the_second_of_two_jumps") {
  Watcher watcher;
  for (int frame = 0; frame < 13; ++frame) {
    const double now = frame / 10.0, x = 20 + 0.5 * std::clamp(frame - 9, 0, 3);
    const Tracks tracks = watcher.see(now, {{x, 4, 0, 0}, {5 * now, -9, 5, 0}});
    REQUIRE((tracks[0].id == 0 && (Watcher::gap(tracks[0], now, x, 4) < 0.2) == (frame != 10)));
  }
}

HOST_TEST_CASE("a_model_that_says_that_everything_stands_is_not_believed") {
  for (const int rate : {2, 10}) {
    Watcher watcher;
    watcher.see(0, {{0, 0, 5, 0}});
    watcher.tracker.reset();
    for (int frame = 0; frame < 3 * rate; ++frame) {
      const double now = double(frame) / rate;
      const Tracks tracks = watcher.see(now, {{9 * now, 3, 0.02, 0}});
      REQUIRE((tracks.size() == 1 && tracks[0].id == 0));
      if (now >= 1) REQUIRE_NEAR(std::hypot(tracks[0].box[7], tracks[0].box[8]), 9, 0.3);
    }
  }
}

HOST_TEST_CASE("a_track_finds_a_velocity_and_coasts_through_an_occlusion") {
  Watcher watcher;
  float sigma = 0;
  for (int frame = 0; frame <= 36; ++frame) {
    const double now = frame / 10.0;
    const bool hidden = frame > 20 && frame < 36;
    const Object car{8 * now, 3};
    const Tracks tracks = watcher.see(now, hidden ? std::vector<Object>{} : std::vector{car});
    if (frame == 30) continue;  // just a second, which may round either way
    REQUIRE(tracks.size() == size_t{!hidden || frame < 30});
    if (tracks.empty()) continue;
    const fastbev_track& track = tracks[0];
    REQUIRE(
        (track.id == 0 && track.coasting == hidden && (!hidden || track.position_sigma > sigma)));
    REQUIRE(Watcher::gap(track, now, car.x, car.y) < 0.2);
    REQUIRE_NEAR(track.unseen, hidden ? now - 2 : 0, 1e-5);
    REQUIRE_NEAR(track.box[6], -now / 9, 1e-5);
    if (frame >= 10) REQUIRE_NEAR(track.box[8], -8 * std::sin(now / 9), 0.1);
    sigma = track.position_sigma;
  }
  REQUIRE(watcher.see(6.1, {{8 * 6.1, 3}})[0].id == 1);  // too long after
  REQUIRE(watcher.see(6.1, {{8 * 6.1, 3}})[0].id == 2);  // the stamp did not rise
  REQUIRE(watcher.see(6.2, {}).empty());                 // one box is not enough to coast on
  watcher.tracker.reset();
  REQUIRE(watcher.see(6.3, {{8 * 6.3, 3}})[0].id == 0);
}

HOST_TEST_CASE("tracks_keep_to_their_objects_in_any_order_of_boxes") {
  Watcher watcher;
  std::mt19937 random(0);
  std::vector<int64_t> ids(16, -1);
  for (int frame = 0; frame < 12; ++frame) {
    const double now = frame / 2.0;
    // Walkers who cross, a thing of another class in their way, and a row of parked cars.
    std::vector<Object> all{{now * 1.4 - 4, 0, NAN, NAN, 0, 0.6},
                            {4 - now * 1.4, 0.3, NAN, NAN, 0, 0.6},
                            {0, 0, NAN, NAN, 0, 0.6, 0.9, 8}};
    while (all.size() < ids.size()) all.push_back({15, 2.6 * double(all.size())});
    std::vector<size_t> order;
    for (size_t n = 0; n < all.size(); ++n) {
      if (n < 3 || (n + frame) % 3 != 0) order.push_back(n);
    }
    std::shuffle(order.begin(), order.end(), random);
    std::vector<Object> seen;
    for (const size_t n : order) seen.push_back(all[n]);
    const Tracks tracks = watcher.see(now, seen);
    for (size_t row = 0; row < order.size(); ++row) {
      int64_t& id = ids[order[row]];
      if (id < 0) id = tracks[row].id;
      REQUIRE((tracks[row].id == id && tracks[row].label == seen[row].label));
    }
  }
  REQUIRE(std::set(ids.begin(), ids.end()).size() == ids.size());
}

HOST_TEST_CASE("a_tracker_stays_finite_and_allocates_nothing_whatever_it_is_given") {
  constexpr int kMost = 37;
  const float extremes[] = {0, -0.f, 1e-40f, 1, -1, 149, 9990, -9990, 1e19f, 3e38f, -3e38f};
  const int64_t steps[] = {1, 1'000'000, 100'000'000, 100'000'000, 500'000'000, 2'300'000'000, 0};
  fastbev::Tracker tracker(kMost);
  std::mt19937 random(1);
  float boxes[kMost][FASTBEV_BOX_VALUES] = {}, scores[kMost];
  int32_t labels[kMost];
  fastbev_tracker_frame frame{INT64_MIN, {1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0}, 0, boxes[0], scores,
                              labels};
  int followed = 0, coasted = 0;
  const size_t before = heap_allocations();
  for (int index = 0; index < 4000; ++index) {
    frame.stamp_ns =
        index == 2000 ? INT64_MAX / 2 : frame.stamp_ns + steps[random() % std::size(steps)];
    frame.world_from_ego[3] = random() % 50 == 0 ? 9e11 : 0;
    frame.box_count = int32_t(random() % (kMost + 1));
    for (int row = 0; row < kMost; ++row) {
      for (float& value : boxes[row]) {
        value = random() % 9 == 0 ? extremes[random() % std::size(extremes)]
                                  : float(random() % 300) / 50;
      }
      if (random() % 2) boxes[row][7] = NAN;
      scores[row] = float(random() % 5) / 4;
      labels[row] = random() % 9 == 0 ? int32_t(random()) : 0;
    }
    const fastbev::Tracks tracks = tracker.step(frame);
    REQUIRE((tracks.count >= frame.box_count && tracks.count <= 2 * kMost));
    for (int32_t n = 0; n < tracks.count; ++n) {
      const fastbev_track& track = tracks[n];
      for (const float value : track.box) REQUIRE(std::isfinite(value));
      REQUIRE(std::isfinite(track.position_sigma + track.velocity_sigma + track.age + track.score));
      REQUIRE((track.coasting == (n >= frame.box_count) &&
               (track.coasting || track.label == labels[n])));
      for (int32_t other = 0; other < n; ++other) REQUIRE(tracks[other].id != track.id);
      followed += track.age > 0;
      coasted += track.coasting;
    }
  }
  REQUIRE((heap_allocations() == before && coasted > 1000 && followed > 2 * coasted / 3));
}

HOST_TEST_CASE("a_tracker_refuses_a_bad_frame_and_goes_on") {
  fastbev_tracker* none = nullptr;
  REQUIRE_INVALID(fastbev_tracker_open(0, &none));
  REQUIRE_INVALID(fastbev_tracker_open(FASTBEV_MAX_BOXES + 1, &none));
  REQUIRE_INVALID(fastbev_tracker_open(1, nullptr));
  REQUIRE_INVALID(fastbev_tracker_reset(none));
  fastbev_tracker_close(none);
  Watcher watcher;
  watcher.see(0, {{5, 5}});
  for (const Object& bad : {Object{NAN, 5},
                            {5, 5, INFINITY, 0},
                            {5, 5, 0, 0, NAN},
                            {5, 5, 0, 0, 0, 4, 1.5},
                            {5, 5, 0, 0, 0, 4, NAN}}) {
    REQUIRE_ERROR(watcher.see(9, {bad}), FASTBEV_INVALID_ARGUMENT);
  }
  REQUIRE_ERROR(watcher.see(9, std::vector<Object>(65, {5, 5})), FASTBEV_INVALID_ARGUMENT);
  fastbev_tracker_frame frame{};
  REQUIRE_ERROR(watcher.tracker.step(frame), FASTBEV_INVALID_ARGUMENT);  // for its pose
  frame.world_from_ego[0] = frame.world_from_ego[5] = frame.world_from_ego[10] = 1;
  frame.box_count = 1;
  REQUIRE_ERROR(watcher.tracker.step(frame), FASTBEV_INVALID_ARGUMENT);
  REQUIRE(watcher.see(0.1, {{5, 5}})[0].id == 0);
}

TEST_CASE("a_pipelines_tracks_end_with_a_break_and_outlast_a_bad_pose") {
  Street street(reuse_toy(), sure_boxes());
  const fastbev_track* none = nullptr;
  int32_t count = 0;
  REQUIRE_REFUSED(fastbev_pipeline_tracks(street.drive.pipeline, &none, &count),
                  FASTBEV_OUT_OF_ORDER);
  const Point at = street.centre(9 * street.drive.toy.scene.columns + 13);
  const auto id_at = [&](double seconds, double off = 0) {
    street.things = {{at[0] + off, at[1]}};
    const Outcome outcome = street.step(seconds, moved(seconds));
    REQUIRE_NEAR(outcome.boxes.at(0), at[0] + off - seconds, 1e-4);  // the box stays as it is
    REQUIRE(tracks_of(street.drive).size() == 1);
    return tracks_of(street.drive)[0].id;
  };
  REQUIRE((id_at(0) == 0 && id_at(0.1) == 0 && id_at(0.2) == 0 && id_at(0.3, 0.1) == 0));
  REQUIRE_OK(
      fastbev_pipeline_submit(street.drive.pipeline, &street.shoot(0.35, moved(0.35)).frame));
  REQUIRE_NEAR(tracks_of(street.drive).at(0).age, 0.3, 1e-6);  // they outlast a submit
  REQUIRE(tracks_of(street.drive)[0].box[0] < at[0] + 0.08 - 0.3);
  street.drive.collect();

  fastbev_frame frame = street.shoot(0.4, moved(0.4)).frame;
  frame.world_from_ego[3] = NAN;
  fastbev_result result;
  REQUIRE_REFUSED(fastbev_pipeline_step(street.drive.pipeline, &frame, &result), FASTBEV_DEGRADED);
  REQUIRE((tracks_of(street.drive).size() == 1 && tracks_of(street.drive)[0].id == 1));
  REQUIRE(id_at(0.5) == 0);
  street.things.clear();
  REQUIRE((street.step(0.6, moved(0.6)).boxes.empty() && tracks_of(street.drive).at(0).coasting));
  street.step(0.7, moved(0.7, 40));
  REQUIRE(tracks_of(street.drive).empty());
  REQUIRE((id_at(0.8) == 2 && id_at(0.75) == 3));
  REQUIRE_OK(fastbev_pipeline_reset(street.drive.pipeline));
  REQUIRE(id_at(0.85) == 0);
}

TEST_CASE("frames_in_flight_get_their_own_tracks_and_probabilities") {
  const Toy toy = lifting_toy();
  fastbev_pipeline_options graphed{};
  graphed.cuda_graph = device() != FASTBEV_HOST;
  Drive stepped(toy), overlapped(toy, graphed);
  std::vector<std::unique_ptr<Shot>> shots;
  for (int n = 0; n < 6; ++n) shots.push_back(std::make_unique<Shot>(toy.scene, n / 4.0));
  shots[2]->images[1].data = nullptr;
  constexpr size_t kReset = 4;

  fastbev_tensor chances;
  REQUIRE_OK(fastbev_pipeline_submit(overlapped.pipeline, &shots[0]->frame));
  REQUIRE_REFUSED(fastbev_pipeline_keep_probabilities(overlapped.pipeline), FASTBEV_OUT_OF_ORDER);
  overlapped.collect();
  REQUIRE_REFUSED(fastbev_pipeline_probabilities(overlapped.pipeline, &chances),
                  FASTBEV_OUT_OF_ORDER);
  REQUIRE_OK(fastbev_pipeline_keep_probabilities(overlapped.pipeline));
  REQUIRE_OK(fastbev_pipeline_reset(overlapped.pipeline));

  int lost = 0;
  REQUIRE_OK(fastbev_pipeline_submit(overlapped.pipeline, &shots[0]->frame));
  for (size_t n = 0; n < shots.size(); ++n) {
    if (n == kReset) REQUIRE_OK(fastbev_pipeline_reset(stepped.pipeline));
    if (n + 1 == kReset) REQUIRE_OK(fastbev_pipeline_reset(overlapped.pipeline));
    if (n + 1 < shots.size())
      REQUIRE_OK(fastbev_pipeline_submit(overlapped.pipeline, &shots[n + 1]->frame));
    const Outcome outcome = stepped.step(*shots[n]);
    REQUIRE((overlapped.collect() == outcome && !outcome.scores.empty()));
    REQUIRE(same(tracks_of(overlapped), tracks_of(stepped)));
    REQUIRE((n != kReset || tracks_of(overlapped)[0].id == 0));

    REQUIRE_OK(fastbev_pipeline_probabilities(overlapped.pipeline, &chances));
    const Values logits = stepped.values("segmentation");
    const size_t layers = chances.shape[0], cells = logits.size() / layers;
    REQUIRE((chances.shape[1] == toy.scene.rows && chances.shape[2] == toy.scene.columns));
    for (size_t i = 0; i < logits.size(); ++i) {
      const float value = static_cast<const float*>(chances.data)[i];
      REQUIRE(std::isnan(value) == (outcome.segmentation[i] == FASTBEV_LOST));
      lost += std::isnan(value);
      if (!std::isnan(value))
        REQUIRE_NEAR(value, 1 / (1 + std::exp(-logits[i % cells * layers + i / cells])), 1e-6);
    }
  }
  REQUIRE(lost > 0);
}

TEST_CASE("tracks_are_the_same_however_seldom_they_are_asked_for") {
  const Toy toy = lifting_toy();
  Drive asked(toy), stepped(toy), overlapped(toy);
  std::vector<std::unique_ptr<Shot>> shots;
  for (int n = 0; n < 6; ++n) {
    const Shot& shot = *shots.emplace_back(std::make_unique<Shot>(toy.scene, n / 10.0));
    asked.step(shot);
    REQUIRE(!tracks_of(asked).empty());
    stepped.step(shot);
    REQUIRE_OK(fastbev_pipeline_submit(overlapped.pipeline, &shot.frame));
    if (n > 0) overlapped.collect();
  }
  overlapped.collect();
  REQUIRE(same(tracks_of(stepped), tracks_of(asked)));
  REQUIRE(same(tracks_of(overlapped), tracks_of(asked)));
}
