// Prints the verdict on a full run, and on that run with one thing changed.
#include <iostream>

#include "report/findings.hpp"

using namespace fastbev::app;

template <class Change>
void judge(const char* name, const Change& change) {
  Findings findings;
  findings.bev_limit = 12;
  findings.frame_limit = 33;
  findings.max_boxes = 20;
  findings.accuracy.checked = true;
  for (const Condition& condition : kConditions) {
    Phase& phase = findings.phases.emplace_back(Phase{condition, 10000});
    phase.bev.most = 12;
    phase.frame.most = 33;
    phase.boxes.least = 20;
  }
  change(findings);
  std::cout << name << ": " << Verdict(findings).word() << '\n';
}

int main() {
  judge("at the limits", [](Findings&) {});
  judge("a frame too few", [](Findings& run) { --run.phases[1].frames; });
  judge("a condition too few", [](Findings& run) { run.phases.pop_back(); });
  judge("a box too few", [](Findings& run) { run.phases[2].boxes.least = 19; });
  judge("interrupted", [](Findings& run) { run.interrupted = true; });
  judge("a slow frame", [](Findings& run) { run.phases[3].frame.most = 33.01; });
  judge("a slow frame, replayed", [](Findings& run) {
    run.phases[3].frame.most = 33.01;
    run.replayed = true;
  });
  judge("slow in the soak",
        [](Findings& run) { run.soak.emplace_back(Phase{kSoak}).bev.most = 13; });
  judge("wrong", [](Findings& run) { run.accuracy.faults = {"a stage differs"}; });
}
