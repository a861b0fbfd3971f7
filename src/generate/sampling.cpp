#include "generate/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace turnout {
namespace {

// A token is penalised once, however often it came.
std::vector<float> penalised(std::span<const float> logits, std::span<const Index> earlier,
                             float penalty) {
  std::vector<float> scores(logits.begin(), logits.end());
  for (const Index token : earlier) {
    if (token >= std::ssize(logits)) continue;
    scores[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
  }
  return scores;
}

}  // namespace

Index sample(std::span<const float> logits, std::span<const Index> earlier,
             const SamplingConfig& config, double uniform) {
  std::vector<float> scores;
  if (config.repetition_penalty != 1)
    logits = scores = penalised(logits, earlier, static_cast<float>(config.repetition_penalty));
  const Index best = std::ranges::max_element(logits) - logits.begin();
  if (config.temperature == 0) return best;

  const auto is_likelier = [&](Index a, Index b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  };
  const auto weight_of = [&](Index token) {
    return std::exp((double{logits[token]} - logits[best]) / config.temperature);
  };
  std::vector<Index> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  Index sorted = 0;
  const auto sort_first = [&](Index count) {
    count = std::min(count, std::ssize(order));
    std::partial_sort(order.begin() + sorted, order.begin() + count, order.end(), is_likelier);
    sorted = count;
  };
  if (config.top_k > 0) {
    sort_first(config.top_k);
    order.resize(sorted);
  }
  double all = 0;
  for (const Index token : order) all += weight_of(token);

  // A vocabulary is large and a nucleus is small, so only as much is sorted as is reached. With
  // nothing to cut off, the draw itself says how far that is.
  const bool cuts = config.top_p < 1 || config.min_p > 0;
  const double enough = all * (cuts ? config.top_p : uniform);
  std::vector<double> totals;
  double total = 0;
  for (Index i = 0; i < std::ssize(order) && (i == 0 || total < enough); ++i) {
    if (i == sorted) sort_first(std::max<Index>(16 * sorted, 64));
    const double weight = weight_of(order[i]);
    if (weight < config.min_p) break;
    totals.push_back(total += weight);
  }
  if (!cuts) return order[totals.size() - 1];
  return order[std::ranges::lower_bound(totals, uniform * total) - totals.begin()];
}

}  // namespace turnout
