#pragma once

#include <span>
#include <string>
#include <vector>

#include "data/token_batch.h"

namespace turnout {

/// What a run minimises: the mean of some terms, such as tokens or preference pairs. The LM head
/// gives each token's cross-entropy forward, and takes a weight for each token backward. No term
/// spans two micro-batches, so an objective knows nothing of ranks or schedules.
class Objective {
 public:
  virtual ~Objective() = default;

  /// What it reports beside the loss. Each is a mean over the terms too.
  virtual std::vector<std::string> metric_names() const { return {}; }
  virtual Index terms_in(const TokenBatch& batch) const = 0;
  /// Adds the batch's terms to sums[0], and their metrics to the rest. `losses` is [tokens].
  virtual void add_terms(const TokenBatch& batch, std::span<const float> losses,
                         std::span<double> sums) const = 0;

  /// If false, every token's weight is 1, and the head computes its logits once and not twice.
  virtual bool weighs_tokens() const { return false; }
  /// [tokens]: the gradient of the sum of the batch's terms with respect to each of `losses`.
  virtual std::vector<float> token_weights(const TokenBatch& /*batch*/,
                                           std::span<const float> losses) const {
    std::vector<float> ones(losses.size(), 1);
    return ones;
  }
};

}  // namespace turnout
