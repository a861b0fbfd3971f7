#include "planner/candidates.h"

#include <numeric>

#include "planner/costs.h"

namespace turnout {
namespace {

// In rising order.
std::vector<Index> divisors_of(Index number) {
  std::vector<Index> divisors;
  for (Index low = 1; low * low <= number; ++low) {
    if (number % low != 0) continue;
    divisors.push_back(low);
    if (low * low < number) divisors.push_back(number / low);
  }
  std::ranges::sort(divisors);
  return divisors;
}

// The divisors of `ranks` that a setting allows.
std::vector<Index> sizes_within(Index ranks, std::optional<Index> given) {
  if (!given) return divisors_of(ranks);
  return ranks % *given == 0 ? std::vector{*given} : std::vector<Index>();
}

class Candidates {
 public:
  Candidates(const PlannerConfig& config, const ModelSpec& spec, const CandidateLimits& limits,
             FunctionRef<void(const LayoutChoice&)> visit)
      : config_(config),
        parallel_(config.parallel),
        spec_(spec),
        limits_(limits),
        visit_(visit),
        before_(config.before && config.before->mesh.ranks() == limits.ranks ? *config.before
                                                                             : LayoutChoice()),
        most_context_(fewest_heads(spec).value_or(config.seq_len)),
        microbatches_(config.is_microbatch_open ? divisors_of(config.batch)
                                                : std::vector{config.microbatch}) {
    // A [sharding] table is written for one mesh, so only the data axis is left open.
    if (parallel_.sharding.patterns.empty()) return;
    for (const Axis axis : {Axis::stage, Axis::fsdp, Axis::expert})
      parallel_.size(axis) = parallel_.size(axis).value_or(before_.mesh.size(axis));
  }

  void visit_all() {
    for (const Index stages : sizes_within(limits_.ranks, parallel_.size(Axis::stage))) {
      if (stages > most_parts(spec_, 1)) break;
      const Index ranks = limits_.ranks / stages;
      for (const Index expert : sizes_within(ranks, parallel_.size(Axis::expert))) {
        if (!parallel_.size(Axis::expert) && !gives_each_rank_experts(expert)) continue;
        for (const Index fsdp : sizes_within(ranks / expert, parallel_.size(Axis::fsdp))) {
          choice_.mesh = {{stages, ranks / expert / fsdp, fsdp, expert}};
          visit_contexts();
        }
      }
    }
  }

 private:
  bool gives_each_rank_experts(Index ranks) const {
    const Index experts = spec_.moe.experts;
    return ranks == 1 || ranks == before_.mesh.size(Axis::expert) ||
           (spec_.moe_layer_count() > 0 && (ranks - 1) * ceil_div(experts, ranks) < experts);
  }

  // Megatron counts context ranks apart from data-parallel ones, so a `mesh.data` that is given may
  // leave a factor of a given `mesh.context` over.
  void visit_contexts() {
    const Index data = choice_.mesh.size(Axis::data);
    const Index given = parallel_.size(Axis::data).value_or(data);
    if (data % given != 0 || parallel_.context.value_or(1) % (data / given) != 0) return;
    for (const Index context : sizes_within(choice_.stage_ranks(), parallel_.context)) {
      if (context > most_context_) break;
      choice_.context = context;
      visit_microbatches();
    }
  }

  void visit_microbatches() {
    for (const Index microbatch : microbatches_) {
      const Index tokens = microbatch * config_.longest_sequence() / choice_.context;
      if (microbatch > config_.microbatch && tokens > limits_.tokens) break;
      const Index unit = microbatch * choice_.data_parallel_size();
      if (config_.trains() && config_.batch % unit != 0) continue;
      choice_.microbatch = microbatch;
      visit_pipelines(config_.trains() ? config_.batch / unit : choice_.stages());
    }
  }

  std::vector<Index> chunk_counts() const {
    if (parallel_.chunks) return {*parallel_.chunks};
    if (!parallel_.layers.empty())
      return {ceil_div(std::ssize(parallel_.layers), choice_.stages())};
    if (!config_.trains()) return {1};
    std::vector<Index> counts{1, 2, 4};
    if (std::ranges::count(counts, before_.chunks) == 0) counts.push_back(before_.chunks);
    return counts;
  }

  bool cuts_the_model(Index chunks) const {
    const Index parts = choice_.stages() * chunks;
    return (chunks == 1 || choice_.stages() > 1) && parts <= most_parts(spec_, chunks) &&
           layers_add_up(parallel_.layers, parts, spec_);
  }

  void visit_pipelines(Index microbatches) {
    const bool trains = config_.trains();
    const bool can_hide = choice_.mesh.size(Axis::expert) > 1 || limits_.experts_on_host;
    const bool must_overlap = trains && parallel_.overlap == true;
    const bool may_overlap = trains && parallel_.overlap.value_or(can_hide);
    const bool must_defer = parallel_.schedule == PipelineSchedule::zero_bubble;
    const bool may_defer = must_defer || (trains && !parallel_.schedule && choice_.stages() > 1);
    for (const Index chunks : chunk_counts()) {
      if (!cuts_the_model(chunks)) continue;
      choice_.chunks = chunks;
      const auto visit = [&](bool zero_bubble, bool overlap) {
        if (microbatches < fewest_microbatches(choice_.stages(), chunks, overlap)) return;
        choice_.zero_bubble = zero_bubble;
        choice_.overlap = overlap;
        visit_(choice_);
      };
      if (!must_defer && may_overlap) visit(false, true);
      if (!must_defer && !must_overlap) visit(false, false);
      if (may_defer && !must_overlap && chunks == 1) visit(true, false);
    }
  }

  const PlannerConfig& config_;
  ParallelConfig parallel_;
  const ModelSpec& spec_;
  CandidateLimits limits_;
  FunctionRef<void(const LayoutChoice&)> visit_;
  LayoutChoice before_;  // What a resumed run had on these ranks, which is always a candidate.
  Index most_context_;
  std::vector<Index> microbatches_;
  LayoutChoice choice_;
};

}  // namespace

bool layers_add_up(const std::vector<Index>& layers, Index parts, const ModelSpec& spec) {
  return layers.empty() || (std::ssize(layers) == parts &&
                            std::reduce(layers.begin(), layers.end()) == spec.layer_count());
}

void for_each_candidate(const PlannerConfig& config, const ModelSpec& spec,
                        const CandidateLimits& limits,
                        FunctionRef<void(const LayoutChoice&)> visit) {
  Candidates(config, spec, limits, visit).visit_all();
}

std::vector<Remat> remat_choices(const PlannerConfig& config, const ModelSpec& spec) {
  const RematConfig& given = config.remat;
  const Remat least{given.save_factor.value_or(Remat().save_factor), given.layers.value_or(false)};
  std::vector<Remat> choices{least};
  if (!config.trains() || least.layers) return choices;
  if (!given.save_factor && spec.moe_layer_count() > 0) choices.push_back({0, false});
  if (!given.layers) choices.push_back({least.save_factor, true});
  return choices;
}

}  // namespace turnout
