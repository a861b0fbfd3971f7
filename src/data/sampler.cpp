#include "data/sampler.h"
#include <cmath>
#include <numeric>
#include "core/random.h"

namespace turnout {

Sampler::Sampler(std::shared_ptr<const Dataset> data, std::vector<double> weights,
                 const SamplerConfig& config)
    : data_(std::move(data)), config_(config), weights_(std::move(weights)) {
  if (weights_.empty()) weights_ = {1};
  for (auto weight = weights_.begin(); weight != weights_.end(); ++weight)
    parts_.push_back(*weight / std::accumulate(weight, weights_.end(), 0.0));
}

double Sampler::share(Index source) const {
  return weights_[source] / std::accumulate(weights_.begin(), weights_.end(), 0.0);
}

// Of the first n draws that reach it, a source takes round(n · part), and hands the others on to
// the next. So every stretch of draws is blended evenly, and a draw is found without earlier ones.
void Sampler::append_draw(Index draw, TokenBatch& batch) const {
  Index source = 0;
  for (; source + 1 < std::ssize(parts_); ++source) {
    const auto taken_of = [part = parts_[source]](Index draws) -> Index {
      return std::llround(static_cast<double>(draws) * part);
    };
    const Index taken = taken_of(draw);
    const bool takes_it = taken_of(draw + 1) > taken;
    draw = takes_it ? taken : draw - taken;
    if (takes_it) break;
  }
  const Sequences& sequences = data_->training(source);
  const Index epoch = draw / sequences.count, nth = draw % sequences.count;
  const CounterRng order(config_.seed, epoch,
                         source == 0 ? "shuffle" : fmt::format("shuffle {}", source));
  sequences.append(config_.shuffle ? order.permuted(nth, sequences.count) : nth, batch);
}

std::vector<TokenBatch> Sampler::step_batches(Index step, Index microbatch, const Layout& layout,
                                              Index rank, bool with_token_indices) const {
  std::vector<TokenBatch> batches(layout.microbatches_in(config_.batch, microbatch));
  for (Index nth = 0; TokenBatch& batch : batches) {
    const Index first = (step - 1) * config_.batch + layout.microbatch_of(rank, nth++) * microbatch;
    for (Index draw = first; draw < first + microbatch; ++draw) {
      append_draw(draw, batch);
      if (!with_token_indices) continue;
      // Each sequence starts where it would if all were full.
      Index index = draw % config_.batch * data_->packing().longest_sequence();
      while (batch.token_indices.size() < batch.tokens.size())
        batch.token_indices.push_back(index++);
    }
    batch.room = microbatch * data_->packing().longest_sequence();
    batch.add_mtp_inputs(config_.mtp_depth);
  }
  return batches;
}

Sequences Sampler::step_sequences(Index step) const {
  return {config_.batch, [this, step](Index sequence, TokenBatch& batch) {
            append_draw((step - 1) * config_.batch + sequence, batch);
          }};
}

}  // namespace turnout
