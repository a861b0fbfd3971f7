#include "train/objectives/dpo.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "io/checksum.h"

namespace turnout {
namespace {

// A batch that only stands in for an idle rank has one document, and so no pair.
Index pairs_in(const TokenBatch& batch) { return (std::ssize(batch.document_offsets) - 1) / 2; }

// One document's part of something that has a value for each token.
template <class Values>
auto part_of(Values& values, const TokenBatch& batch, Index document) {
  const Index start = batch.document_offsets[document];
  return std::span(values).subspan(start, batch.document_offsets[document + 1] - start);
}

// log(1 + exp(x)), without overflow.
double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

std::vector<std::uint64_t> reply_hashes(const TokenBatch& batch) {
  std::vector<std::uint64_t> hashes(2 * pairs_in(batch));
  for (Index document = 0; document < std::ssize(hashes); ++document) {
    Checksum checksum;
    for (const std::vector<Index>* ids : {&batch.tokens, &batch.targets}) {
      const auto own = part_of(*ids, batch, document);
      checksum.add({reinterpret_cast<const char*>(own.data()), own.size_bytes()});
    }
    hashes[document] = checksum.value();
  }
  return hashes;
}

std::vector<ReferenceScores::Entry> reply_scores(const TokenBatch& batch,
                                                 std::span<const float> losses) {
  std::vector<ReferenceScores::Entry> scores;
  for (const std::uint64_t hash : reply_hashes(batch)) {
    const auto own = part_of(losses, batch, std::ssize(scores));
    scores.push_back({hash, -std::accumulate(own.begin(), own.end(), 0.0)});
  }
  return scores;
}

double Dpo::reward_of(const ReferenceScores::Entry& score) const {
  return beta_ * (score.log_probability - reference_.find(score.reply).value());
}

std::vector<std::string> Dpo::metric_names() const {
  return {"reward_margin", "reward_accuracy", "chosen_reward", "rejected_reward",
          "likelihood_accuracy"};
}

Index Dpo::terms_in(const TokenBatch& batch) const { return pairs_in(batch); }

void Dpo::add_terms(const TokenBatch& batch, std::span<const float> losses,
                    std::span<double> sums) const {
  const auto scores = reply_scores(batch, losses);
  for (std::size_t i = 0; i < scores.size(); i += 2) {
    const double chosen = reward_of(scores[i]), rejected = reward_of(scores[i + 1]);
    const bool is_likelier = scores[i].log_probability > scores[i + 1].log_probability;
    const std::array terms{softplus(rejected - chosen),
                           chosen - rejected,
                           chosen > rejected ? 1.0 : 0.0,
                           chosen,
                           rejected,
                           is_likelier ? 1.0 : 0.0};
    std::ranges::transform(sums, terms, sums.begin(), std::plus{});
  }
}

// A token's loss is minus its log-probability, so a chosen token's weight is
// beta · sigmoid(-margin), and a rejected one's is the opposite.
std::vector<float> Dpo::token_weights(const TokenBatch& batch,
                                      std::span<const float> losses) const {
  const auto scores = reply_scores(batch, losses);
  std::vector<float> weights(losses.size());
  for (Index i = 0; i < std::ssize(scores); i += 2) {
    const double margin = reward_of(scores[i]) - reward_of(scores[i + 1]);
    const auto weight = static_cast<float>(beta_ / (1 + std::exp(margin)));
    std::ranges::fill(part_of(weights, batch, i), weight);
    std::ranges::fill(part_of(weights, batch, i + 1), -weight);
  }
  return weights;
}

}  // namespace turnout
