#include <algorithm>
#include <cmath>

#include "backend/cpu/ids.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/moe/routing.h"
#include "backend/cpu/parallel.h"
#include "backend/cpu/views.h"
#include "core/error.h"
#include "ops/routing_capacity.h"

namespace turnout::cpu {

namespace {

// One call of the router, and what its forward and backward passes compute for each token.
class RoutingCall {
 public:
  RoutingCall(const Context& context, const RoutingOptions& options, const RoutingInputs& inputs,
              const Routing& routing)
      : tokens(inputs.logits.size(0)),
        experts(inputs.logits.size(1)),
        top_k(options.top_k),
        simd_(simd_of(context)),
        options_(options),
        inputs_(inputs),
        routing_(routing),
        noise_(inputs.rng.generator("noise")) {}

  bool is_sigmoid() const { return options_.score == RoutingOptions::Score::sigmoid; }
  bool has_noise() const { return options_.noise == RoutingOptions::Noise::gaussian; }

  // out = softmax(logits). Returns their log-sum-exp.
  float softmax(float* logits, float* out) const {
    const float largest = simd_.maximum(logits, experts);
    const float sum = simd_.exponentiate(logits, 1, largest, out, experts);
    simd_.scale(out, 1 / sum, out, experts, false);
    return largest + std::log(sum);
  }

  struct Scored : TokenScores {
    float* plain;  // The softmax of the logits before noise.
    float log_sum_exp;
  };

  // `scratch` holds twice as many floats as there are experts.
  Scored score(Index token, float* scores, float* scratch) const {
    auto* clean = inputs_.logits.row<float>(token);
    const Scored row{{has_noise() ? add_noise(token, scratch + experts) : clean, scores},
                     scratch,
                     softmax(clean, scratch)};
    if (is_sigmoid()) {
      simd_.sigmoid(row.logits, scores, experts);
    } else if (has_noise()) {
      softmax(row.logits, scores);
    } else {
      std::copy_n(row.plain, experts, scores);
    }
    return row;
  }

  // What turns the scores into the balance loss's probabilities: their sum, which for a softmax is
  // 1.
  float total(const float* scores) const {
    float sum = 0;
    for (Index e = 0; is_sigmoid() && e < experts; ++e) sum += scores[e];
    return is_sigmoid() ? sum : 1;
  }

  float* aux_gradient_of(Index token) const {
    const bool is_shared = routing_.aux_gradient.size(0) == 1;
    return routing_.aux_gradient.row<float>(is_shared ? 0 : token / inputs_.sequence_length);
  }

  // The routes that a token's weights are normalised over.
  const Index* normalized_over(Index token) const {
    return (options_.normalize_after_drop ? routing_.chosen : routing_.selected).row<Index>(token);
  }

  float divisor(Index token, const float* scores) const {
    if (!options_.normalize) return 1;
    float sum = 0;
    for (const Index expert : std::span(normalized_over(token), top_k)) {
      if (expert >= 0) sum += scores[expert];
    }
    return std::max(sum + options_.divisor_epsilon, options_.least_divisor);
  }

  // Adds the route weights' terms of u to `out`. Returns their sum, or 0 if normalising cancels it.
  float add_weight_gradients(Index token, const float* scores, const float* d_weights,
                             float* out) const {
    const float below = divisor(token, scores);
    float along_weights = 0;
    for (Index i = 0; i < top_k; ++i) {
      const Index expert = routing_.chosen.row<Index>(token)[i];
      if (expert < 0) continue;
      const float u = scores[expert] / below * options_.scale * d_weights[i];
      out[expert] += u;
      along_weights += u;
    }
    if (!(options_.normalize && below > options_.least_divisor)) return along_weights;
    for (const Index expert : std::span(normalized_over(token), top_k)) {
      if (expert >= 0) out[expert] -= scores[expert] / below * along_weights;
    }
    return 0;
  }

  const Index tokens, experts, top_k;

 private:
  float* add_noise(Index token, float* out) const {
    const float deviation = options_.noise_scale / static_cast<float>(experts);
    const Index first = (inputs_.rng.first_token + token) * experts;
    for (Index e = 0; e < experts; ++e) {
      out[e] =
          inputs_.logits.row<float>(token)[e] + deviation * noise_.normal_pair(first + e).first;
    }
    return out;
  }

