#include "nn/moe/router_options.h"
#include <algorithm>
#include <cfloat>
#include "core/error.h"
#include "core/plural.h"

namespace turnout {
namespace {

using Preset = RoutingOptions::Preset;

RoutingOptions preset_defaults(Preset preset, Index top_k) {
  using enum RoutingOptions::DropPolicy;
  using enum RoutingOptions::BalanceLoss;
  RoutingOptions routing{.top_k = top_k, .preset = preset, .normalize = top_k > 1};
  if (preset == Preset::deepspeed) {
    routing.min_capacity = 4;
    routing.drop_policy = top_k <= 2 ? choice : probs;
    routing.normalize_after_drop = true;
    routing.least_divisor = FLT_EPSILON;
    routing.balance_loss = top_k <= 2 ? first_choice : all_choices;
  } else if (preset == Preset::tutel) {
    routing.least_divisor = FLT_EPSILON;
    routing.balance_loss = first_choice;
  } else if (preset == Preset::megatron) {
    routing.drop_policy = probs;
    routing.balances_plain_top_k = true;
  }
  return routing;
}

template <class Given, class Option>
void take_if_given(const std::optional<Given>& given, Option& option) {
  if (given) option = static_cast<Option>(*given);
}

// Refuses a setting by its name and value.
struct RouterChecks {
  const RouterSettings& given;
  const std::string& prefix;

  void operator()(bool holds, const char* name, std::string_view rule) const {
    if (holds) return;
    const auto texts = given.to_text();
    refuse("{}{} is {}; {}", prefix, name, texts.contains(name) ? texts.at(name) : "not set", rule);
  }
};

void resolve_groups(const RouterChecks& check, Index experts, RoutingOptions& routing) {
  const RouterSettings& given = check.given;
  take_if_given(given.groups, routing.groups);
  check(experts % routing.groups == 0, "groups",
        fmt::format("it must divide the {}", plural(experts, "expert")));
  check(given.top_groups || routing.groups == 1, "top_groups",
        "say how many of the groups a token may use");
  take_if_given(given.top_groups, routing.top_groups);
  check(routing.top_groups <= routing.groups, "top_groups",
        fmt::format("it cannot exceed groups, which is {}", routing.groups));
  const Index size = experts / routing.groups;
  check(routing.top_groups * size >= routing.top_k, "top_groups",
        fmt::format("so many groups of {} cannot hold a token's {} experts", size, routing.top_k));
  const bool is_megatron = routing.preset == Preset::megatron;
  check(!given.group_best || given.groups, "group_best", "it needs groups");
  routing.group_best = given.group_best.value_or(
      std::clamp<Index>(is_megatron ? routing.top_k / routing.top_groups : 2, 1, size));
  check(routing.group_best <= size, "group_best",
        fmt::format("a group has {}", plural(size, "expert")));
  routing.groups_score_logits =
      is_megatron && routing.normalize && routing.score == RoutingOptions::Score::softmax;
}

// Tutel's negative factor is a cap on the largest load, which drops what the positive one does.
void resolve_capacity(const RouterChecks& check, const char* name, std::optional<double> given,
                      RoutingOptions& routing) {
  const double factor = routing.capacity_factor = given.value_or(routing.capacity_factor);
  if (factor > 0) return;
  const bool is_tutel = routing.preset == Preset::tutel;
  check(is_tutel || (routing.preset == Preset::megatron && factor < 0), name,
        "it must be positive, or inf to drop nothing; 0 and less are for the tutel preset");
  routing.capacity_factor = is_tutel && factor < 0 ? -factor : INFINITY;
}

void resolve_noise(const RouterChecks& check, bool has_bias, RoutingOptions& routing) {
  using enum RoutingOptions::Noise;
  take_if_given(check.given.noise, routing.noise);
  take_if_given(check.given.noise_scale, routing.noise_scale);
  check(!check.given.noise_scale || routing.noise == gaussian, "noise_scale",
        "it applies only to gaussian noise");
  check(routing.noise != gumbel_second || routing.top_k >= 2, "noise",
        "with a top_k of 1 there is no second expert");
  check(!has_bias || (routing.noise != gumbel_first && routing.noise != gumbel_second), "noise",
        "sampling would ignore the balancing bias, so use one or the other");
}

}  // namespace

RouterOptions RouterOptions::resolve(const RouterSettings& settings, const RouterShape& shape,
                                     const std::string& prefix) {
  require(shape.top_k >= 1 && shape.top_k <= shape.experts,
          "top_k is {}; it must be from 1 to the {}", shape.top_k, plural(shape.experts, "expert"));
  const RouterChecks check{settings, prefix};
  const Preset preset = settings.preset.value_or(Preset::none);
  RoutingOptions routing = preset_defaults(preset, shape.top_k);
  if (preset == Preset::none) take_if_given(shape.normalize, routing.normalize);
  take_if_given(settings.normalize, routing.normalize);
  if (preset == Preset::tutel && shape.top_k == 1) routing.normalize = false;
  take_if_given(settings.normalize_after_drop, routing.normalize_after_drop);
  take_if_given(settings.score, routing.score);
  if (routing.score == RoutingOptions::Score::sigmoid)
    routing.divisor_epsilon = shape.divisor_epsilon;
  take_if_given(settings.scale, routing.scale);
  take_if_given(settings.min_capacity, routing.min_capacity);
  take_if_given(settings.drop_policy, routing.drop_policy);
  take_if_given(settings.balance_loss, routing.balance_loss);
  take_if_given(settings.force, routing.force);
  resolve_groups(check, shape.experts, routing);
  resolve_capacity(check, "capacity_factor", settings.capacity_factor, routing);

  RouterOptions options{.training = routing, .evaluation = routing, .has_bias = shape.has_bias};
  resolve_noise(check, shape.has_bias, options.training);
  resolve_capacity(check, "eval_capacity_factor", settings.eval_capacity_factor,
                   options.evaluation);
  take_if_given(settings.jitter, options.jitter);
  take_if_given(settings.shared_width, options.shared_width);
  take_if_given(settings.residual, options.residual);
  check(!options.residual || options.shared_width > 0, "shared_width",
        "a residual layer needs the width of its shared expert");
  return options;
}

}  // namespace turnout
