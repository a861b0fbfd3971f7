#include <bit>
#include <climits>

#include "backend/cuda/kernels.h"
#include "backend/cuda/moe/routing_balance.h"
#include "backend/cuda/moe/routing_capacity.h"
#include "backend/cuda/moe/routing_rng.h"
#include "backend/cuda/moe/routing_selection.h"
#include "backend/cuda/moe/routing_weights.h"

namespace turnout::cuda {
namespace {

// 1,024 blocks fill an H100. Past them a warp takes several tokens, which bounds the scratch.
Index routing_blocks(const RoutingCall& call) {
  return std::clamp<Index>(ceil_div(call.tokens, kRoutingWarps), 1, 1024);
}

// Builds the kernels' arguments. With Gaussian noise, it puts the noisy logits in the workspace.
RoutingCall start_routing(Context& context, const RoutingOptions& options,
                          const RoutingInputs& inputs, const Routing& routing) {
  const Index tokens = inputs.logits.size(0), experts = inputs.logits.size(1);
  require(routing.chosen.elements() < INT_MAX - CountExpertLoads<int>::kThreads,
          "{} tokens with a top_k of {} are more routes than a GPU takes in one call", tokens,
          options.top_k);
  const bool has_parts = routing.aux_gradient.size(0) > 1;
  RoutingCall call{.options = options,
                   .tokens = tokens,
                   .first_token = inputs.rng.first_token,
                   .experts = static_cast<int>(experts),
                   .top_k = static_cast<int>(options.top_k),
                   .clean_logits = pointer<float>(inputs.logits),
                   .logits = pointer<float>(inputs.logits),
                   .chosen = pointer<Index>(routing.chosen),
                   .selected = pointer<Index>(routing.selected),
                   .aux_gradient = pointer<float>(routing.aux_gradient),
                   .part_length = has_parts ? inputs.sequence_length : std::max<Index>(tokens, 1)};
  if (options.noise != RoutingOptions::Noise::gaussian) return call;
  auto* noisy = take_workspace<float>(context, "router.noisy_logits", tokens * experts);
  launch_each(context, tokens * experts,
              AddRouterNoise{
                  call.clean_logits, noisy, router_generator(context, inputs.rng, "noise"),
                  call.first_token * experts, options.noise_scale / static_cast<float>(experts)});
  call.logits = noisy;
  return call;
}

template <class Counter>
struct ExpertLoads {
  const Index* routes;
  Index part_length;
  int choices;
  Counter* loads;
  int* real_tokens;
  int* real_parts = nullptr;
};

template <class Counter>
void count_expert_loads(const Context& context, const RoutingCall& call,
                        const ExpertLoads<Counter>& to) {
  if (call.tokens == 0) return;
  const Index chunks = ceil_div(to.part_length, CountExpertLoads<Counter>::kChunkTokens);
  launch(context, {ceil_div(call.tokens, to.part_length) * chunks},
         CountExpertLoads<Counter>{to.routes, call.tokens, to.part_length, static_cast<int>(chunks),
                                   call.top_k, call.experts, to.choices, to.loads, to.real_tokens,
                                   to.real_parts});
}

SelectRoutes::Scratch take_selection_scratch(Context& context, const RoutingCall& call,
                                             bool has_bias) {
  const Index warps = routing_blocks(call) * kRoutingWarps;
  SelectRoutes::Scratch scratch{};
  if (has_bias) {
    scratch.biased_keys = take_workspace<float>(context, "router.keys", warps * call.experts);
  }
  const Index groups = call.options.groups;
  if (call.options.top_groups == groups) return scratch;
  scratch.candidate_keys =
      take_workspace<float>(context, "router.candidates", warps * call.experts);
  scratch.group_scores = take_workspace<float>(context, "router.groups", warps * groups);
  scratch.best_groups = take_workspace<int>(context, "router.best_groups", warps * 2 * groups);
  return scratch;
}

int claim_key_bits(const RoutingOptions& options) {
  using enum RoutingOptions::DropPolicy;
  const auto rank_bits = static_cast<int>(std::bit_width(static_cast<unsigned>(options.top_k - 1)));
  switch (options.drop_policy) {
    case choice:
      return rank_bits;
    case position:
      return 0;
    case probs:
      return 32;
    case priority:
      return 32 + rank_bits;
    default:
      return 64;
  }
}

void drop_past_capacity(Context& context, const RoutingCall& call, const RoutingRng& rng,
                        const float* scores, const int* real_tokens) {
  const Arena::Scope scope(context.workspace());
  const auto count = static_cast<int>(call.tokens * call.top_k);
  auto* keys = take_workspace<std::uint64_t>(context, "router.claims", count);
  auto* sorted_keys = take_workspace<std::uint64_t>(context, "router.sorted_claims", count);
  auto* routes = take_workspace<std::uint32_t>(context, "router.routes", count);
  auto* sorted_routes = take_workspace<std::uint32_t>(context, "router.sorted_routes", count);
  const bool is_random = call.options.drop_policy == RoutingOptions::DropPolicy::random;
  const CounterRng* random = is_random ? router_generator(context, rng, "drop") : nullptr;
  launch_each(context, count, ListClaims{call, scores, random, keys, routes});
  if (const int bits = claim_key_bits(call.options); bits > 0) {
    launch(context, RadixSort{keys, routes, sorted_keys, sorted_routes, count, bits, 8});
    std::swap(routes, sorted_routes);
  }
  auto* experts = reinterpret_cast<std::uint32_t*>(keys);
  auto* sorted_experts = reinterpret_cast<std::uint32_t*>(sorted_keys);
  const auto bits = static_cast<int>(std::bit_width(static_cast<unsigned>(call.experts)));
  launch_each(context, count, ListClaimedExperts{call.selected, routes, experts});
  launch(context, RadixSort{experts, routes, sorted_experts, sorted_routes, count, bits});
  launch_each(context, count, DropPastCapacity{call, real_tokens, sorted_experts, sorted_routes});
}

}  // namespace

void route_forward(Context& context, const RoutingOptions& options, const RoutingInputs& inputs,
                   const Routing& routing, const RoutingReport& report) {
  using enum RoutingOptions::BalanceLoss;
  const Arena::Scope scope(context.workspace());
  const RoutingCall call = start_routing(context, options, inputs, routing);
  const Index blocks = routing_blocks(call), parts = routing.aux_gradient.size(0);
  auto* counts = pointer<Index>(report.counts);
  auto* weights = pointer<float>(routing.weights);
  auto* softmaxes = take_workspace<RowSoftmax>(context, "router.softmaxes", call.tokens);
  auto* block_sums = take_workspace<LossSums>(context, "router.losses", blocks);
  // A part is the tokens that share a balance loss: a sequence, or all. The tallies count the
  // tokens that are not padding, the parts that have any, and then those tokens in each part. There
  // is room for a part for each token, so that shorter sequences take no more workspace.
  auto* tallies = take_workspace<int>(context, "router.tallies", 3 + call.tokens);
  const bool counts_plainly = options.balances_plain_top_k && options.balance_loss != batch;
  auto* plain = counts_plainly
                    ? take_workspace<Index>(context, "router.counted", routing.chosen.elements())
                    : nullptr;
  // Most balance losses use the report's counts. The others count their loads in `aux_gradient`.
  const bool has_own_loads = counts_plainly || parts > 1 || options.balance_loss == first_choice;
  auto* own_loads = pointer<int>(routing.aux_gradient);
  const bool samples = options.noise == RoutingOptions::Noise::gumbel_first ||
                       options.noise == RoutingOptions::Noise::gumbel_second;

  launch(context, {blocks},
         SelectRoutes{call,
                      pointer<Index>(inputs.mask),
                      pointer<float>(inputs.bias),
                      samples ? router_generator(context, inputs.rng, "sample") : nullptr,
                      take_selection_scratch(context, call, static_cast<bool>(inputs.bias)),
                      {{{pointer<int>(report.counts), 2 * Index{call.experts}},
                        {tallies, 2 + parts},
                        {own_loads, has_own_loads ? parts * call.experts : 0}}},
                      weights,
                      plain,
                      softmaxes});
  count_expert_loads<Index>(context, call,
                            {call.selected, call.tokens, call.top_k, counts, tallies});
  if (!std::isinf(options.capacity_factor)) {
    drop_past_capacity(context, call, inputs.rng, weights, tallies);
  }
  // The rest takes no workspace, and would offset a null `tallies`.
  if (context.is_dry_run()) return;

  const ErrorFlag error_flag = Gpu::of(context).error_flag();
  if (has_own_loads) {
    const int choices = options.balance_loss == first_choice ? 1 : call.top_k;
    count_expert_loads<int>(context, call,
                            {counts_plainly ? plain : call.selected, call.part_length, choices,
                             own_loads, tallies + 2, tallies + 1});
    launch(context, {parts},
           FillAuxGradient{nullptr, call.aux_gradient, tallies + 2, tallies + 1, call.experts,
                           error_flag});
  } else {
    auto* loads = options.balance_loss == batch ? pointer<Index>(inputs.previous_counts) : counts;
    launch(context, {},
           FillAuxGradient{loads, call.aux_gradient, tallies, nullptr, call.experts, error_flag});
  }
  launch(context, {blocks}, WeighRoutes{call, softmaxes, weights, block_sums});
  launch(context, {},
         FinishRoutingReport{call, block_sums, static_cast<int>(blocks), tallies, counts,
                             pointer<float>(report.losses), pointer<Index>(report.dropped)});
}

void route_backward(Context& context, const RoutingOptions& options, const RoutingInputs& inputs,
                    const Routing& routing, const RoutingGradients& gradients,
                    const Tensor& d_logits) {
  const Arena::Scope scope(context.workspace());
  const RoutingCall call = start_routing(context, options, inputs, routing);
  const Tensor tally = context.workspace().allocate("router.tallies", DType::i64, {1});
  if (call.tokens == 0) return;
  auto* real_tokens = pointer<int>(tally);
  if (gradients.losses || gradients.z_loss != 0) {
    set_bytes(context, tally, 0);
    count_expert_loads<int>(context, call, {call.selected, call.tokens, 0, nullptr, real_tokens});
  }
  launch(context, {ceil_div(call.tokens, kRoutingWarps)},
         RouteBackward{call, pointer<float>(gradients.weights), pointer<float>(gradients.losses),
                       gradients.balance_loss, gradients.z_loss, real_tokens,
                       pointer<float>(d_logits), Gpu::of(context).error_flag()});
}

void update_router_bias(Context& context, const Tensor& counts, float rate, const Tensor& bias,
                        Index first) {
  launch(context, {},
         UpdateRouterBias{pointer<Index>(counts), pointer<float>(bias), counts.size(0), first,
                          bias.size(0), rate});
}

}  // namespace turnout::cuda
