#pragma once

#include "planner/fit.h"
#include "planner/forecast.h"

// Choosing whatever the settings leave open: the fastest layout that fits.

namespace turnout {

struct RatedPlan {
  std::shared_ptr<const RunPlan> plan;
  Forecast forecast;  // Outside training it has only `seconds`, which is an estimate.
};

struct LayoutSearch {
  /// The best few, no two with one mesh. The first is the one to run. If none fits, there is only
  /// the one that seems to need the least memory.
  std::vector<RatedPlan> best;
  Index compared = 1;
  /// What is estimated to be fastest with any micro-batch, where that would change the objective.
  struct Forgone {
    Index microbatch;
    double speed_up;
  };
  std::optional<Forgone> forgone{};
};

/// Prefers, in this order: what a resumed run had, a micro-batch that keeps one process's
/// objective, and speed. One process keeps its usual micro-batch, unless that does not fit.
/// Refuses settings that allow no layout.
LayoutSearch search_layouts(const PlannerConfig& config, const ModelSpec& spec,
                            const Resources& resources);

/// The plan of the search's first choice, which may not fit.
std::shared_ptr<const RunPlan> plan_run(const PlannerConfig& config, const ModelSpec& spec,
                                        const Resources& resources);

/// Whether the choice is the layout and micro-batch that a resumed run had, and so rounds alike.
bool is_as_before(const LayoutChoice& choice, const PlannerConfig& config);
bool changes_objective(const LayoutChoice& choice, const PlannerConfig& config);

}  // namespace turnout
