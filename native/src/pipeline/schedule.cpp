#include "pipeline/schedule.hpp"

#include <chrono>

namespace fastbev::detail {

Schedule::Schedule(const Surroundings& in, bool timers) : in_(in), timers_(timers) {
  for (const StageSpec& stage : in.bundle.program.stages) {
    const auto make = [&](const auto& spec) { return make_stage(in, spec, stage.name.c_str()); };
    stages_.push_back(std::visit(make, stage.details));
    const int index = int(stages_.size()) - 1;
    if (index > 0 && stages_[index]->steady() && stages_[index - 1]->steady()) {
      ++passages_.back().end;
    } else {
      passages_.push_back({index, index + 1});
    }
  }
  for (std::vector<Handle>& events : events_) {
    while (timers && events.size() <= stages_.size()) events.push_back(in.device.new_event());
  }
  in.arena.commit();
  for (const StagePointer& stage : stages_) stage->reserve_scratch();
  in.arena.commit();
  in.device.synchronize();
  for (const StagePointer& stage : stages_) stage->bind();
}

void Schedule::check(const Viewpoint& viewpoint) const {
  for (const StagePointer& stage : stages_) stage->check(viewpoint);
}

void Schedule::run(const Moment& moment) {
  mark(moment.slot, 0);
  for (const Passage& passage : passages_) {
    if (const Handle& graph = passage.graphs[moment.slot][moment.planned]) {
      const Range range(in_.device, "captured stages");
      in_.device.replay(graph);
    } else {
      run_passage(passage, moment);
    }
  }
}

void Schedule::run_passage(const Passage& passage, const Moment& moment) {
  for (int index = passage.first; index < passage.end; ++index) {
    const Range range(in_.device, in_.bundle.program.stages[index].name.c_str());
    stages_[index]->run(moment);
    mark(moment.slot, index + 1);
  }
}

void Schedule::capture(const Moment& moment) {
  for (Passage& passage : passages_) {
    if (!stages_[passage.first]->steady()) continue;
    passage.graphs[moment.slot][moment.planned] =
        in_.device.capture([&] { run_passage(passage, moment); });
  }
}

void Schedule::rehearse(const Moment& moment, bool capture) {
  for (const StagePointer& stage : stages_) stage->rehearse(moment, capture);
}

void Schedule::report(int slot, fastbev_result& result) {
  for (const StagePointer& stage : stages_) stage->report(slot, result);
  result.stage_milliseconds = milliseconds(slot);
}

void Schedule::mark(int slot, int boundary) {
  if (!timers_) return;
  if (in_.device.is_host()) {
    const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
    seconds_[slot][boundary] = now.count();
  } else {
    FASTBEV_ON_CUDA(record_visibly(in_.device.queue(), events_[slot][boundary].get()));
  }
}

const float* Schedule::milliseconds(int slot) {
  if (!timers_) return nullptr;
  for (size_t i = 0; i < stages_.size(); ++i) {
    float& time = milliseconds_[slot][i];
    if (in_.device.is_host()) {
      time = float((seconds_[slot][i + 1] - seconds_[slot][i]) * 1e3);
    } else {
      FASTBEV_ON_CUDA(time =
                          milliseconds_between(events_[slot][i].get(), events_[slot][i + 1].get()));
    }
  }
  return milliseconds_[slot];
}

}  // namespace fastbev::detail
