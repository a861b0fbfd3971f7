#pragma once

#include "train/planning/report.h"
#include "turnout/turnout.h"

// What each verb does once its arguments are parsed. Each returns the exit status.

namespace turnout::cli {

enum ExitStatus : std::uint8_t { kDone = 0, kFailed = 1, kBadInput = 2, kStoppedEarly = 75 };

ExitStatus run_train(const Settings& settings);
ExitStatus run_plan(const Settings& settings, const PlanRequest& request);
ExitStatus run_eval(const Settings& settings, bool as_json);
ExitStatus run_generate(const GenerateOptions& options);
ExitStatus run_info();

/// Prints the error, once however many ranks have it.
ExitStatus fail(const std::exception& error, ExitStatus status);

}  // namespace turnout::cli
