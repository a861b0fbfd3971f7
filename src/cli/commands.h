#pragma once

#include "cli/bench.h"
#include "cli/check.h"
#include "cli/generate.h"
#include "cli/plan.h"
#include "cli/prepare.h"
#include "hf/convert/conversions.h"
#include "turnout/turnout.h"

// What each verb does once its arguments are parsed. Each returns the exit status.

namespace turnout::cli {

enum ExitStatus : std::uint8_t { kDone = 0, kFailed = 1, kBadInput = 2, kStoppedEarly = 75 };

struct EvalRequest {
  bool as_json = false, exact_match = false;
  std::optional<Index> tokens{};  // The most in a generated reply.
};

ExitStatus run_train(const Settings& settings);
ExitStatus run_plan(const Settings& settings, const PlanRequest& request);
ExitStatus run_eval(const Settings& settings, const EvalRequest& request);
ExitStatus run_generate(GenerateRequest request);
ExitStatus run_prepare(const Settings& settings, PrepareRequest request);
/// With no `out`, a run's model goes to `merged` in its folder.
/// With a server, it writes the adapter alone, in that one's form.
ExitStatus run_export(const std::string& model, std::optional<Server> server,
                      Destination destination);
ExitStatus run_upcycle(const std::string& model, const Upcycling& options,
                       const Destination& destination);
ExitStatus run_report(const std::vector<Path>& run_folders, Path page);
ExitStatus run_bench(const BenchRequest& request);
ExitStatus run_check(const CheckRequest& request);
ExitStatus run_info();

/// Prints the error, once however many ranks have it.
ExitStatus fail(const std::exception& error, ExitStatus status);

}  // namespace turnout::cli
