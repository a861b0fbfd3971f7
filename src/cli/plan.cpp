#include "cli/plan.h"

#include <algorithm>

#include "backend/factory.h"
#include "core/error.h"
#include "data/corpus.h"
#include "data/find_files.h"
#include "data/splits.h"
#include "hf/source.h"
#include "io/atomic.h"
#include "planner/devices.h"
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
  const Index threads =
      hardware.threads > 0 ? hardware.threads : std::max<Index>(default_thread_count() / ranks, 1);
  const Resources host{ranks, static_cast<int>(threads), hardware.memory_limit.value_or(kNoLimit),
                       bytes_held_of(given.data.training) + bytes_held_of(given.data.validation)};
  std::vector<std::string> warnings;
  const Log log([&](LogLevel level, std::string_view message) {
    if (level == LogLevel::warning) warnings.emplace_back(message);
  });
  const auto [resources, plan, device] = place_without_gpu(config, resolved.model.spec, host, log);
  const Forecast expected = forecast(*plan, request.speeds);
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
    replace_file(drawing, draw_schedules(plan->schedules(), expected.simulation));
  }
  return {request.as_json ? plan_as_json(*plan, device.to_string(), expected, warnings)
                          : plan_as_text(*plan, resolved.model.summary(plan->parameters().count()),
                                         device.to_string(), expected, request.speeds),
          warnings};
}

}  // namespace turnout
