#include "cli/plan.h"

#include <algorithm>

#include "backend/factory.h"
#include "core/error.h"
#include "core/system.h"
#include "data/corpus.h"
#include "data/find_files.h"
#include "data/splits.h"
#include "hf/source.h"
#include "io/atomic.h"
#include "planner/layout_flags.h"
#include "planner/plan_report.h"
#include "run/origin.h"
#include "schedule/drawing.h"
#include "settings/resolve.h"

namespace turnout {
namespace {

// The data may be on another machine, and then counts for nothing.
Index bytes_held_of(const std::vector<std::string>& patterns) {
  try {
    return patterns.empty() ? 0 : Corpus::bytes_held_of(find_files(patterns, "data"));
  } catch (const std::exception&) {
    return 0;
  }
}

bool may_be_chats(const std::vector<std::string>& patterns) {
  return std::ranges::any_of(patterns, needs_parsing);
}

// Only `hardware=local` says that the run is meant for this machine's memory.
Resources host_resources(const GivenSettings& given, Index ranks) {
  const HardwareConfig& hardware = given.hardware;
  const Index threads =
      hardware.threads > 0 ? hardware.threads : std::max<Index>(default_thread_count() / ranks, 1);
  const Index share = hardware.name == "local" ? usable_memory_bytes() / ranks : kNoLimit;
  return {.ranks = ranks,
          .threads = static_cast<int>(threads),
          .memory_limit = hardware.memory_limit.value_or(share),
          .data_bytes = bytes_held_of(given.data.training) + bytes_held_of(given.data.validation),
          .host_limit = share};
}

// A length in epochs depends on the data, which is not read.
std::optional<double> tokens_in_steps(const GivenSettings& given, const ResolvedSettings& resolved,
                                      bool is_trained) {
  if (!given.steps && (given.epochs || is_trained)) return std::nullopt;
  return static_cast<double>(resolved.trainer.steps) *
         static_cast<double>(resolved.planner.batch * resolved.planner.seq_len);
}

}  // namespace

PlanReport report_plan(const Settings& settings, const PlanRequest& request) {
  const GivenSettings given = parse_settings(settings);
  const Path drawing = std::filesystem::absolute(request.drawing.empty() ? "." : request.drawing);
  require(request.drawing.empty() || (drawing.extension() == ".svg" && can_be_written(drawing)),
          "--svg is '{}'; it must be a file that ends in .svg, in a folder that you can write to",
          request.drawing);
  const ModelSource source = open_start(given, ModelPart::config);
  const ResolvedSettings resolved = resolve(given, source, {.began_trained = source.is_trained});
  const PlannerConfig& config = resolved.planner;
  const HardwareConfig& hardware = config.hardware;

  const Index ranks = request.ranks > 0 ? request.ranks : config.parallel.fewest_ranks();
  std::vector<std::string> notes, warnings;
  const Log log([&](LogLevel level, std::string_view message) {
    (level == LogLevel::warning ? warnings : notes).emplace_back(message);
  });
  const PlacedRun placed =
      place_without_gpu(config, resolved.model.spec, host_resources(given, ranks), log);
  const auto& plan = placed.plan;
  const Resources& resources = placed.resources;
  log_choice(placed, config, log);
  log_layout_warnings(*plan, hardware, resources, log);
  if (const std::string& objection = source.config.quantization.objection(); !objection.empty())
    log.warning("{}, which is not implemented, so this plans a bf16 copy of the model", objection);
  const bool fixes_sizes = given.batch && (given.max_len || given.seq_len);
  if (!fixes_sizes && may_be_chats(given.data.training)) {
    log.warning(
        "data is not read here. For chats, train may take a smaller batch, and makes room "
        "for the longest; set batch and max_len to plan exactly");
  }
  if (const std::string shortfall = explain_out_of_memory(*plan, config, resources);
      !shortfall.empty())
    log.write(LogLevel::warning, shortfall);
  if (!request.drawing.empty()) {
    replace_file(drawing,
                 draw_schedules(plan->schedules(), placed.search.best.front().forecast.simulation));
  }
  const PlanFindings findings{.placed = placed,
                              .config = config,
                              .model = resolved.model.summary(plan->parameters().count()),
                              .tokens = request.tokens
                                            ? request.tokens
                                            : tokens_in_steps(given, resolved, source.is_trained),
                              .notes = notes,
                              .warnings = warnings};
  return {request.as_json ? plan_as_json(findings) : plan_as_text(findings), warnings};
}

}  // namespace turnout
