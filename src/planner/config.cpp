#include "planner/config.h"

#include <numeric>

#include "core/error.h"

namespace turnout {

std::string setting_of(Axis axis) { return fmt::format("mesh.{}", name_of(axis)); }

Index fewest_ranks_for(const Mesh& mesh, Index context) {
  const auto require_within_limit = [](double ranks) {
    constexpr double kMostRanks = 1 << 20;
    require(ranks <= kMostRanks, "mesh: it has {:.0f} ranks, above the limit of {:.0f}", ranks,
            kMostRanks);
  };
  require_within_limit(
      std::accumulate(mesh.sizes.begin(), mesh.sizes.end(), 1.0, std::multiplies<double>{}));
  const Index ranks = mesh.size(Axis::stage) * std::lcm(mesh.size(batch_axes()), context);
  require_within_limit(static_cast<double>(ranks));
  return ranks;
}

Mesh ParallelConfig::least_mesh() const {
  Mesh least;
  std::ranges::transform(mesh, least.sizes.begin(), [](auto size) { return size.value_or(1); });
  return least;
}

void ParallelConfig::pin(const LayoutChoice& choice) {
  std::ranges::copy(choice.mesh.sizes, mesh.begin());
  context = choice.context;
  chunks = choice.chunks;
  schedule = choice.zero_bubble ? PipelineSchedule::zero_bubble : PipelineSchedule::one_f_one_b;
}

PlannerConfig PlannerConfig::pinned(const LayoutChoice& choice) const {
  PlannerConfig config = *this;
  config.parallel.pin(choice);
  config.parallel.expert_copies = choice.expert_copies;
  config.parallel.expert_copy_cost = choice.expert_copy_cost;
  config.microbatch = choice.microbatch;
  config.is_microbatch_open = false;
  config.remat = {choice.remat.save_factor, choice.remat.layers};
  return config;
}

}  // namespace turnout
