#include "hf/config/hf_config.h"
#include <fmt/ranges.h>
#include <ranges>
#include "core/error.h"
#include "core/plural.h"
#include "hf/config/config_reader.h"
#include "io/text.h"
#include "model/limits.h"

namespace turnout {
namespace {

constexpr std::string_view kCommonDefaults = R"({
  "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000,
  "num_key_value_heads": null, "max_position_embeddings": 32768, "initializer_range": 0.02,
  "rms_norm_eps": 1e-6, "rope_theta": 10000.0, "pad_token_id": null, "eos_token_id": null})";
constexpr const char* kMtpKey = "num_nextn_predict_layers";
// A model whose router transformers cannot express has this before its model_type, and this
// sentence in its family's refusal key.
constexpr std::string_view kOwnPrefix = "turnout_";
constexpr const char* kOwnWarning = "only turnout can run this router; see turnout_router";

const Family& family_of(const Json& object, const Path& origin) {
  const Json type = object.value("model_type", Json());
  const Family* family = type.is_string() ? Family::find(type.get<std::string>()) : nullptr;
  if (family != nullptr) return *family;
  refuse("{}: model_type is {}; these are implemented: {}", origin.string(),
         type.is_null() ? "missing" : excerpt(type),
         fmt::join(Family::all() | std::views::transform(&Family::name), ", "));
}

// Makes such a model's config an ordinary one again, and returns its router. Null for any other.
Json read_router_override(Json& object, const Path& origin) {
  const Json type = object.value("model_type", Json());
  if (!type.is_string() || !type.get<std::string>().starts_with(kOwnPrefix)) return {};
  Json router = object.value(RouterConfig::kKey, Json());
  require(!router.is_null(), "{}: it has no {}; restore it", origin.string(), RouterConfig::kKey);
  object["model_type"] = type.get<std::string>().substr(kOwnPrefix.size());
  const Family& family = family_of(object, origin);
  for (const char* key : {RouterConfig::kKey, "architectures", family.refusal_key})
    object.erase(key);
  return router;
}

void read_common_keys(ConfigReader& keys, HfConfig& config) {
  const std::string_view architecture = config.family->architecture;
  keys.take("model_type");
  // A trainer that wraps the class, as FSDP does, puts its own name before it.
  for (const Json& name : keys.take("architectures")) {
    keys.check(name.is_string() && name.get<std::string>().ends_with(architecture), "architectures",
               fmt::format("that is not implemented, so use a {}", architecture));
  }
  keys.check(keys.is_none("quantization_config"), "quantization_config",
             "quantised weights cannot be trained, so use the model's bf16 release");
  ModelSpec& spec = config.spec;
  spec.vocabulary = keys.count("vocab_size", 1, kLargestVocabulary);
  spec.hidden = keys.count("hidden_size", 1, kLargestHidden);
  spec.layers.resize(keys.count("num_hidden_layers", 1, kMostLayers));
  spec.dense_width = keys.count("intermediate_size", 1, kWidestMlp);
  spec.max_positions = keys.count("max_position_embeddings", 1, kMostPositions);
  spec.norm_epsilon = keys.number("rms_norm_eps");
  spec.initializer_range = keys.number("initializer_range");
  spec.tied_embeddings = keys.flag("tie_word_embeddings");
  if (!keys.is_none("pad_token_id")) {
    const Index token = keys.count("pad_token_id", -1, spec.vocabulary - 1);
    spec.padding_token = token < 0 ? spec.vocabulary - 1 : token;  // -1 is the last, as in PyTorch.
  }
  config.end_tokens = keys.counts("eos_token_id", Index{1} << 31);
  for (const char* key : {kMtpKey, "num_mtp_layers"}) {
    if (!keys.is_none(key)) keys.count(key, 0);
  }
}

// A key that the family did not read may still stand in its config, if it changes nothing.
void accept_neutral_keys(ConfigReader& keys, const HfConfig& config) {
  const auto accept = [&](const char* key, const Json& value) {
    if (!keys.was_read(key)) keys.require_value(key, value);
  };
  accept("hidden_act", "silu");
  accept("mlp_bias", false);
  accept("use_sliding_window", false);
  accept("shared_expert_intermediate_size", 0);
  if (config.spec.moe.top_k > 0) accept(FamilyRouter::kNormalizeKey, true);
}

}  // namespace

Json HfConfig::defaults_of(const Family& family) {
  Json all = Json::parse(kCommonDefaults);
  all.update(Json::parse(family.defaults));
  return all;
}

HfConfig HfConfig::parse(const std::string& json, const Path& origin) {
  Json object = parse_json_object(json, origin, kConfigLimits);
  const Json own_router = read_router_override(object, origin);
  HfConfig config;
  config.family = &family_of(object, origin);
  ConfigReader keys(object, defaults_of(*config.family), origin.string());
  read_common_keys(keys, config);
  config.family->read(keys, config);
  accept_neutral_keys(keys, config);
  keys.refuse_leftovers();

  MoeSpec& moe = config.spec.moe;
  const Index experts = config.spec.moe_layer_count() > 0 ? moe.experts : 0;
  config.router = RouterConfig::read(own_router, config.family_router, experts, moe.top_k, origin);
  moe.router = config.router.options;
  config.source = object.dump();
  return config;
}

void HfConfig::override_router(const RouterSettings& given, bool needs_bias) {
  router.override_with(given, needs_bias);
  spec.moe.router = router.options;
}

std::string HfConfig::to_json(std::string_view torch_dtype) const {
  Json object = Json::parse(source);
  object["architectures"] = Json::array({family->architecture});
  if (!router.unsupported_by_transformers().empty()) {
    object["model_type"] = fmt::format("{}{}", kOwnPrefix, family->name);
    object["architectures"] = Json::array({fmt::format("Turnout{}", family->architecture)});
    object[family->refusal_key] = kOwnWarning;
    object[RouterConfig::kKey] = router.to_json();
  } else if (const bool normalize = router.options.evaluation.normalize;
             router.shape.experts > 0 && normalize != family_router.normalize) {
    object[FamilyRouter::kNormalizeKey] = normalize;
  }
  object["max_position_embeddings"] = spec.max_positions;
  if (spec.mtp_depth > 0 || object.contains(kMtpKey)) object[kMtpKey] = spec.mtp_depth;
  if (object.contains("num_mtp_layers")) object["num_mtp_layers"] = spec.mtp_depth;
  object["dtype"] = torch_dtype;
  if (object.contains("torch_dtype")) object["torch_dtype"] = torch_dtype;
  remove_local_paths(object);
  return format_json(object);
}

std::string HfConfig::summary(Index parameters) const {
  const auto count = static_cast<double>(parameters);
  const MoeSpec& moe = spec.moe;
  return fmt::format("{}, {}{} parameters, {}, {}", family->name,
                     format_figure(count / (count < 1e9 ? 1e6 : 1e9), 4), count < 1e9 ? 'M' : 'B',
                     plural(spec.layer_count(), "layer"),
                     spec.moe_layer_count() > 0
                         ? fmt::format("top-{} of {}", moe.top_k, plural(moe.experts, "expert"))
                         : "dense");
}

}  // namespace turnout
