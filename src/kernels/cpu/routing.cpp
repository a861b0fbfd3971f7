#include "kernels/routing.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "kernels/checks.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/views.h"

namespace turnout {

using namespace cpu;

namespace {

// Inserts each score into a sorted list of the best. Only a strictly larger score moves ahead, so
// ties go to the lower expert, and NaN still gives distinct experts.
void select_best(const float* scores, Index experts, Index top_k, Index* chosen, float* best) {
  for (Index expert = 0; expert < experts; ++expert) {
    const float score = scores[expert];
    if (expert >= top_k && !(score > best[top_k - 1])) continue;
    Index at = std::min(expert, top_k - 1);
    for (; at > 0 && score > best[at - 1]; --at) {
      best[at] = best[at - 1];
      chosen[at] = chosen[at - 1];
    }
    best[at] = score;
    chosen[at] = expert;
  }
}

float chosen_probability(const Routing& routing, Index token) {
  float sum = 0;
  for (Index choice = 0; choice < routing.chosen.size(1); ++choice) {
    sum += routing.probabilities.row<float>(token)[routing.chosen.row<Index>(token)[choice]];
  }
  return sum;
}

// The balance loss is Σ over tokens and experts of probability · count · this.
double balance_factor(const Routing& routing) {
  const auto tokens = static_cast<double>(std::max<Index>(routing.chosen.size(0), 1));
  return static_cast<double>(routing.counts.size(0)) /
         (tokens * tokens * static_cast<double>(routing.chosen.size(1)));
}

void count_and_score(const Routing& routing, const float* probability_sums, float* losses) {
  const Index tokens = routing.chosen.size(0);
  auto* counts = routing.counts.data<Index>();
  std::fill_n(counts, routing.counts.size(0), 0);
  for (Index route = 0; route < routing.chosen.elements(); ++route) {
    ++counts[routing.chosen.data<Index>()[route]];
  }
  double balance = 0;
  for (Index expert = 0; expert < routing.counts.size(0); ++expert) {
    balance += probability_sums[expert] * static_cast<double>(counts[expert]);
  }
  double squares = 0;
  for (Index token = 0; token < tokens; ++token) {
    const double value = routing.log_sum_exp.data<float>()[token];
    squares += value * value;
  }
  losses[kBalanceLoss] = static_cast<float>(balance * balance_factor(routing));
  losses[kZLoss] = static_cast<float>(squares / static_cast<double>(std::max<Index>(tokens, 1)));
}

}  // namespace

Routing Routing::allocate(Arena& arena, Index tokens, Index experts, Index top_k) {
  require(top_k >= 1 && top_k <= experts, "top_k is {}; it must be from 1 to {}", top_k, experts);
  return {.probabilities = arena.allocate("router.probabilities", DType::f32, {tokens, experts}),
          .log_sum_exp = arena.allocate("router.log_sum_exp", DType::f32, {tokens}),
          .chosen = arena.allocate("router.chosen", DType::i64, {tokens, top_k}),
          .weights = arena.allocate("router.weights", DType::f32, {tokens, top_k}),
          .counts = arena.allocate("router.counts", DType::i64, {experts})};
}

void route_forward(Context& context, const Tensor& logits, bool normalize, const Routing& routing,
                   const Tensor& losses) {
  check_dense("logits", logits, DType::f32, routing.probabilities.shape());
  check_dense("losses", losses, DType::f32, {kRouterLosses});
  const Simd& simd = context.simd();
  const Index experts = logits.size(1);
  const Index top_k = routing.chosen.size(1);
  const Arena::Scope scope(context.workspace());
  const RowBlocks blocks(logits.size(0), experts);
  const BlockSums sums(context, blocks, experts);

  parallel_rows(context, blocks, [&](Index token, Index, int) {
    auto* probabilities = routing.probabilities.row<float>(token);
    auto* weights = routing.weights.row<float>(token);
    const float largest = simd.maximum(logits.row<float>(token), experts);
    const float sum =
        simd.exponentiate(logits.row<float>(token), 1, largest, probabilities, experts);
    simd.scale(probabilities, 1 / sum, probabilities, experts, false);
    simd.scale(probabilities, 1, sums.for_row(token), experts, true);
    routing.log_sum_exp.data<float>()[token] = largest + std::log(sum);
    select_best(probabilities, experts, top_k, routing.chosen.row<Index>(token), weights);
    if (!normalize) return;
    const float total = chosen_probability(routing, token);
    for (Index choice = 0; choice < top_k; ++choice) weights[choice] /= total;
  });

  const Tensor totals = context.workspace().allocate("router.totals", DType::f32, {experts});
  sums.add_up(totals, Write::overwrite);
  if (context.device() == Device::none) return;
  count_and_score(routing, totals.data<float>(), losses.data<float>());
}

// With g the gradient of the probabilities p, that of the logits is p · (g - <g, p>). The z-loss
// adds a multiple of p. Normalised weights are themselves a softmax, over the chosen logits.
void route_backward(Context& context, const Routing& routing, bool normalize,
                    const RoutingGradients& gradients, const Tensor& d_logits) {
  check_dense("d_weights", gradients.weights, DType::f32, routing.weights.shape());
  check_dense("d_logits", d_logits, DType::f32, routing.probabilities.shape());
  const Index tokens = d_logits.size(0);
  const Index experts = d_logits.size(1);
  const Index top_k = routing.chosen.size(1);
  const Arena::Scope scope(context.workspace());
  const Tensor pressure = context.workspace().allocate("router.pressure", DType::f32, {experts});
  if (context.device() == Device::none) return;
  auto* from_balance = pressure.data<float>();
  for (Index expert = 0; expert < experts; ++expert) {
    const auto count = static_cast<double>(routing.counts.data<Index>()[expert]);
    from_balance[expert] =
        static_cast<float>(gradients.balance_loss * balance_factor(routing) * count);
  }

  parallel_rows(context, {tokens, experts}, [&](Index token, Index, int) {
    auto* probabilities = routing.probabilities.row<float>(token);
    auto* weights = routing.weights.row<float>(token);
    auto* d_weights = gradients.weights.row<float>(token);
    auto* out = d_logits.row<float>(token);
    float along_weights = 0;
    for (Index i = 0; i < top_k; ++i) along_weights += weights[i] * d_weights[i];
    const float from_z = 2 * gradients.z_loss * routing.log_sum_exp.data<float>()[token] /
                         static_cast<float>(tokens);
    const float common = from_z - context.simd().dot(from_balance, probabilities, experts) -
                         (normalize ? 0 : along_weights);
    for (Index e = 0; e < experts; ++e) out[e] = probabilities[e] * (from_balance[e] + common);
    for (Index i = 0; i < top_k; ++i) {
      out[routing.chosen.row<Index>(token)[i]] +=
          weights[i] * (d_weights[i] - (normalize ? along_weights : 0));
    }
  });
}

}  // namespace turnout
