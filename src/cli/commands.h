#pragma once

#include "turnout/turnout.h"

// What each verb does once its arguments are parsed. Each returns the exit status.

namespace turnout::cli {

enum ExitStatus : std::uint8_t { kDone = 0, kFailed = 1, kBadInput = 2, kStoppedEarly = 75 };

ExitStatus run_train(const Settings& settings);
ExitStatus run_eval(const Settings& settings, bool as_json);
ExitStatus run_generate(const GenerateOptions& options);
ExitStatus run_info();

}  // namespace turnout::cli
