#include "cli/commands.h"

#include <fmt/ranges.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>

#include "cli/progress.h"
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
  progress.say(
      result.finished
          ? fmt::format("done: the model is in {}", result.model.string())
          : fmt::format("saved and stopped after step {}; the same command resumes", result.step));
  return result.finished ? kDone : kStoppedEarly;
}

ExitStatus run_eval(const Settings& settings, bool as_json) {
  const Evaluation result = evaluate(settings);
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
  fmt::print("back ends  cpu (OpenMP, one process); no MPI, no CUDA\n");
  return flush_result();
}

}  // namespace turnout::cli
