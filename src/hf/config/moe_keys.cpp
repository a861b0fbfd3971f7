#include <fmt/format.h>
#include "core/plural.h"
#include "hf/config/family_keys.h"

namespace turnout {
namespace {

Index read_expert_count(ConfigReader& keys, const ExpertKeys& names, Index layers) {
  const Index fewest = names.may_be_dense ? 0 : 1;
  const bool has_alias = !keys.is_none(names.count_alias);
  if (has_alias) keys.set_default(names.count, keys.count(names.count_alias, fewest, kMostExperts));
  const Index experts = keys.count(names.count, fewest, kMostExperts);
  keys.check(!has_alias || keys.take(names.count_alias) == experts, names.count,
             fmt::format("it must equal {}", names.count_alias));
  keys.check(experts * layers <= kMostExpertsInAll, names.count,
             fmt::format("in {} layers that is above the limit of {} experts in all", layers,
                         kMostExpertsInAll));
  return experts;
}

}  // namespace

void read_experts(ConfigReader& keys, HfConfig& config, const ExpertKeys& names) {
  MoeSpec& moe = config.spec.moe;
  moe.experts = read_expert_count(keys, names, config.spec.layer_count());
  moe.top_k = keys.count(names.top_k);
  keys.check(moe.experts == 0 || moe.top_k <= moe.experts, names.top_k,
             fmt::format("it cannot exceed the {}", plural(moe.experts, "expert")));
  moe.expert_width = keys.count(names.width, 1, kWidestMlp);
  config.family_router.normalize = true;
  config.aux_loss_coefficient = keys.number("router_aux_loss_coef", true);
  keys.require_value("router_jitter_noise", 0);
  keys.require_value("moe_layer_freq", 1);
  if (moe.experts == 0) return;
  for (LayerSpec& layer : config.spec.layers) layer.feed_forward = LayerSpec::FeedForward::moe;
}

void read_normalize(ConfigReader& keys, HfConfig& config) {
  config.family_router.normalize = keys.flag(FamilyRouter::kNormalizeKey);
  config.family_router.has_normalize_key = true;
}

void read_sparse_step(ConfigReader& keys, ModelSpec& model) {
  const Index step = keys.count("decoder_sparse_step");
  for (Index layer = 0; layer < model.layer_count(); ++layer) {
    if ((layer + 1) % step != 0) model.layers[layer].feed_forward = LayerSpec::FeedForward::dense;
  }
  for (const Index layer : keys.counts("mlp_only_layers", model.layer_count()))
    model.layers[layer].feed_forward = LayerSpec::FeedForward::dense;
}

void read_first_dense_layers(ConfigReader& keys, ModelSpec& model, const char* key) {
  const Index dense = std::min(keys.count(key, 0), model.layer_count());
  for (Index layer = 0; layer < dense; ++layer)
    model.layers[layer].feed_forward = LayerSpec::FeedForward::dense;
}

void read_gated_shared_expert(ConfigReader& keys, HfConfig& config) {
  config.family_router.settings.shared_width =
      keys.count("shared_expert_intermediate_size", 1, kWidestMlp);
  config.spec.moe.gates_shared_expert = true;
  config.spec.moe.shared_expert_name = "shared_expert";
}

void read_expert_groups(ConfigReader& keys, HfConfig& config, Index smallest_group) {
  const MoeSpec& moe = config.spec.moe;
  const Index groups = keys.count("n_group"), top_groups = keys.count("topk_group", 1, groups);
  keys.check(
      moe.experts % groups == 0 && moe.experts >= smallest_group * groups, "n_group",
      fmt::format("it must split the experts into equal groups of {} or more", smallest_group));
  keys.check(top_groups * (moe.experts / groups) >= moe.top_k, "topk_group",
             "so few groups cannot hold a token's experts");
  config.family_router.settings.groups = groups;
  config.family_router.settings.top_groups = top_groups;
}

Index read_shared_width(ConfigReader& keys, const MoeSpec& moe) {
  return keys.count("n_shared_experts", 1, kWidestMlp / moe.expert_width) * moe.expert_width;
}

void read_deepseek_v3_experts(ConfigReader& keys, HfConfig& config) {
  keys.set_default("router_aux_loss_coef", 0);
  read_experts(keys, config, {.count = "n_routed_experts", .width = "moe_intermediate_size"});
  read_normalize(keys, config);
  keys.require_value("scoring_func", "sigmoid");
  keys.require_value("topk_method", "noaux_tc");
  config.family_router.has_bias = true;
  config.family_router.settings = {.score = RoutingOptions::Score::sigmoid,
                                   .scale = keys.number("routed_scaling_factor"),
                                   .shared_width = read_shared_width(keys, config.spec.moe)};
  read_expert_groups(keys, config, 2);
}

}  // namespace turnout
