#pragma once

#include "data/dataset.h"
#include "schedule/layout.h"

namespace turnout {

/// Blends and shuffles a dataset's training sequences into batches. A step's batch is a function of
/// the step's number, so a checkpoint has no position in the data to save.
class Sampler {
 public:
  /// `weights` has one for each source, or none if there is one source.
  Sampler(std::shared_ptr<const Dataset> data, std::vector<double> weights,
          const SamplerConfig& config);

  /// The fraction of the sequences that come from this source.
  double share(Index source) const;
  /// A rank's micro-batches of a step, counted from 1. No layout changes what a micro-batch holds.
  /// Only dropout needs their `token_indices`.
  std::vector<TokenBatch> step_batches(Index step, Index microbatch, const Layout& layout = {},
                                       Index rank = 0, bool with_token_indices = false) const;
  /// All the sequences of a step. They borrow this.
  Sequences step_sequences(Index step) const;

 private:
  void append_draw(Index draw, TokenBatch& batch) const;

  std::shared_ptr<const Dataset> data_;
  SamplerConfig config_;
  std::vector<double> weights_;
  std::vector<double> parts_;  // parts_[i] = weights_[i] / the sum of the weights from i on.
};

}  // namespace turnout
