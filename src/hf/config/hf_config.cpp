#include "hf/config/hf_config.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"

namespace turnout {
namespace {

constexpr const char* kMtpKey = "num_nextn_predict_layers";
constexpr const char* kNormalizeKey = "norm_topk_prob";
// For a model with a router of its own.
constexpr std::string_view kOwnPrefix = "turnout_";
constexpr const char* kOwnWarning = "only turnout can run this router; see turnout_router";

// Given the model's class, transformers only warns of another model_type. This key makes it refuse.
const char* key_for_warning(std::string_view family) {
  return family == "qwen3_moe" ? kNormalizeKey : "hidden_act";
}

// Makes such a model's config an ordinary one again, and returns its router.
Json take_own_router(Json& object, const Path& origin) {
  const Json type = object.value("model_type", Json());
  if (!type.is_string() || !type.get<std::string>().starts_with(kOwnPrefix)) return {};
  const std::string family = type.get<std::string>().substr(kOwnPrefix.size());
  Json router = object.value(RouterConfig::kKey, Json());
  require(!router.is_null(), "{}: it has no {}; restore it", origin.string(), RouterConfig::kKey);
  for (const char* key : {RouterConfig::kKey, "architectures", key_for_warning(family)})
    object.erase(key);
  object["model_type"] = family;
  return router;
}

const Family& family_of(const Json& object, const Path& origin) {
  const Json type = object.value("model_type", Json());
  const Family* family = type.is_string() ? Family::find(type.get<std::string>()) : nullptr;
  if (family != nullptr) return *family;
  refuse("{}: model_type is {}; these are implemented: {}", origin.string(),
         type.is_null() ? "missing" : excerpt(type), Family::all_names());
}

// transformers 5 takes num_local_experts for each family's own name, and may save it so.
Index read_expert_count(ConfigReader& keys, Index layers) {
  const char* alias = "num_local_experts";
  const char* own = keys.knows("n_routed_experts") ? "n_routed_experts" : "num_experts";
  if (keys.knows(alias)) std::swap(own, alias);
  const Index fewest = keys.knows("decoder_sparse_step") ? 0 : 1;
  const bool has_alias = !keys.is_none(alias);
  if (has_alias) keys.set_default(own, keys.count(alias, fewest, kMostExperts));
  const Index experts = keys.count(own, fewest, kMostExperts);
  keys.check(!has_alias || keys.take(alias) == experts, own,
             fmt::format("it must equal {}", alias));
  keys.check(experts * layers <= kMostExpertsInAll, own,
             fmt::format("in {} layers that is above the limit of {} experts in all", layers,
                         kMostExpertsInAll));
  return experts;
}

void read_experts(ConfigReader& keys, ModelConfig& config) {
  config.experts = read_expert_count(keys, config.layers);
  config.top_k = keys.count("num_experts_per_tok");
  keys.check(config.experts == 0 || config.top_k <= config.experts, "num_experts_per_tok",
             fmt::format("it cannot exceed the {} experts", config.experts));
  config.expert_width = keys.knows("moe_intermediate_size")
                            ? keys.count("moe_intermediate_size", 1, kWidestMlp)
                            : config.dense_width;
  if (!keys.knows(kNormalizeKey)) keys.only(kNormalizeKey, true);
  config.normalize_top_k = !keys.knows(kNormalizeKey) || keys.flag(kNormalizeKey);
  if (!keys.knows("router_aux_loss_coef")) keys.set_default("router_aux_loss_coef", 0);
  config.aux_loss_coefficient = keys.number("router_aux_loss_coef", true);
  keys.only("router_jitter_noise", 0);

  const bool alternates = keys.knows("decoder_sparse_step");
  const Index step = alternates ? keys.count("decoder_sparse_step") : 1;
  const Index first =
      keys.knows("first_k_dense_replace") ? keys.count("first_k_dense_replace", 0) : 0;
  for (Index layer = first; layer < config.layers; ++layer) {
    config.is_sparse[layer] = config.experts > 0 && (layer + 1) % step == 0;
  }
  if (!alternates) return;
  for (const Index layer : keys.counts("mlp_only_layers", config.layers))
    config.is_sparse[layer] = false;
}

// The family's gate, in the router's own terms.
RouterSettings read_gate(ConfigReader& keys, ModelConfig& config) {
  constexpr const char* kSharedWidth = "shared_expert_intermediate_size";
  config.gates_shared_expert = keys.knows(kSharedWidth);
  if (config.gates_shared_expert)
    return {{"shared_width", std::to_string(keys.count(kSharedWidth, 1, kWidestMlp))}};
  keys.only(kSharedWidth, 0);
  if (!keys.knows("n_group")) return {};
  keys.only("scoring_func", "sigmoid");
  keys.only("topk_method", "noaux_tc");
  keys.only("moe_layer_freq", 1);
  const Index groups = keys.count("n_group"), top_groups = keys.count("topk_group", 1, groups);
  keys.check(config.experts % groups == 0 && config.experts >= 2 * groups, "n_group",
             "it must split the experts into equal groups of two or more");
  keys.check(top_groups * (config.experts / groups) >= config.top_k, "topk_group",
             "so few groups cannot hold a token's experts");
  return {{"score", "sigmoid"},
          {"scale", fmt::format("{}", keys.number("routed_scaling_factor"))},
          {"groups", std::to_string(groups)},
          {"top_groups", std::to_string(top_groups)},
          {"shared_width",
           std::to_string(keys.count("n_shared_experts", 1, kWidestMlp / config.expert_width) *
                          config.expert_width)}};
}

// What plain Qwen3-MoE does not have. Stored runs have signatures without it.
std::string further_traits(const ModelConfig& config) {
  const AttentionConfig& attention = config.attention;
  const Rope& rope = attention.rope;
  if (config.family->name == "qwen3_moe" && !attention.input_bias && attention.windows[0] == 0 &&
      rope.slowing.back() == 1 && rope.amplitude == 1) {
    return "";
  }
  const AttentionConfig::Latent latent = attention.latent.value_or(AttentionConfig::Latent{});
  // Rounded, because another C library could change the last bits.
  return fmt::format(
      " {} {} {:.9g} {} {} {} {:.9g} {:.9g} {} {} {} {} {} {} {}", config.family->name,
      attention.value_dim, attention.score_scale, attention.input_bias, attention.output_bias,
      attention.windows, fmt::join(rope.slowing, " "), rope.amplitude, latent.query_rank,
      latent.key_rank, latent.interleaved, config.multipliers.embedding,
      config.multipliers.residual, config.multipliers.logits, config.router.of_family);
}

}  // namespace

ModelConfig ModelConfig::parse(const std::string& json, const Path& origin) {
  Json object = parse_json_object(json, origin, kConfigLimits);
  const Json own_router = take_own_router(object, origin);
  ModelConfig config;
  config.family = &family_of(object, origin);
  ConfigReader keys(object, config.family->defaults(), origin.string());
  keys.take("model_type");
  // A trainer that wraps the class, as FSDP does, puts its own name before it.
  for (const Json& name : keys.take("architectures")) {
    keys.check(name.is_string() && name.get<std::string>().ends_with(config.family->architecture),
               "architectures",
               fmt::format("that is not implemented, so use a {}", config.family->architecture));
  }
  keys.check(keys.is_none("quantization_config"), "quantization_config",
             "quantised weights cannot be trained, so use the model's bf16 release");
  config.vocabulary = keys.count("vocab_size", 1, kLargestVocabulary);
  config.hidden = keys.count("hidden_size", 1, kLargestHidden);
  config.layers = keys.count("num_hidden_layers", 1, kMostLayers);
  config.dense_width = keys.count("intermediate_size", 1, kWidestMlp);
  config.max_positions = keys.count("max_position_embeddings", 1, kMostPositions);
  config.norm_epsilon = keys.number("rms_norm_eps");
  config.initializer_range = keys.number("initializer_range");
  config.tied_embeddings = keys.flag("tie_word_embeddings");
  if (!keys.is_none("pad_token_id")) {
    const Index token = keys.count("pad_token_id", -1, config.vocabulary - 1);
    config.padding_token = token < 0 ? config.vocabulary - 1 : token;  // As PyTorch counts.
  }
  config.end_tokens = keys.counts("eos_token_id", Index{1} << 31);
  for (const char* key : {kMtpKey, "num_mtp_layers"}) {
    if (!keys.is_none(key)) keys.count(key, 0);
  }
  keys.only("hidden_act", "silu");
  keys.only("mlp_bias", false);
  if (keys.knows("logits_scaling")) {
    config.multipliers = {keys.number("embedding_multiplier"), keys.number("residual_multiplier"),
                          1 / keys.number("logits_scaling")};
  }
  config.attention = AttentionConfig::read(keys, config);
  config.is_sparse.assign(config.layers, false);
  if (keys.knows("num_experts_per_tok")) read_experts(keys, config);
  const RouterSettings gate = read_gate(keys, config);
  keys.refuse_leftovers();
  const RouterSite site{
      .experts = std::ranges::count(config.is_sparse, true) > 0 ? config.experts : 0,
      .top_k = config.top_k,
      .has_bias = keys.knows("n_group"),
      .normalize = config.normalize_top_k};
  config.router = RouterConfig::read(own_router, gate, site, keys.knows(kNormalizeKey), origin);
  config.source = object.dump();
  return config;
}

Index ModelConfig::depth_of(NodeId site) const {
  if (site.node == Node::merge || site.node == Node::head) return site.layer;
  return std::max<Index>(site.layer - layers + 1, 0);
}

std::string block_name(Index block) { return fmt::format("model.layers.{}.", block); }

std::string ModelConfig::to_json(std::string_view torch_dtype) const {
  Json object = Json::parse(source);
  object["architectures"] = Json::array({family->architecture});
  if (!router.foreign_settings().empty()) {
    object["model_type"] = fmt::format("{}{}", kOwnPrefix, family->name);
    object["architectures"] = Json::array({fmt::format("Turnout{}", family->architecture)});
    object[key_for_warning(family->name)] = kOwnWarning;
    object[RouterConfig::kKey] = router.to_json();
  } else if (router.site.experts > 0 && router.options.evaluation.normalize != normalize_top_k) {
    object[kNormalizeKey] = !normalize_top_k;
  }
  object["max_position_embeddings"] = max_positions;
  if (mtp_depth > 0 || object.contains(kMtpKey)) object[kMtpKey] = mtp_depth;
  if (object.contains("num_mtp_layers")) object["num_mtp_layers"] = mtp_depth;
  object["dtype"] = torch_dtype;
  if (object.contains("torch_dtype")) object["torch_dtype"] = torch_dtype;
  remove_local_paths(object);
  return format_json(object);
}

std::string ModelConfig::signature() const {
  std::string kinds;
  for (const bool sparse : is_sparse) kinds += sparse ? 's' : 'd';
  return fmt::format("{} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {}", vocabulary, hidden,
                     kinds, attention.heads, attention.kv_heads, attention.head_dim, experts, top_k,
                     expert_width, dense_width, padding_token, normalize_top_k, tied_embeddings,
                     attention.rope.theta, norm_epsilon, initializer_range, aux_loss_coefficient,
                     max_positions, end_tokens) +
         (router.foreign_settings().empty() ? "" : router.to_json().dump()) + further_traits(*this);
}

std::string ModelConfig::summary(Index parameters) const {
  const auto count = static_cast<double>(parameters);
  return fmt::format(
      "{}, {:.4g}{} parameters, {} layers, {}", family->name, count / (count < 1e9 ? 1e6 : 1e9),
      count < 1e9 ? 'M' : 'B', layers,
      router.site.experts > 0 ? fmt::format("top-{} of {} experts", top_k, experts) : "dense");
}

}  // namespace turnout
