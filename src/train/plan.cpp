#include "train/plan.h"

#include <algorithm>

#include "backend/factory.h"
#include "core/error.h"
#include "data/corpus.h"
#include "data/find_files.h"
#include "data/splits.h"
#include "hf/source.h"
#include "io/atomic.h"
#include "planner/choose_layout.h"
#include "planner/devices.h"
#include "planner/plan_report.h"
#include "run/checkpoints.h"
#include "schedule/drawing.h"
#include "settings/resolve.h"
#include "train/model_settings.h"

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
  Options options = parse_options(settings);
  const Path drawing = std::filesystem::absolute(request.drawing.empty() ? "." : request.drawing);
  require(request.drawing.empty() || (drawing.extension() == ".svg" && can_be_written(drawing)),
          "--svg is '{}'; it must be a file that ends in .svg, in a folder that you can write to",
          request.drawing);
  ModelSource source = open_start(options, ModelPart::config);
  apply_model_settings(source, options);
  default_sizes(options, source.config);

  const Index ranks = request.ranks > 0 ? request.ranks : fewest_ranks(options);
  const Index threads =
      options.threads > 0 ? options.threads : std::max<Index>(default_thread_count() / ranks, 1);
  const Resources host{ranks, static_cast<int>(threads),
                       options.memory_limit != kUnset ? options.memory_limit : kNoLimit,
                       bytes_held_of(options.data) + bytes_held_of(options.val_data)};
  std::vector<std::string> warnings;
  const auto [resources, plan, device] = place_on_paper(
      options, source.config, host, [&](std::string_view line) { warnings.emplace_back(line); });
  const Forecast expected = forecast(*plan, request.speeds);
  std::ranges::move(warnings_about(*plan, options, resources), std::back_inserter(warnings));
  if (!settings.contains("batch") && may_be_chats(options.data)) {
    warnings.emplace_back(
        "warning: data is not read here. For chats, train may take a smaller batch, and makes room "
        "for the longest; set batch and max_len to plan exactly");
  }
  if (const std::string shortfall = explain_out_of_memory(*plan, options, resources);
      !shortfall.empty()) {
    warnings.push_back("warning: " + shortfall);
  }
  if (!request.drawing.empty()) {
    replace_file(drawing, draw_schedules(plan->schedules(), expected.simulation));
  }
  return {request.as_json ? plan_as_json(*plan, device.to_string(), expected, warnings)
                          : plan_as_text(*plan, device.to_string(), expected, request.speeds),
          warnings};
}

}  // namespace turnout