  const Simd& simd_;
  const RoutingOptions& options_;
  const RoutingInputs& inputs_;
  const Routing& routing_;
  CounterRng noise_;
};

void count_routes(const Tensor& selected, const Tensor& counts) {
  std::fill_n(counts.data<Index>(), counts.size(0), 0);
  for (const Index expert : std::span(selected.data<Index>(), selected.elements())) {
    if (expert >= 0) ++counts.data<Index>()[expert];
  }
}

// `terms` is f32 [tokens, kRouterLosses].
void add_up_losses(const Tensor& terms, Index real_tokens, float* losses) {
  double balance = 0;
  double squares = 0;
  for (Index token = 0; token < terms.size(0); ++token) {
    const double log_sum_exp = terms.row<float>(token)[kZLoss];
    balance += terms.row<float>(token)[kBalanceLoss];
    squares += log_sum_exp * log_sum_exp;
  }
  losses[kBalanceLoss] = static_cast<float>(balance);
  losses[kZLoss] =
      static_cast<float>(squares / static_cast<double>(std::max<Index>(real_tokens, 1)));
}

}  // namespace

void route_forward(Context& context, const RoutingOptions& options, const RoutingInputs& inputs,
                   const Routing& routing, const RoutingReport& report) {
  const RoutingCall call(context, options, inputs, routing);
  Arena& workspace = context.workspace();
  const Arena::Scope scope(workspace);
  const Tensor all_scores = workspace.allocate("router.scores", DType::f32, inputs.logits.shape());
  const Tensor terms = workspace.allocate("router.terms", DType::f32, {call.tokens, kRouterLosses});
  const Tensor scratch = worker_scratch(context, "router.softmax", 2 * call.experts);
  const Tensor counted =
      options.balances_plain_top_k
          ? workspace.allocate("router.counted", DType::i64, routing.chosen.shape())
          : routing.selected;
  const Selector selector(context, options, inputs);
  const RowBlocks blocks(call.tokens, call.experts);

  parallel_rows(context, blocks, [&](Index token, Index, int worker) {
    auto* selected = routing.selected.row<Index>(token);
    auto* scores = all_scores.row<float>(token);
    clear(terms.row<float>(token), kRouterLosses);
    if (inputs.mask && inputs.mask.data<Index>()[token] == 0) {
      std::fill_n(selected, call.top_k, -1);
      std::fill_n(counted.row<Index>(token), call.top_k, -1);
    } else {
      const RoutingCall::Scored row = call.score(token, scores, scratch.row<float>(worker));
      terms.row<float>(token)[kZLoss] = row.log_sum_exp;
      selector.select(token, row, worker, selected);
      if (options.balances_plain_top_k) {
        selector.select_plainly(row, worker, counted.row<Index>(token));
      }
    }
    for (Index i = 0; i < call.top_k; ++i) {
      routing.chosen.row<Index>(token)[i] = selected[i];
      routing.weights.row<float>(token)[i] = selected[i] < 0 ? 0 : scores[selected[i]];
    }
  });
  if (context.is_dry_run()) {
    drop_routes(context, options, inputs.rng, 0, report.counts, routing);  // For its workspace.
    return;
  }

  const Index real_tokens = count_real_tokens(routing.selected);
  count_routes(routing.selected, report.counts);
  *report.dropped.data<Index>() =
      drop_routes(context, options, inputs.rng, capacity_of(options, real_tokens, call.experts),
                  report.counts, routing);
  fill_aux_gradient(options, inputs, counted, routing.aux_gradient);
  parallel_rows(context, blocks, [&](Index token, Index, int) {
    if (*routing.selected.row<Index>(token) < 0) return;
    auto* scores = all_scores.row<float>(token);
    auto* weights = routing.weights.row<float>(token);
    const float divisor = call.divisor(token, scores);
    for (Index i = 0; i < call.top_k; ++i) {
      const bool is_kept = routing.chosen.row<Index>(token)[i] >= 0;
      weights[i] = is_kept ? weights[i] / divisor * options.scale : 0;
    }
    terms.row<float>(token)[kBalanceLoss] =
        simd_of(context).dot(scores, call.aux_gradient_of(token), call.experts) /
        call.total(scores);
  });
  add_up_losses(terms, real_tokens, report.losses.data<float>());
}

// ops/routing.h gives the formula. `out` first holds its u, and then the logits' gradient.
void route_backward(Context& context, const RoutingOptions& options, const RoutingInputs& inputs,
                    const Routing& routing, const RoutingGradients& gradients,
                    const Tensor& d_logits) {
  const RoutingCall call(context, options, inputs, routing);
  const Index experts = call.experts;
  RowIds chosen("chosen", routing.chosen, -1, experts);
  RowIds selected("chosen", routing.selected, -1, experts);
  const Arena::Scope scope(context.workspace());
  const Tensor scratch = worker_scratch(context, "router.scores", 3 * experts);
  if (context.is_dry_run()) return;
  float d_balance = gradients.balance_loss, d_z = gradients.z_loss;
  if (gradients.losses) {
    d_balance = gradients.losses.data<float>()[kBalanceLoss];
    d_z = gradients.losses.data<float>()[kZLoss];
  }
  const auto real_tokens = static_cast<float>(d_z == 0 ? 0 : count_real_tokens(routing.selected));

  parallel_rows(context, {call.tokens, experts}, [&](Index token, Index, int worker) {
    if (!chosen.is_valid(token) || !selected.is_valid(token)) return;
    auto* out = d_logits.row<float>(token);
    if (*routing.selected.row<Index>(token) < 0) return clear(out, experts);
    auto* scores = scratch.row<float>(worker);
    const RoutingCall::Scored row = call.score(token, scores, scores + experts);

    float* aux_gradient = call.aux_gradient_of(token);
    const float total = call.total(scores);
    const float mean = simd_of(context).dot(scores, aux_gradient, experts) / total;
    for (Index e = 0; e < experts; ++e) {
      out[e] = d_balance * (scores[e] / total) * (aux_gradient[e] - mean);
    }

    const float along_weights =
        call.add_weight_gradients(token, scores, gradients.weights.row<float>(token), out);
    if (call.is_sigmoid()) {
      for (Index e = 0; e < experts; ++e) out[e] *= 1 - scores[e];
    } else {
      simd_of(context).scale(scores, -along_weights, out, experts, true);
    }
    if (d_z == 0) return;
    simd_of(context).scale(row.plain, 2 * d_z * row.log_sum_exp / real_tokens, out, experts, true);
  });
  chosen.finish(context);
  selected.finish(context);
}

}  // namespace turnout::cpu
