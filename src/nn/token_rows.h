#pragma once

#include "nn/pass.h"

namespace turnout {

/// Trained rows of a frozen embedding or head, as PEFT's `trainable_token_indices`. They replace
/// the table's own rows before each use, so the kernels need no special case.
class TokenRows {
 public:
  /// Row i is that of token `ids[i]`.
  TokenRows(Parameters& parameters, WeightId table, const std::vector<Index>& ids);
  /// The same rows, for an LM head that is tied to the embedding.
  TokenRows tied_use(Parameters& parameters, WeightId table) const;

  WeightId weight() const { return rows_; }
  /// The ids, in order, as runs of neighbours.
  const std::vector<HeadGradients::Run>& runs() const { return runs_; }

  void write_into_table(const Pass& pass) const;
  /// The embedding's weight gradient, from that of its output [tokens, hidden].
  void backward_embedding(const Pass& pass, const Tensor& d_out) const;

 private:
  WeightId table_, rows_;
  std::vector<HeadGradients::Run> runs_;
};

}  // namespace turnout
