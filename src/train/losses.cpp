#include "train/losses.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "comm/collectives.h"
#include "core/progress.h"
#include "nn/moe/router_layer.h"
#include "ops/vocabulary.h"
#include "train/objectives/causal_lm.h"

namespace turnout {
namespace {

std::span<const float> values_of(const Tensor& on_host) {
  return {on_host.data<float>(), static_cast<std::size_t>(on_host.size(0))};
}

// 1 / count, which is the weight of one term of a mean. With no terms there is nothing to weight.
double share_of(double count) { return 1 / std::max(count, 1.0); }

Index sums_of(const Objective& objective) { return 1 + std::ssize(objective.metric_names()); }

Losses means_of(const Objective& objective, std::span<const double> sums, double terms) {
  Losses losses{.loss = sums[0] * share_of(terms)};
  for (Index i = 1; const std::string& name : objective.metric_names())
    losses.metrics.emplace_back(name, sums[i++] / std::max(terms, 1.0));
  return losses;
}

// Of the whole batch.
struct StepCounts {
  double terms;
  std::vector<double> targets;  // By MTP depth.
};

// All that a step adds up, in one array, so that one collective sums it. Each entry is added to in
// the order of the micro-batches, whatever the schedule.
class StepTotals {
 public:
  StepTotals(Engine& engine, const Objective& objective)
      : spec_(engine.spec()),
        objective_(objective),
        readback_(engine.readback()),
        sharing_(engine.expert_sharing()),
        expert_ranks_(engine.layout().mesh.size(Axis::expert)),
        position_(engine.layout().mesh.index(engine.comm().rank(), Axis::expert)),
        values_(block_start(spec_.blocks()) + sums_of(objective)) {}

  void add(const TokenBatch& batch, const PassOutputs& outputs) {
    for (const auto& [depth, head] : outputs.heads) {
      if (depth == 0) values_[kTokens] += static_cast<double>(head.token_losses.size(0));
      readback_.fetch(head.token_losses, [this, &batch, at = depth](const Tensor& losses) {
        at == 0 ? objective_.add_terms(batch, values_of(losses), objective_sums())
                : CausalLm().add_terms(batch, values_of(losses), {&values_[kMtp + at - 1], 1});
      });
    }
    for (const auto& [layer, moe] : outputs.moe) add(moe, &values_[block_start(layer)]);
  }

  void finish(Engine& engine, FunctionRef<void(std::vector<double>&)> sum_over_ranks) {
    for (const Tensor& squares : engine.optimizer().gradient_squares()) {
      readback_.fetch(squares,
                      [&](const Tensor& sum) { values_[kGradientSquares] += *sum.data<double>(); });
    }
    readback_.finish();
    sum_over_ranks(values_);
  }

  Losses losses(const StepCounts& counts, double per_batch) {
    const std::vector<double>& targets = counts.targets;
    Losses losses = means_of(objective_, objective_sums(), counts.terms);
    losses.gradient_norm = std::sqrt(values_[kGradientSquares]);
    losses.targets = static_cast<Index>(targets[0]);
    losses.tokens = static_cast<Index>(values_[kTokens]);
    for (std::size_t depth = 1; depth < targets.size(); ++depth) {
      losses.mtp.push_back(values_[kMtp + depth - 1] * share_of(targets[depth]));
    }
    for (Index layer = 0; layer < spec_.blocks(); ++layer) {
      if (!spec_.is_moe(layer)) continue;
      const double* totals = &values_[block_start(layer)];
      losses.auxiliary += per_batch * totals[kAuxiliary];
      losses.z += per_batch * totals[kZ];
      const double* by_rank = totals + kCounts + spec_.moe.experts;
      losses.loads.push_back({layer,
                              {totals + kCounts, by_rank},
                              static_cast<Index>(totals[kDropped]),
                              static_cast<Index>(totals[kRecomputed]),
                              {by_rank, by_rank + expert_ranks_},
                              sharing_.count(layer)});
    }
    return losses;
  }

