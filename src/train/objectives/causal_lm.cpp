#include "train/objectives/causal_lm.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "comm/collectives.h"
#include "nn/moe/router_layer.h"
#include "ops/vocabulary.h"

namespace turnout {
namespace {

void add_loss(Readback& readback, const PassOutputs::Head& head, double& total) {
  readback.fetch(head.token_losses, [&total](const Tensor& losses) {
    total += std::accumulate(losses.data<float>(), losses.data<float>() + losses.size(0), 0.0);
  });
}

// 1 / count, which is the weight of one term of a mean. With no terms there is nothing to weight.
double share_of(double count) { return 1 / std::max(count, 1.0); }

// Every stage reads the same micro-batches, so only the first counts them.
bool counts_targets(const Engine& engine) {
  return engine.layout().stage_of(engine.comm().rank()) == 0;
}

// The targets of the whole batch, by MTP depth.
std::vector<double> count_targets(const Engine& engine, std::span<const TokenBatch> batches) {
  std::vector<double> counts(engine.spec().mtp_depth + 1);
  for (const TokenBatch& batch : batches.first(counts_targets(engine) ? batches.size() : 0)) {
    counts[0] += static_cast<double>(batch.target_count);
    for (std::size_t depth = 1; depth < counts.size(); ++depth) {
      counts[depth] += static_cast<double>(batch.mtp[depth - 1].target_count);
    }
  }
  all_reduce_sum(engine.comm(), counts, "counting targets");
  return counts;
}

// All that a step adds up, in one array, so that one collective sums it. Each entry is added to in
// the order of the micro-batches, whatever the schedule.
class StepTotals {
 public:
  explicit StepTotals(Engine& engine)
      : spec_(engine.spec()), readback_(engine.readback()), values_(block_start(spec_.blocks())) {}

  void add(const PassOutputs& outputs) {
    for (const auto& [depth, head] : outputs.heads) {
      if (depth == 0) values_[kTokens] += static_cast<double>(head.token_losses.size(0));
      add_loss(readback_, head, values_[kHeads + depth]);
    }
    for (const auto& [layer, moe] : outputs.moe) add(moe, &values_[block_start(layer)]);
  }

  void finish(Engine& engine) {
    for (const Tensor& squares : engine.optimizer().gradient_squares()) {
      readback_.fetch(squares,
                      [&](const Tensor& sum) { values_[kGradientSquares] += *sum.data<double>(); });
    }
    readback_.finish();
    all_reduce_sum(engine.comm(), values_, "summing the losses");
  }

  Losses losses(const std::vector<double>& targets, double per_batch) const {
    Losses losses{.cross_entropy = values_[kHeads] * share_of(targets[0]),
                  .gradient_norm = std::sqrt(values_[kGradientSquares]),
                  .targets = static_cast<Index>(targets[0]),
                  .tokens = static_cast<Index>(values_[kTokens])};
    for (std::size_t depth = 1; depth < targets.size(); ++depth) {
      losses.mtp.push_back(values_[kHeads + depth] * share_of(targets[depth]));
    }
    for (Index layer = 0; layer < spec_.blocks(); ++layer) {
      if (!spec_.is_moe(layer)) continue;
      const double* totals = &values_[block_start(layer)];
      losses.auxiliary += per_batch * totals[kAuxiliary];
      losses.z += per_batch * totals[kZ];
      losses.loads.push_back({layer,
                              {totals + kCounts, totals + kCounts + spec_.moe.experts},
                              static_cast<Index>(totals[kDropped]),
                              static_cast<Index>(totals[kRecomputed])});
    }
    return losses;
  }

 private:
  enum Start : std::uint8_t { kGradientSquares, kTokens, kHeads };
  enum InBlock : std::uint8_t { kAuxiliary, kZ, kDropped, kRecomputed, kCounts };

  Index block_start(Index block) const {
    return kHeads + spec_.mtp_depth + 1 + block * (kCounts + spec_.moe.experts);
  }

