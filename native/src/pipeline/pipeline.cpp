#include "pipeline/pipeline.hpp"

#include <cstring>
#include <utility>

#include "engine/twin.hpp"

namespace fastbev::detail {
namespace {

constexpr int kDefaultHistoryFrames = 16;
constexpr Pose kStill{{{1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}}};

int history_frames(const Bundle& bundle, const fastbev_pipeline_options& options) {
  if (bundle.history_seconds == 0) return 0;
  return options.history_frames == 0 ? kDefaultHistoryFrames : options.history_frames;
}

std::vector<Block> history_blocks(const Program& program, const NativeEngine& native, int count,
                                  Arena& arena) {
  std::vector<Block> blocks(count);
  for (Block& block : blocks) {
    block = arena.on_device(native.tensors()[program.find<RecallSpec>()->history].size());
  }
  return blocks;
}

ReuseOptions reuse_options(const Bundle& bundle, const fastbev_pipeline_options& options) {
  const double scale = options.reuse_threshold_scale, age = options.reuse_max_age;
  FASTBEV_REQUIRE(options.reuse >= FASTBEV_REUSE_ON && options.reuse <= FASTBEV_REUSE_ALL_TILES,
                  "unknown reuse %d", options.reuse);
  FASTBEV_REQUIRE(options.reuse != FASTBEV_REUSE_ALL_TILES || bundle.program.find<ReuseSpec>(),
                  "the bundle has no tile graph to run on all tiles");
  FASTBEV_REQUIRE(scale >= 0 && scale <= 1e6, "reuse_threshold_scale is %g, expected 0 to 1e6",
                  scale);
  FASTBEV_REQUIRE(age >= 0 && age <= kMaxReuseSeconds, "reuse_max_age is %g, expected 0 to %g", age,
                  kMaxReuseSeconds);
  return {options.reuse, scale == 0 ? 1 : scale, age};
}

bool same_cameras(const Viewpoint& a, const Viewpoint& b, double tolerance) {
  if (a.cameras != b.cameras) return false;
  for (int camera = 0; camera < a.mounting->size(); ++camera) {
    const auto &first = a.ego_from_camera[camera].m, &second = b.ego_from_camera[camera].m;
    for (int i = 0; i < 12; ++i) {
      if (std::abs(first[i / 4][i % 4] - second[i / 4][i % 4]) > tolerance) return false;
    }
  }
  return true;
}

}  // namespace

Pipeline::Pipeline(std::shared_ptr<const Bundle> bundle, const fastbev_engine& engine, bool native,
                   const fastbev_pipeline_options& options)
    : bundle_(std::move(bundle)),
      engine_(engine),
      device_{options.device, options.stream},
      any_rig_(options.any_rig != 0),
      opened_(*bundle_, options.rig != nullptr ? *options.rig : *bundle_->rig.view(),
              any_rig_ || options.rig == nullptr),
      mounted_(mounted(opened_, 1)),
      timeline_(bundle_->history_seconds, history_frames(*bundle_, options)),
      arena_(device_),
      native_(*bundle_, device_, arena_, native, options.reuse != FASTBEV_REUSE_OFF),
      histories_(history_blocks(bundle_->program, native_, timeline_.places(), arena_)),
      uploads_(*bundle_, opened_, device_, arena_, options.device_images == 0),
      watch_(*bundle_, opened_, device_, arena_, options.device_images != 0),
      calibration_(*bundle_, opened_, device_, arena_),
      host_results_(*bundle_, device_, arena_),
      outputs_(bundle_->program, native_.tensors(), arena_),
      surroundings_{*bundle_,
                    opened_,
                    device_,
                    engine_,
                    native_,
                    arena_,
                    native_.tensors(),
                    histories_,
                    calibration_,
                    host_results_,
                    options.min_score,
                    reuse_options(*bundle_, options),
                    options.cuda_graph != 0},
      schedule_(surroundings_, native_, options.timers != 0),
      tracker_(bundle_->describe().max_boxes),
      reuse_(options.reuse) {
  try {
    for (Ticket& ticket : tickets_) ticket.done = device_.new_event();
    warm_up();
  } catch (...) {
    drain();
    throw;
  }
}

Viewpoint Pipeline::mounted(const Mounting& mounting, uint64_t revision) const {
  return {&mounting, revision, ~uint64_t{0} >> (64 - mounting.size()), mounting.ego_from_camera};
}

// Plans, kernels and engines all do something on their first use.
void Pipeline::warm_up() {
  const fastbev_image none[FASTBEV_MAX_CAMERAS] = {};
  watch_.warm_up();
  HistoryStep history_step;
  if (!histories_.empty()) history_step = {0, 0, 0, 0, kStill};
  FrameState frame_state{0,      none,         mounted_, true,  true,
                         kStill, history_step, nullptr,  false, reuse_};
  for (const bool planned : {true, false}) {
    if (!planned && device_.is_host()) break;
    frame_state.planned = planned;
    frame_state.slot = 0;
    queue(frame_state);
    device_.synchronize();
    if (planned) schedule_.rehearse(frame_state, surroundings_.captures_engine);
    device_.synchronize();
    capture(frame_state);
  }
  device_.synchronize();
}

void Pipeline::capture(FrameState frame_state) {
  std::optional<Capturing> capturing;
  if (!surroundings_.captures_engine) {
    if (device_.is_host() || !native_.runs_any()) return;
    capturing.emplace(device_);
  }
  for (; frame_state.slot < kSlots; ++frame_state.slot) schedule_.capture(frame_state);
  device_.synchronize();
}

void Pipeline::queue(const FrameState& frame_state) {
  last_.revision = 0;  // in case this fails halfway
  host_results_.update_sight(frame_state.viewpoint, frame_state.slot);
  if (frame_state.moved && !frame_state.planned)
    calibration_.update(frame_state.viewpoint, frame_state.slot);
  schedule_.run(frame_state);
  outputs_.fetch(device_, frame_state.slot);
  if (probabilities_) probabilities_->fetch(frame_state.slot);
  last_ = frame_state.viewpoint;
  history_place_ = frame_state.history_step.kept;
  if (profiling_) launches_ = schedule_.profile(frame_state, device_);
}

void Pipeline::submit(const fastbev_frame& frame) {
  if (in_flight() == kSlots) {
    fail(FASTBEV_OUT_OF_ORDER, "%d frames are in flight already: collect one first", kSlots);
  }
  const Range range(device_, "fastbev frame");
  result_slot_ = -1;
  const bool reusable = std::exchange(reusable_, false);  // until this frame has got through
  Intake intake(frame, mounted_, device_, uploads_.takes_host_images());
  const int slot = int(submitted_ % kSlots);
  if (in_flight() == kSlots - 1) catch_up_tracks();  // the slot's boxes are about to go
  watch_.screen(intake, frame, slot);
  const Viewpoint& viewpoint = intake.viewpoint;
  const Instant now{submitted_ + 1, frame.stamp_ns, intake.world_from_ego.value_or(kStill),
                    viewpoint.cameras};
  const HistoryStep history_step = intake.world_from_ego ? timeline_.consider(now) : HistoryStep{};
  // Poses that a caller repeats from the rig may have been through a file.
  const bool planned = mounted_.mounting->fingerprint == opened_.fingerprint &&
                       same_cameras(viewpoint, mounted_, 1e-9);
  const bool moved = viewpoint.revision != last_.revision || !same_cameras(viewpoint, last_, 0);
  // Velocities that were found with no history mean little.
  const bool has_history = history_step.recalled != kNoPlace;
  const bool continues = reusable && history_step.unbroken && (had_history_ || !has_history) &&
                         viewpoint.revision == last_.revision && viewpoint.cameras == last_.cameras;
  Ticket& ticket = tickets_[slot];
  try {
    uploads_.bring(intake.images, slot, frame.ready);
    watch_.aim(intake, slot);
    queue({slot, intake.images, viewpoint, moved, planned, now.world_from_ego, history_step,
           intake.can, frame.negative_quaternion != 0, reuse_, frame.stamp_ns, continues});
    watch_.sample(slot);  // last, so that the frame does not wait for its launch
    if (!device_.is_host()) FASTBEV_ON_CUDA(record(device_.queue(), ticket.done.get()));
  } catch (...) {
    drain();  // so that the caller may reuse the images
    throw;
  }
  if (intake.world_from_ego) timeline_.commit(now, history_step);
  reusable_ = intake.world_from_ego.has_value();
  had_history_ = has_history;
  ticket.stamp_ns = frame.stamp_ns;
  ticket.cameras = viewpoint.cameras;
  ticket.history_age = history_step.age;
  ticket.velocity_scale = history_step.velocity_scale;
  ticket.world_from_ego =
      history_step.events == FASTBEV_EVENT_BAD_STAMP ? std::nullopt : intake.world_from_ego;
  ticket.follows_reset = std::exchange(was_reset_, false);
  ticket.follows_break = ticket.world_from_ego && !history_step.unbroken;
  ticket.faults = intake.faults;
  ticket.faults.events |= history_step.events | (has_history ? 0 : FASTBEV_EVENT_NO_HISTORY);
  if (history_step.events == FASTBEV_EVENT_BAD_STAMP) {
    ticket.faults.add(history_step.events,
                      "the stamp is within 1 ms of the last, so the frame has no history: stamps "
                      "must be in nanoseconds");
  }
  ++submitted_;
  catch_up_tracks();
}

const char* Pipeline::collect(fastbev_result& result) {
  if (in_flight() == 0) fail(FASTBEV_OUT_OF_ORDER, "no frame is in flight: submit one first");
  const int slot = int(collected_++ % kSlots);
  result_slot_ = -1;
  has_tracks_ = false;
  Ticket& ticket = tickets_[slot];
  catch_up_tracks();
  if (ticket.follows_reset) tracker_.reset();
  if (ticket.follows_break) tracker_.forget();
  const uint64_t failed = watch_.conclude(slot, ticket.faults);  // which is done first
  if (!device_.is_host()) FASTBEV_ON_CUDA(wait_for(ticket.done.get()));
  if (failed != 0) {
    Viewpoint rest = mounted_;
    rest.cameras = ticket.cameras &= ~failed;
    host_results_.narrow_to(rest, slot);
    timeline_.forget_from(collected_);
    reusable_ = false;
  }
  fastbev_result found{};
  const char* spoiled = outputs_.spoiled(slot);
  if (!host_results_.read(slot, found) || spoiled != nullptr) {
    timeline_.forget_from(collected_);
    reusable_ = false;
    fail(FASTBEV_ENGINE_ERROR,
         "the network gave numbers that are not finite%s%s: verify the bundle with this engine",
         spoiled != nullptr ? " in " : "", spoiled != nullptr ? spoiled : "");
  }
  host_results_.scale_velocities(slot, ticket.velocity_scale);
  const FrameBoxes seen{found.box_count, found.boxes, found.scores, found.labels,
                        ticket.history_age > 0};
  untracked_ = Untracked{seen, ticket.stamp_ns, ticket.world_from_ego};
  if (probabilities_) probabilities_->work_out(slot, found.segmentation);
  found.stamp_ns = ticket.stamp_ns;
  found.cameras = opened_.in_given_order(ticket.cameras);
  found.events = ticket.faults.events;
  found.history_age = ticket.history_age;
  found.work_share = 1;
  schedule_.report(slot, found);
  result = found;
  result_slot_ = slot;
  has_tracks_ = true;
  return ticket.faults.text;
}

void Pipeline::require_result() const {
  if (result_slot_ < 0) {
    fail(FASTBEV_OUT_OF_ORDER,
         "there is no result: outputs last from a collect to the next submit");
  }
}

fastbev_tensor Pipeline::output(const char* name) const {
  require_result();
  return outputs_.tensor(name, result_slot_);
}

const Tracker& Pipeline::tracker() const {
  if (!has_tracks_) fail(FASTBEV_OUT_OF_ORDER, "there are no tracks: collect a result first");
  catch_up_tracks();
  return tracker_;
}

void Pipeline::catch_up_tracks() const {
  const std::lock_guard lock(tracking_);
  const std::optional<Untracked> frame = std::exchange(untracked_, std::nullopt);
  if (!frame) return;
  if (frame->world_from_ego) {
    tracker_.follow(frame->seen, frame->stamp_ns, *frame->world_from_ego);
  } else {
    tracker_.pass_over(frame->seen);
  }
}

fastbev_tensor Pipeline::probabilities() const {
  require_result();
  if (!probabilities_) {
    fail(FASTBEV_OUT_OF_ORDER, "the pipeline was not asked to keep probabilities");
  }
  return probabilities_->tensor();
}

void Pipeline::keep_probabilities() {
  if (probabilities_) return;
  if (in_flight() > 0) fail(FASTBEV_OUT_OF_ORDER, "a frame is in flight: collect it first");
  probabilities_.emplace(surroundings_);
  result_slot_ = -1;  // which has none
}

void Pipeline::read(TensorId id, void* to) const {
  const Program& program = bundle_->program;
  const TensorSpec& spec = program.tensors[id];
  const bool moved = native_.moves_history() && history_place_ != kNoPlace &&
                     id == program.find<RecallSpec>()->history;
  const Block& block = moved ? histories_[history_place_] : native_.tensors()[id];
  const engine::Buffer* kept = native_.recast(id);
  if (block.size() == 0) return void(std::memset(to, 0, spec.bytes()));
  std::vector<uint32_t> words(kept ? ceil_div(kept->bytes(), 4) : 0);
  device_.transfer(kept ? words.data() : to, block.data(), block.size());
  device_.synchronize();
  if (!kept) return;
  const Numbers<2> values{to, spec.dtype, 0, {1}};
  const float scale = surroundings_.scale(id);
  for (int64_t i = 0; i < spec.elements; ++i) {
    const int64_t from = kept->elements == spec.elements ? i : i + i / 3;
    values.put(i, engine::value_at(words.data(), kept->type, from) * scale);
  }
}

// Repeating a launch may spoil what later frames would take from this one.
const std::vector<fastbev_launch>& Pipeline::profile(const fastbev_frame& frame) {
  if (in_flight() > 0) fail(FASTBEV_OUT_OF_ORDER, "a frame is in flight: collect it first");
  profiling_ = true;
  const fastbev_status status = guarded([&] { submit(frame); });
  profiling_ = false;
  drain();
  collected_ = submitted_;
  reset();
  require_ok(status);
  return launches_;
}

void Pipeline::substitute(TensorId id, const void* from) {
  if (in_flight() > 0) fail(FASTBEV_OUT_OF_ORDER, "a frame is in flight: collect it first");
  const Selected selected(device_);
  schedule_.substitute(id, from);
  warm_up();
}

void Pipeline::reset() {
  timeline_.reset();
  watch_.reset();
  was_reset_ = true;
  reusable_ = false;
}

void Pipeline::set_rig(const fastbev_rig& rig) {
  auto next = std::make_unique<const Mounting>(*bundle_, rig, any_rig_, &opened_);
  const Viewpoint viewpoint = mounted(*next, mounted_.revision + 1);
  schedule_.check(viewpoint);
  mounted_ = viewpoint;
  remounted_ = std::move(next);
}

template <class Spec>
void Pipeline::run_again(int32_t reuse) {
  const FrameState frame_state{0,      nullptr, mounted_, false, true,
                               kStill, {},      nullptr,  false, reuse};
  host_results_.update_sight(mounted_, frame_state.slot);
  schedule_.run_only(bundle_->program.index_of<Spec>(), frame_state);
  device_.synchronize();
}

void Pipeline::run_tiles_again() { run_again<ReuseSpec>(FASTBEV_REUSE_ALL_TILES); }

fastbev_result Pipeline::decode_again() {
  run_again<DecodeSpec>(reuse_);
  fastbev_result result{};
  host_results_.read(0, result);
  return result;
}

void Pipeline::drain() noexcept {
  guarded([&] {
    uploads_.synchronize();
    watch_.synchronize();
    device_.synchronize();
  });
}

}  // namespace fastbev::detail
