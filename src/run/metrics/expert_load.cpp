#include "run/metrics/expert_load.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace turnout {
namespace {

// A new router is often lopsided for a few dozen steps, and then recovers.
constexpr Index kPatientSteps = 50;

double ratio(Index part, Index whole) {
  return static_cast<double>(part) / static_cast<double>(std::max<Index>(whole, 1));
}

double share_of_busiest(const LayerLoad& load, Index experts) {
  std::vector<Index> counts = load.counts;
  std::ranges::nth_element(counts, counts.begin() + experts, std::greater{});
  return ratio(std::accumulate(counts.begin(), counts.begin() + experts, Index{0}), load.routes());
}

}  // namespace

Index LayerLoad::routes() const { return std::accumulate(counts.begin(), counts.end(), Index{0}); }

double LayerLoad::worst_over_mean() const {
  return ratio(std::ranges::max(counts) * std::ssize(counts), routes());
}

double LayerLoad::worst_rank_over_mean() const {
  return ratio(std::ranges::max(rank_routes) * std::ssize(rank_routes),
               std::reduce(rank_routes.begin(), rank_routes.end()));
}

Index LayerLoad::dead_experts() const { return std::ranges::count(counts, 0); }

double LayerLoad::entropy() const {
  if (counts.size() == 1) return 1;
  const Index total = routes();
  double nats = 0;
  for (const Index count : counts) {
    if (count > 0) nats += ratio(count, total) * std::log(ratio(total, count));
  }
  return nats / std::log(static_cast<double>(counts.size()));
}

std::optional<std::string> LoadMonitor::warning_after(Index step,
                                                      const std::vector<LayerLoad>& loads) {
  bad_steps_.resize(loads.size());
  for (std::size_t i = 0; i < loads.size(); ++i) {
    const LayerLoad& load = loads[i];
    if (load.dropped > 0 && load.dropped == load.routes() && warned_.insert("drops").second) {
      return fmt::format(
          "step {}: every route of layer {} was dropped, so its experts and router get no "
          "gradient; raise router.capacity_factor or router.min_capacity",
          step, load.layer);
    }
    // With few tokens, or most experts chosen anyway, an uneven load means nothing.
    const Index experts = std::ssize(load.counts);
    if (load.routes() < 4 * experts || load.routes() < 16 * top_k_ || experts < 2 * top_k_)
      continue;
    const double share = share_of_busiest(load, top_k_);
    const bool is_bad = share >= 0.9 || 2 * load.dead_experts() >= experts;
    bad_steps_[i] = is_bad ? bad_steps_[i] + 1 : 0;
    if ((share == 1 || bad_steps_[i] >= kPatientSteps) && warned_.insert("collapse").second) {
      return fmt::format(
          "step {}: the router of layer {} has collapsed: {} of its {} experts take "
          "{:.0f}% of the routes, and {} take none; {}",
          step, load.layer, top_k_, experts, 100 * share, load.dead_experts(),
          is_forced_ ? "router.force asks for that"
                     : "raise router.aux_weight, or set router.bias_rate");
    }
  }
  return std::nullopt;
}

}  // namespace turnout
