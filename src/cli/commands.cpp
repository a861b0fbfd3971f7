#include "cli/commands.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <thread>

#include "backend/factory.h"
#include "backend/gpus.h"
#include "cli/progress.h"
#include "comm/launcher.h"
#include "comm/mpi_transport.h"
#include "comm/world.h"
#include "core/error.h"
#include "core/interruption.h"
#include "core/numa.h"
#include "core/system.h"
#include "generate/exact_match.h"
#include "io/atomic.h"
#include "io/json.h"
#include "io/text.h"
#include "ops/context.h"
#include "report/report_page.h"
#include "run/metrics/metrics_log.h"
#include "run/provenance.h"
#include "run/trained_model.h"

namespace turnout::cli {
namespace {

std::atomic<int> stop_signal = 0;

// A repeated signal does not hurry the exit: launchers often deliver one twice.
void stop_on_signals() {
  const auto request_stop = [](int signal) { stop_signal = signal; };
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) std::signal(signal, request_stop);
  if (std::signal(SIGHUP, request_stop) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // Under nohup.
  // These would end the process. Ignored, they make a write fail.
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
}

bool is_stop_requested() { return stop_signal != 0; }

// A signal first unwinds the work, so that it leaves no partial files, and then ends the process.
void interruptibly(FunctionRef<void()> work) {
  stop_on_signals();
  try {
    const InterruptionScope scope(is_stop_requested);
    work();
  } catch (const Interrupted&) {
    std::signal(stop_signal, SIG_DFL);
    std::raise(stop_signal);
    throw;
  }
}

void tell(std::string_view message) { write_text(stderr, printable(message) + "\n"); }

Index launched_rank() {
  const auto launch = find_launch();
  return launch ? launch->rank : 0;
}

void require_one_process(std::string_view verb) {
  const auto launch = find_launch();
  require(!launch || launch->is_batch_script, "{} runs in one process; start it without a launcher",
          verb);
}

void print_now(std::string_view text) { write_text(stdout, text); }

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
  const TrainResult result = train(
      settings,
      {.on_step = [&](const StepReport& report) { progress.show(report); },

       .should_stop = is_stop_requested,
       .should_cancel = is_stop_requested,
       .on_log = [&](LogLevel level, std::string_view message) { progress.say(level, message); }});
  if (launched_rank() > 0) return result.finished ? kDone : kStoppedEarly;
  progress.say(
      LogLevel::info,
      result.finished ? fmt::format("done: the {} is in {}", result.model.filename().string(),
                                    result.model.string())
      : result.model.empty()
          ? "stopped before taking a step; the same command resumes"
          : fmt::format("saved and stopped after step {}; the same command resumes", result.step));
  return result.finished ? kDone : kStoppedEarly;
}

ExitStatus run_plan(const Settings& settings, const PlanRequest& request) {
  const auto launch = find_launch();
  if (launch && launch->rank > 0 && launch->variable != kTorchCount) return kDone;
  const PlanReport report = report_plan(settings, request);
  fmt::print("{}", printable(report.text));
  const ExitStatus status = flush_result();
  for (const std::string& warning : report.warnings) tell(with_level(LogLevel::warning, warning));
  return status;
}

ExitStatus run_eval(const Settings& settings, const EvalRequest& request) {
  require(request.exact_match || !request.tokens,
          "tokens limits the replies of --exact_match; give that too");
  std::optional<ExactMatch> exact;
  if (request.exact_match) {
    require_one_process("eval --exact_match");
    exact = score_exact_match(settings, request.tokens, Log::of_lines(tell));
  }
  const Evaluation result = evaluate(settings, tell);
  if (launched_rank() > 0) return kDone;
  std::map<std::string, double> figures = result.preference_metrics;
  if (figures.empty()) figures["perplexity"] = std::exp(result.loss);
  Json json{{"loss", result.loss}, {"tokens", result.tokens}, {"model", result.model.string()}};
  json.update(figures);
  std::string line = fmt::format("loss {:.6f}", result.loss);
  for (const auto& [name, value] : figures) line += fmt::format("  {} {:.4f}", name, value);
  line += fmt::format("  tokens {}", result.tokens);
  if (exact) {
    const double share = static_cast<double>(exact->matches) / static_cast<double>(exact->replies);
    json.update({{"exact_match", share}, {"replies", exact->replies}});
    line += fmt::format("  exact_match {:.4f} ({} of {})", share, exact->matches, exact->replies);
  }
  fmt::print("{}", request.as_json
                       ? format_json(json)
                       : fmt::format("{}  model {}\n", line, printable(result.model.string())));
  return flush_result();
}

ExitStatus run_generate(GenerateRequest request) {
  require_one_process("generate");
  request.options.on_message = tell;
  print_generation(std::move(request));
  return flush_result();
}

ExitStatus run_prepare(const Settings& settings, PrepareRequest request) {
  require_one_process("prepare");
  Progress progress;
  request.colours = isatty(STDOUT_FILENO) == 1 && std::getenv("NO_COLOR") == nullptr;
  request.show = [](std::string_view sample) { print_now(std::string(sample) + "\n"); };
  interruptibly([&] { prepare_data(settings, request, progress.log()); });
  return flush_result();
}

ExitStatus run_export(const std::string& model, std::optional<Server> server,
                      Destination destination) {
  require_one_process("export");
  Communicator alone;
  ModelSource source = open_trained(trained_model_folder(model, alone));
  if (destination.folder.empty()) {
    require(std::filesystem::exists(Path(model) / MetricsLog::kFile),
            "out is not set; name a new folder, as in --out merged");
    destination.folder = Path(model) / (server ? "adapter-" + name_of(*server) : "merged");
  }
  const Provenance provenance = provenance_of(source);
  interruptibly([&] {
    server ? write_served_adapter(std::move(source), *server, provenance, destination)
           : write_merged(std::move(source), provenance, destination);
  });
  fmt::print("done: the {} is in {}\n", server ? "adapter" : "model",
             printable(destination.folder.string()));
  return flush_result();
}

ExitStatus run_upcycle(const std::string& model, const Upcycling& options,
                       const Destination& destination) {
  require_one_process("upcycle");
  Communicator alone;
  const ModelSource dense = open_trained(trained_model_folder(model, alone));
  std::string summary;
  interruptibly([&] { summary = write_upcycled(dense, options, destination); });
  fmt::print("model: {}\ndone: the model is in {}\n", summary,
             printable(destination.folder.string()));
  return flush_result();
}

ExitStatus run_report(const std::vector<Path>& run_folders, Path page) {
  const std::string html = report_page(run_folders);
  if (page.empty())
    page = run_folders[0] / (run_folders.size() > 1 ? "comparison.html" : "report.html");
  require(page.extension() == ".html" && can_be_written(std::filesystem::absolute(page)),
          "out is '{}'; it must be a file that ends in .html, in a folder that you can write to",
          page.string());
  replace_file(std::filesystem::absolute(page), html);
  fmt::print("{}\n", printable(page.string()));
  return flush_result();
}

ExitStatus run_bench(const BenchRequest& request) {
  require_one_process("bench");
  request.scaling ? bench_scaling(request) : bench_experts(request);
  return flush_result();
}

ExitStatus run_check(const CheckRequest& request) {
  require_one_process("check");
  check_kernels_on_gpu(request);
  return flush_result();
}

ExitStatus run_info() {
  const Context context = cpu_context();
  fmt::print("version    {}\n", version());
  fmt::print("kernel     {} (this processor can run: {})\n", chosen_instruction_set(),
             fmt::join(runnable_instruction_sets(), ", "));
  fmt::print("cores      {}\n", describe_cores());
  fmt::print("threads    {}\n", context.threads());
  fmt::print("memory     {}\n", format_bytes(usable_memory_bytes()));
  fmt::print("placement  {}\n", describe_placement(context.threads()));
  const std::string mpi = mpi_library();
  fmt::print("back ends  cpu (OpenMP); {}\n", mpi.empty() ? "no MPI" : mpi);
  try {
    for (int index = 0; const GpuInfo& gpu : list_gpus(GpuKind::cuda)) {
      fmt::print("cuda:{:<5} {}, compute capability {}.{}, {}\n", index++, gpu.name,
                 gpu.architecture / 10, gpu.architecture % 10, format_bytes(gpu.total_bytes));
    }
    fmt::print("{}\n", gpu_library_versions(GpuKind::cuda));
  } catch (const InputError& error) {
    fmt::print("cuda       none: {}\n", error.what());
  }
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
  line = printable(line);
  std::ranges::replace(line, '\n', '?');
  std::fprintf(stderr, "turnout: %s\n", line.c_str());
  abort_if_abandoned(status);
  return status;
}

}  // namespace turnout::cli
