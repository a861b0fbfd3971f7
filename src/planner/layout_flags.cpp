#include "planner/layout_flags.h"

#include <fmt/ranges.h>

#include "core/plural.h"
#include "io/text.h"
#include "planner/descriptions.h"

namespace turnout {
namespace {

bool recomputes_unasked(const LayoutChoice& choice, const RematConfig& given) {
  return (choice.remat.layers && !given.layers) ||
         (choice.remat.save_factor != Remat().save_factor && !given.save_factor);
}

std::string reason_for(const LayoutChoice& choice, const PlacedRun& placed,
                       const PlannerConfig& config) {
  const Resources& resources = placed.resources;
  const std::string for_memory = "to fit, since " + limit_of(config.hardware, resources);
  const bool recomputes = recomputes_unasked(choice, config.remat);
  if (is_as_before(choice, config))
    return "as the run had before" + (recomputes ? ", but recomputing " + for_memory : "");
  if (resources.ranks == 1)
    return recomputes || config.parallel.overlap != true ? for_memory : "for overlap";
  const bool keeps_objective = config.is_microbatch_open && config.objective_follows_microbatch &&
                               !changes_objective(choice, config);
  return fmt::format("the fastest of {} that fits{}, for {}",
                     plural(placed.search.compared, "layout"),
                     !keeps_objective ? ""
                     : config.before  ? " and keeps the run's objective"
                                      : " and keeps one process's objective",
                     describe_speeds(resources.speeds(config), resources.ranks));
}

void warn_of_lost_copies(const LayoutChoice& choice, const PlacedRun& placed,
                         const PlannerConfig& config, const Log& log) {
  if (!is_as_before(choice, config) || config.parallel.expert_copies) return;
  const Index before = config.before.value().expert_copies;
  if (choice.expert_copies == before) return;
  log.warning(
      "the run's copies of busy experts no longer fit, since {}, so it goes on without them and "
      "rounds differently; with more memory, expert_copies={} brings them back",
      limit_of(config.hardware, placed.resources), before);
}

}  // namespace

std::map<std::string, std::string> layout_settings(const LayoutChoice& choice) {
  std::map<std::string, std::string> settings{
      {"mesh.context", std::to_string(choice.context)},
      {"pipeline.chunks", std::to_string(choice.chunks)},
      {"pipeline.schedule", choice.zero_bubble ? "zero_bubble" : "1f1b"},
      {"microbatch", std::to_string(choice.microbatch)},
      {"expert_copies", std::to_string(choice.expert_copies)},
      {"expert_copy_cost", std::to_string(choice.expert_copy_cost.value_or(0))}};
  for (const Axis axis : kAxes) settings[setting_of(axis)] = std::to_string(choice.mesh.size(axis));
  return settings;
}

// Axes of one rank are left out, because the others leave no ranks for them. So are expert copies,
// which follow from the rest.
std::string layout_flags(const LayoutChoice& choice, const PlannerConfig& config) {
  const ParallelConfig& given = config.parallel;
  const auto settings = layout_settings(choice);
  std::vector<std::string> flags;
  const auto add = [&](const std::string& name) {
    flags.push_back(fmt::format("--{}={}", name, settings.at(name)));
  };
  for (const Axis axis : kAxes) {
    if (!given.size(axis) && choice.mesh.size(axis) > 1) add(setting_of(axis));
  }
  if (!given.context && choice.stage_ranks() > 1) add("mesh.context");
  if (!given.chunks && choice.stages() > 1) add("pipeline.chunks");
  if (!given.schedule && choice.stages() > 1) add("pipeline.schedule");
  if (config.is_microbatch_open) add("microbatch");
  // overlap=false alone would also turn off delay_wgrad.
  if (!given.overlap && choice.mesh.size(Axis::expert) > 1) {
    flags.push_back(fmt::format("--overlap={}", choice.overlap));
    if (!choice.overlap && !given.delay_wgrad) flags.emplace_back("--delay_wgrad=true");
  }
  if (recomputes_unasked(choice, config.remat)) {
    flags.push_back(choice.remat.layers
                        ? "--remat.layers=true"
                        : fmt::format("--remat.save_factor={}", choice.remat.save_factor));
  }
  return fmt::format("{}", fmt::join(flags, " "));
}

void log_choice(const PlacedRun& placed, const PlannerConfig& config, const Log& log) {
  const LayoutChoice choice = choice_of(*placed.plan);
  const bool is_usual = placed.resources.ranks == 1 && choice.microbatch == config.microbatch &&
                        !recomputes_unasked(choice, config.remat);
  const std::string flags = layout_flags(choice, config);
  if (placed.fits()) warn_of_lost_copies(choice, placed, config, log);
  if (is_usual || flags.empty() || !placed.fits()) return;
  log.info("chose {}: {}", flags, reason_for(choice, placed, config));
  if (changes_objective(choice, config)) {
    log.warning(
        "router losses and capacities are per micro-batch, so microbatch={} trains a slightly "
        "different objective than {} {}, which no layout here can keep; set microbatch to decide "
        "it",
        choice.microbatch, config.before ? "the run's" : "one process's", config.microbatch);
  }
  const std::vector<RatedPlan>& best = placed.search.best;
  const auto fastest = std::ranges::min_element(
      best, {}, [](const RatedPlan& each) { return each.forecast.seconds; });
  const double speed_up = best.front().forecast.seconds / fastest->forecast.seconds;
  if (speed_up > 1.05 && !is_as_before(choice, config)) {
    log.info("  {} may be {} times as fast, but is more exposed to uneven routing",
             layout_flags(choice_of(*fastest->plan), config), format_figure(speed_up, 3));
  }
  if (const auto& forgone = placed.search.forgone; forgone && forgone->speed_up > 1.1) {
    log.info(
        "  --microbatch={} would be about {} times as fast, but changes the router's losses or "
        "capacities",
        forgone->microbatch, format_figure(forgone->speed_up, 2));
  }
}

}  // namespace turnout