 private:
  enum Start : std::uint8_t { kGradientSquares, kTokens, kMtp };
  enum InBlock : std::uint8_t { kAuxiliary, kZ, kDropped, kRecomputed, kCounts };

  Index block_start(Index block) const {
    return kMtp + spec_.mtp_depth + block * (kCounts + spec_.moe.experts + expert_ranks_);
  }

  std::span<double> objective_sums() {
    return std::span(values_).subspan(block_start(spec_.blocks()));
  }

  void add(const PassOutputs::Moe& moe, double* totals) {
    const Index experts = spec_.moe.experts, own_routes = kCounts + experts + position_;
    readback_.fetch(moe.packed_report, [=](const Tensor& packed) {
      const RoutingReport report = unpack_report(packed);
      const std::span counts(report.counts.data<Index>(), experts);
      std::transform(counts.begin(), counts.end(), totals + kCounts, totals + kCounts, std::plus{});
      const Index dropped = *report.dropped.data<Index>();
      const Index rows =
          moe.dispatched_routes.value_or(std::accumulate(counts.begin(), counts.end(), -dropped));
      totals[own_routes] += static_cast<double>(rows);
      totals[kAuxiliary] += report.losses.data<float>()[kBalanceLoss];
      totals[kZ] += report.losses.data<float>()[kZLoss];
      totals[kDropped] += static_cast<double>(dropped);
      totals[kRecomputed] += static_cast<double>(std::max<Index>(rows - moe.saved_routes, 0));
    });
  }

