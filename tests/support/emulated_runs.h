#pragma once

#include "emulator/emulator.h"
#include "support/ranks_test.h"

namespace turnout::testing {

// Whole runs, of which some are on the emulated GPU.
class EmulatedRuns : public Ranks {
 protected:
  EmulatedRuns() { emulate(""); }

  static void emulate(const std::string& options) {
    setenv("TURNOUT_EMULATOR", options.c_str(), 1);
  }

  // `placed` is kElaborate, with the settings that choose the devices.
  void expect_every_layout_trains_as_the_cpu(const std::string& placed) const {
    train_on(1, "cpu", kElaborate);
    train_on(1, "one", placed);
    expect_same_run("one", "cpu");
    for (int i = 0; const auto& [ranks, layout] : varied_layouts()) {
      SCOPED_TRACE(layout);
      // When early, an exchange blocks the host, so ranks that differ in their order would hang.
      emulate(i % 2 == 0 ? "order=late" : "order=early");
      const std::string out = std::to_string(i++);
      train_on(ranks, out, placed + layout);
      expect_same_run(out, "cpu");
    }
  }
};

}  // namespace turnout::testing
