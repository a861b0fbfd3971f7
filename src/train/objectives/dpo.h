#pragma once

#include "run/reference_scores.h"
#include "train/objectives/objective.h"

namespace turnout {

/// Direct preference optimisation (arXiv 2305.18290). Documents 2i and 2i + 1 of a batch are a
/// pair's chosen and rejected chats, and each pair is a term:
///   reward = beta · (log p(reply) - log p_reference(reply))
///   loss = -log sigmoid(the chosen reward - the rejected reward)
class Dpo final : public Objective {
 public:
  /// It borrows `reference`, which must have every reply by the time that it is given a batch.
  Dpo(double beta, const ReferenceScores& reference) : beta_(beta), reference_(reference) {}

  std::vector<std::string> metric_names() const override;
  Index terms_in(const TokenBatch& batch) const override;
  void add_terms(const TokenBatch& batch, std::span<const float> losses,
                 std::span<double> sums) const override;
  bool weighs_tokens() const override { return true; }
  std::vector<float> token_weights(const TokenBatch& batch,
                                   std::span<const float> losses) const override;

 private:
  double reward_of(const ReferenceScores::Entry& score) const;

  double beta_;
  const ReferenceScores& reference_;
};

/// The hash by which ReferenceScores knows each reply of a batch of pairs.
std::vector<std::uint64_t> reply_hashes(const TokenBatch& batch);
/// Those, each with the log-probability that the tokens' losses give it.
std::vector<ReferenceScores::Entry> reply_scores(const TokenBatch& batch,
                                                 std::span<const float> losses);

}  // namespace turnout