  const ModelSpec& spec_;
  const Objective& objective_;
  Readback& readback_;
  const ExpertSharing& sharing_;
  Index expert_ranks_, position_;
  std::vector<double> values_;
};

// A rank that is left with no sequences still has its part in the exchanges, so it gets one token
// that predicts nothing.
TokenBatch scoring_batch(const Scoring& scoring, Index first) {
  TokenBatch batch;
  for (Index i = first; i < std::min(first + scoring.microbatch, scoring.sequences.count); ++i)
    scoring.sequences.append(i, batch);
  if (batch.tokens.empty()) batch.add_document(std::vector<Index>(1), kNoTarget);
  return batch;
}

}  // namespace

std::vector<double> count_targets(const Engine& engine, std::span<const TokenBatch> batches,
                                  const Objective& objective) {
  // Every stage reads the same micro-batches, and so does a context-parallel group.
  const Index rank = engine.comm().rank();
  const bool counts_them =
      engine.layout().stage_of(rank) == 0 && engine.layout().context_index(rank) == 0;
  std::vector<double> counts(2 + engine.spec().mtp_depth);
  for (const TokenBatch& batch : batches.first(counts_them ? batches.size() : 0)) {
    counts[0] += static_cast<double>(objective.terms_in(batch));
    counts[1] += static_cast<double>(batch.target_count);
    for (Index i = 2; const TokenBatch::Shifted& shifted : batch.mtp)
      counts[i++] += static_cast<double>(shifted.target_count);
  }
  return counts;
}

Losses compute_gradients(Engine& engine, const Schedule& schedule, const StepBatches& step_batches,
                         const LossConfig& config, Index seed, Index step,
                         const Objective& objective,
                         FunctionRef<void(std::vector<double>&)> sum_over_ranks) {
  const std::span<const TokenBatch> batches = step_batches.batches;
  const StepCounts counts{step_batches.counts[0],
                          {step_batches.counts.begin() + 1, step_batches.counts.end()}};
  const double per_batch =
      share_of(static_cast<double>(std::ssize(batches) * engine.layout().data_parallel_size()));
  StepInputs inputs{{{static_cast<float>(share_of(counts.terms))},
                     static_cast<float>(config.aux_weight * per_batch),
                     static_cast<float>(config.z_weight * per_batch)},
                    static_cast<std::uint64_t>(seed),
                    step};
  for (const double count : std::span(counts.targets).subspan(1)) {
    const double each = config.mtp_weight / static_cast<double>(engine.spec().mtp_depth);
    inputs.weights.token.push_back(static_cast<float>(each * share_of(count)));
  }
  if (objective.weighs_tokens()) {
    inputs.weights.weigh_tokens = [&](Index microbatch, std::span<const float> losses) {
      return objective.token_weights(batches[microbatch], losses);
    };
  }
  StepTotals totals(engine, objective);
  engine.execute(schedule, batches, Purpose::train, inputs, [&](const PassOutputs& outputs) {
    totals.add(batches[outputs.microbatch], outputs);
  });
  totals.finish(engine, sum_over_ranks);
  return totals.losses(counts, per_batch);
}

void rebalance_routers(Engine& engine, const std::vector<LayerLoad>& loads, double bias_rate) {
  std::vector<Index> counts = engine.route_counts();
  for (const LayerLoad& load : loads) {
    std::ranges::copy(load.counts, counts.begin() + load.layer * engine.spec().moe.experts);
  }
  engine.set_route_counts(std::move(counts));
  if (bias_rate > 0) engine.update_router_biases(bias_rate);
}

Index read_token_losses(Engine& engine, const Scoring& scoring, Index first,
                        FunctionRef<void(const TokenBatch&, std::span<const float>)> read) {
  const Layout& layout = engine.layout();
  const Index count = scoring.sequences.count;
  const Index in_a_round = scoring.microbatch * layout.data_parallel_size();
  const Index rounds_at_once = layout.pipeline.stages > 1 ? 4 * layout.pipeline.stages : 1;
  std::optional<ProgressBar> bar;
  if (!scoring.task.empty()) bar.emplace(scoring.task, count);
  for (Index done = first; done < count;) {
    if (done > first && scoring.give_up()) return done;
    std::vector<TokenBatch> batches(std::min(rounds_at_once, ceil_div(count - done, in_a_round)));
    collectively(engine.comm(), "reading data to score", [&] {
      for (Index round = 0; TokenBatch& batch : batches) {
        const Index number = layout.microbatch_of(engine.comm().rank(), round++);
        batch = scoring_batch(scoring, done + number * scoring.microbatch);
      }
    });
    engine.execute(engine.schedule(Purpose::score, std::ssize(batches)), batches, Purpose::score,
                   {}, [&](const PassOutputs& outputs) {
                     if (outputs.heads.empty()) return;
                     engine.readback().fetch(
                         outputs.heads.at(0).token_losses,
                         [&, number = outputs.microbatch](const Tensor& losses) {
                           read(batches[number], values_of(losses));
                         });
                   });
    engine.readback().finish();
    if (engine.oom_bytes() > 0) return done;
    done = std::min(done + std::ssize(batches) * in_a_round, count);
    if (bar) bar->set(done, count);
  }
  return count;
}

std::optional<Losses> score(Engine& engine, const Scoring& scoring, const Objective& objective) {
  enum Entry : std::uint8_t { kTargets, kTerms, kSums };
  std::vector<double> totals(kSums + sums_of(objective));
  const Index end = read_token_losses(
      engine, scoring, 0, [&](const TokenBatch& batch, std::span<const float> losses) {
        totals[kTargets] += static_cast<double>(batch.target_count);
        totals[kTerms] += static_cast<double>(objective.terms_in(batch));
        objective.add_terms(batch, losses, std::span(totals).subspan(kSums));
      });
  if (end < scoring.sequences.count) return std::nullopt;
  all_reduce_sum(engine.comm(), totals, "summing the validation loss");
  Losses losses = means_of(objective, std::span(totals).subspan(kSums), totals[kTerms]);
  losses.targets = static_cast<Index>(totals[kTargets]);
  return losses;
}

}  // namespace turnout