  void add(const PassOutputs::Moe& moe, double* totals) {
    const Index experts = spec_.moe.experts;
    readback_.fetch(moe.packed_report, [=](const Tensor& packed) {
      const RoutingReport report = unpack_report(packed);
      const std::span counts(report.counts.data<Index>(), experts);
      std::transform(counts.begin(), counts.end(), totals + kCounts, totals + kCounts, std::plus{});
      const Index dropped = *report.dropped.data<Index>();
      const Index rows =
          moe.dispatched_routes.value_or(std::accumulate(counts.begin(), counts.end(), -dropped));
      totals[kAuxiliary] += report.losses.data<float>()[kBalanceLoss];
      totals[kZ] += report.losses.data<float>()[kZLoss];
      totals[kDropped] += static_cast<double>(dropped);
      totals[kRecomputed] += static_cast<double>(std::max<Index>(rows - moe.saved_routes, 0));
    });
  }

  const ModelSpec& spec_;
  Readback& readback_;
  std::vector<double> values_;
};

// A rank that is left with no sequences still has its part in the exchanges, so it gets one token
// that predicts nothing.
TokenBatch scoring_batch(const Sequences& sequences, Index microbatch, Index number) {
  TokenBatch batch;
  for (Index i = number * microbatch; i < std::min((number + 1) * microbatch, sequences.count);
       ++i) {
    sequences.append(i, batch);
  }
  if (batch.tokens.empty()) batch.add_document(std::vector<Index>(1), kNoTarget);
  return batch;
}

}  // namespace

Losses compute_gradients(Engine& engine, const Schedule& schedule,
                         std::span<const TokenBatch> batches, const LossConfig& config, Index seed,
                         Index step) {
  const std::vector<double> targets = count_targets(engine, batches);
  const double per_batch =
      share_of(static_cast<double>(std::ssize(batches) * engine.layout().data_parallel_size()));
  StepInputs inputs{{{static_cast<float>(share_of(targets[0]))},
                     static_cast<float>(config.aux_weight * per_batch),
                     static_cast<float>(config.z_weight * per_batch)},
                    static_cast<std::uint64_t>(seed),
                    step};
  for (const double count : std::span(targets).subspan(1)) {
    const double each = config.mtp_weight / static_cast<double>(engine.spec().mtp_depth);
    inputs.weights.token.push_back(static_cast<float>(each * share_of(count)));
  }
  StepTotals totals(engine);
  engine.execute(schedule, batches, Purpose::train, inputs,
                 [&](const PassOutputs& outputs) { totals.add(outputs); });
  totals.finish(engine);
  return totals.losses(targets, per_batch);
}

void rebalance_routers(Engine& engine, const std::vector<LayerLoad>& loads, double bias_rate) {
  std::vector<Index> counts = engine.route_counts();
  for (const LayerLoad& load : loads) {
    std::ranges::copy(load.counts, counts.begin() + load.layer * engine.spec().moe.experts);
  }
  engine.set_route_counts(std::move(counts));
  if (bias_rate > 0) engine.update_router_biases(bias_rate);
}

std::optional<Losses> score(Engine& engine, const Sequences& sequences, Index microbatch,
                            FunctionRef<bool()> give_up) {
  const Layout& layout = engine.layout();
  const Index rounds = ceil_div(ceil_div(sequences.count, microbatch), layout.data_parallel_size());
  const Index at_once = layout.pipeline.stages > 1 ? 4 * layout.pipeline.stages : 1;
  double loss = 0, targets = 0;
  for (Index done = 0; done < rounds; done += at_once) {
    if (done > 0 && give_up()) return std::nullopt;
    std::vector<TokenBatch> batches;
    collectively(engine.comm(), "reading validation data", [&] {
      for (Index round = done; round < std::min(done + at_once, rounds); ++round) {
        const Index number = layout.microbatch_of(engine.comm().rank(), round);
        const Index count =
            batches.emplace_back(scoring_batch(sequences, microbatch, number)).target_count;
        if (counts_targets(engine)) targets += static_cast<double>(count);
      }
    });
    engine.execute(engine.schedule(Purpose::score, std::ssize(batches)), batches, Purpose::score,
                   {}, [&](const PassOutputs& outputs) {
                     if (!outputs.heads.empty())
                       add_loss(engine.readback(), outputs.heads.at(0), loss);
                   });
    engine.readback().finish();
    if (engine.oom_bytes() > 0) return std::nullopt;
  }
  std::array sums{loss, targets};
  all_reduce_sum(engine.comm(), sums, "summing the validation loss");
  return Losses{.cross_entropy = sums[0] * share_of(sums[1]),
                .targets = static_cast<Index>(sums[1])};
}

}  // namespace turnout
