#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/cpu/moe/routing.h"
#include "backend/cpu/parallel.h"

namespace turnout::cpu {
namespace {

// Inserts each candidate into a sorted list of the best. Only a strictly larger key moves ahead, so
// ties go to the earlier candidate, and NaN still gives distinct ones.
template <class Candidate>
void select_best(const float* keys, Index count, const Candidate& candidate, Index wanted,
                 Index* ids, float* best) {
  for (Index i = 0; i < count; ++i) {
    const float key = keys[candidate(i)];
    if (i >= wanted && !(key > best[wanted - 1])) continue;
    Index at = std::min(i, wanted - 1);
    for (; at > 0 && key > best[at - 1]; --at) {
      best[at] = best[at - 1];
      ids[at] = ids[at - 1];
    }
    best[at] = key;
    ids[at] = candidate(i);
  }
}

Tensor worker_ids(Context& context, Index count) {
  return context.workspace().allocate("router.ids", DType::i64,
                                      {context.threads(), round_up(count, 8)});
}

}  // namespace

Selector::Selector(Context& context, const RoutingOptions& options, const RoutingInputs& inputs)
    : options_(options),
      inputs_(inputs),
      experts_(inputs.logits.size(1)),
      random_(inputs.rng.generator("sample")),
      keys_(worker_scratch(context, "router.keys", experts_)),
      best_(worker_scratch(context, "router.best", experts_)),
      group_scores_(worker_scratch(context, "router.groups", options.groups)),
      candidates_(worker_ids(context, experts_)),
      best_ids_(worker_ids(context, experts_)) {}

void Selector::select_plainly(const TokenScores& row, int worker, Index* selected) const {
  select_best(row.logits, experts_, std::identity(), options_.top_k, selected,
              best_.row<float>(worker));
}

void Selector::select(Index token, const TokenScores& row, int worker, Index* selected) const {
  const Index top_k = options_.top_k;
  if (options_.force != RoutingOptions::Force::none) {
    const bool spreads = options_.force == RoutingOptions::Force::balance;
    const Index first = spreads ? (inputs_.rng.first_token + token) * top_k : 0;
    for (Index choice = 0; choice < top_k; ++choice) selected[choice] = (first + choice) % experts_;
    return;
  }
  // Logits are in the order of the scores, and differ even where those round to 0 or 1.
  const float* keys = row.logits;
  if (inputs_.bias) {
    auto* biased = keys_.row<float>(worker);
    for (Index e = 0; e < experts_; ++e) biased[e] = row.scores[e] + inputs_.bias.data<float>()[e];
    keys = biased;
  }
  const bool groups_use_keys = options_.groups_score_logits || inputs_.bias;
  const Index count = list_candidates(groups_use_keys ? keys : row.scores, worker);
  const auto* candidates = candidates_.row<Index>(worker);
  select_best(
      keys, count, [&](Index i) { return candidates[i]; }, top_k, selected,
      best_.row<float>(worker));
  sample(token, row.scores, {candidates, candidates + count}, selected);
}

// Group-limited routing: lists the experts of the best groups in rising order, and counts them.
Index Selector::list_candidates(const float* keys, int worker) const {
  auto* candidates = candidates_.row<Index>(worker);
  if (options_.top_groups == options_.groups) {
    std::iota(candidates, candidates + experts_, 0);
    return experts_;
  }
  const Index size = experts_ / options_.groups;
  auto* best = best_.row<float>(worker);
  auto* ids = best_ids_.row<Index>(worker);
  auto* group_scores = group_scores_.row<float>(worker);
  for (Index group = 0; group < options_.groups; ++group) {
    select_best(keys + group * size, size, std::identity(), options_.group_best, ids, best);
    group_scores[group] = std::accumulate(best, best + options_.group_best, 0.0F);
  }
  select_best(group_scores, options_.groups, std::identity(), options_.top_groups, ids, best);
  std::sort(ids, ids + options_.top_groups);
  for (Index i = 0; i < options_.top_groups; ++i) {
    std::iota(candidates + i * size, candidates + (i + 1) * size, ids[i] * size);
  }
  return options_.top_groups * size;
}

// Draws the first or second expert in proportion to its score. The others keep their order.
void Selector::sample(Index token, const float* scores, std::span<const Index> candidates,
                      Index* selected) const {
  using enum RoutingOptions::Noise;
  if (options_.noise != gumbel_first && options_.noise != gumbel_second) return;
  Index* const place = selected + (options_.noise == gumbel_second ? 1 : 0);
  Index winner = *place;
  double largest = 0;
  for (const Index expert : candidates) {
    if (place != selected && expert == selected[0]) continue;
    // Gumbel-max sampling: the key is exp(log(score) + Gumbel noise).
    const double uniform = random_.uniform((inputs_.rng.first_token + token) * experts_ + expert);
    const double key = scores[expert] / -std::log(uniform);
    if (key > largest) {
      largest = key;
      winner = expert;
    }
  }
  Index* const displaced = std::find(place, selected + options_.top_k - 1, winner);
  std::shift_right(place, displaced + 1, 1);
  *place = winner;
}

}  // namespace turnout::cpu
