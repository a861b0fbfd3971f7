#include "cli/commands.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <thread>

#include "cli/progress.h"
#include "comm/launcher.h"
#include "comm/mpi_transport.h"
#include "comm/world.h"
#include "core/error.h"
#include "core/system.h"
#include "io/json.h"
#include "io/text.h"
#include "kernels/context.h"

namespace turnout::cli {
namespace {

std::atomic<bool> stop_requested = false;

// A repeated signal does not hurry the exit: launchers often deliver one twice.
void stop_on_signals() {
  const auto request_stop = [](int /*signal*/) { stop_requested = true; };
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) std::signal(signal, request_stop);
  if (std::signal(SIGHUP, request_stop) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // Under nohup.
  // These would end the process. Ignored, they make a write fail.
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
}

Index launched_rank() {
  const auto launch = find_launch();
  return launch ? launch->rank : 0;
}

ExitStatus flush_result() {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    throw std::runtime_error("cannot write to standard output");
  }
  return kDone;
}

}  // namespace

ExitStatus run_train(const Settings& settings) {
  stop_on_signals();
  Progress progress;
  const TrainResult result =
      train(settings, {.on_step = [&](const StepReport& report) { progress.show(report); },
                       .on_message = [&](std::string_view message) { progress.say(message); },
                       .should_stop = [] { return stop_requested.load(); }});
  if (launched_rank() > 0) return result.finished ? kDone : kStoppedEarly;
  progress.say(
      result.finished
          ? fmt::format("done: the model is in {}", result.model.string())
          : fmt::format("saved and stopped after step {}; the same command resumes", result.step));
  return result.finished ? kDone : kStoppedEarly;
}

ExitStatus run_plan(const Settings& settings, const PlanRequest& request) {
  const auto launch = find_launch();
  if (launch && launch->rank > 0 && launch->variable != kTorchCount) return kDone;
  const PlanReport report = report_plan(settings, request);
  fmt::print("{}", report.text);
  const ExitStatus status = flush_result();
  for (const std::string& warning : report.warnings) fmt::print(stderr, "{}\n", warning);
  return status;
}

ExitStatus run_eval(const Settings& settings, bool as_json) {
  const Evaluation result = evaluate(settings);
  if (launched_rank() > 0) return kDone;
  const double perplexity = std::exp(result.loss);
  if (as_json) {
    fmt::print("{}", format_json({{"loss", result.loss},
                                  {"perplexity", perplexity},
                                  {"tokens", result.tokens},
                                  {"model", result.model.string()}}));
  } else {
    fmt::print("loss {:.6f}  perplexity {:.4f}  tokens {}  model {}\n", result.loss, perplexity,
               result.tokens, result.model.string());
  }
  return flush_result();
}

ExitStatus run_generate(const GenerateOptions& options) {
  const auto launch = find_launch();
  require(!launch || launch->is_batch_script,
          "generate runs in one process; start it without a launcher");
  const bool as_text = options.prompt_ids.empty();
  // Held back until the first token, so that an error is not preceded by half a line.
  std::string pending =
      as_text ? options.prompt : fmt::format("{}", fmt::join(options.prompt_ids, " "));
  generate(options, [&](std::int64_t token) {
    pending += as_text ? std::string(1, static_cast<char>(token)) : fmt::format(" {}", token);
    std::fwrite(pending.data(), 1, pending.size(), stdout);
    std::fflush(stdout);
    pending.clear();
  });
  fmt::print("{}\n", pending);
  return flush_result();
}

ExitStatus run_info() {
  const Context context;
  fmt::print("version    {}\n", version());
  fmt::print("kernel     {} (this processor can run: {})\n", context.instruction_set(),
             fmt::join(runnable_instruction_sets(), ", "));
  fmt::print("threads    {}\n", context.threads());
  fmt::print("memory     {}\n", format_bytes(usable_memory_bytes()));
  const std::string mpi = mpi_library();
  fmt::print("back ends  cpu (OpenMP); {}; no CUDA\n", mpi.empty() ? "no MPI" : mpi);
  return flush_result();
}

// Ranks that are in step have the same error, and the first tells it. Otherwise there is no knowing
// who else has failed, so each waits its turn: the first to tell also ends the rest.
ExitStatus fail(const std::exception& error, ExitStatus status) {
  std::string line = error.what();
  if (const Index rank = launched_rank(); rank > 0) {
    if (is_world_in_step()) return status;
    std::signal(SIGTERM, SIG_DFL);
    std::this_thread::sleep_for(std::chrono::seconds(2 * std::min<Index>(rank, 4)));
    line = fmt::format("rank {}: {}", rank, line);
  }
  // A name from a file could hold a line break, or a terminal's control codes.
  std::ranges::replace_if(line, [](unsigned char letter) { return letter < ' '; }, '?');
  std::fprintf(stderr, "turnout: %s\n", line.c_str());
  abort_if_abandoned(status);
  return status;
}

}  // namespace turnout::cli
