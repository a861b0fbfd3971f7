#include "hf/config/hf_config.h"
#include <fmt/ranges.h>
#include <ranges>
#include "core/error.h"
#include "core/plural.h"
#include "hf/config/config_reader.h"
#include "io/files.h"
#include "io/non_finite.h"
#include "io/text.h"
#include "model/limits.h"

namespace turnout {
namespace {

constexpr std::string_view kCommonDefaults = R"({
  "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000,
  "num_key_value_heads": null, "max_position_embeddings": 32768, "initializer_range": 0.02,
  "rms_norm_eps": 1e-6, "rope_theta": 10000.0, "pad_token_id": null, "eos_token_id": null})";
constexpr const char* kTextKey = "text_config";
constexpr const char* kTiedKey = "tie_word_embeddings";
constexpr const char* kMtpKey = "num_nextn_predict_layers";
// A model whose router transformers cannot express has this before its model_type, and this
// sentence in its family's refusal key.
constexpr std::string_view kOwnPrefix = "turnout_";
constexpr const char* kOwnWarning = "only turnout can run this router; see turnout_router";

const Family& family_of(const Json& object, const Path& origin) {
  const Json type = object.value("model_type", Json());
  const Family* family = type.is_string() ? Family::find(type.get<std::string>()) : nullptr;
  if (family != nullptr) return *family;
  std::vector<std::string_view> names;
  for (const Family& each : Family::all()) {
    if (each.wrapper) names.push_back(each.wrapper->name);
    names.push_back(each.name);
  }
  refuse("{}: model_type is {}; these are implemented: {}", origin.string(),
         type.is_null() ? "missing" : excerpt(type), fmt::join(names, ", "));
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

// The keys that both a wrapper and its text config may have.
void read_model_class(ConfigReader& keys, std::string_view architecture, HfConfig& config) {
  keys.take("model_type");
  // A trainer that wraps the class, as FSDP does, puts its own name before it.
  for (const Json& name : keys.take("architectures")) {
    keys.check(name.is_string() && name.get<std::string>().ends_with(architecture), "architectures",
               fmt::format("that is not implemented, so use a {}", architecture));
  }
  if (keys.is_none(QuantizationConfig::kKey)) return;
  const Json type = keys.take(keys.is_none("dtype") ? "torch_dtype" : "dtype");
  config.quantization = {keys.take(QuantizationConfig::kKey), type.is_null() || type == "bfloat16"};
}

// Its other keys are about images and sound. Returns a reader of its text config.
ConfigReader read_wrapper(ConfigReader& outer, HfConfig& config) {
  const Wrapper& wrapper = *config.wrapper;
  const std::string names = outer.take("architectures").dump();
  const bool has_other_name = !wrapper.other_architecture.empty() &&
                              names.find(wrapper.other_architecture) != std::string::npos;
  config.architecture = has_other_name ? wrapper.other_architecture : wrapper.architecture;
  read_model_class(outer, config.architecture, config);
  config.spec.names.trunk = "model.language_model.";
  ConfigReader keys = outer.nested(kTextKey, HfConfig::defaults_of(*config.family)).value();
  const Json type = keys.take("model_type");
  keys.check(type.is_null() || type == config.family->name || type == wrapper.other_text_type,
             "model_type", fmt::format("in {} it must be {}", wrapper.name, config.family->name));
  return keys;
}

void read_common_keys(ConfigReader& keys, HfConfig& config) {
  read_model_class(keys, config.family->architecture, config);
  ModelSpec& spec = config.spec;
  spec.vocabulary = keys.count("vocab_size", 1, kLargestVocabulary);
  spec.hidden = keys.count("hidden_size", 1, kLargestHidden);
  spec.layers.resize(keys.count("num_hidden_layers", 1, kMostLayers));
  spec.dense_width = keys.count("intermediate_size", 1, kWidestMlp);
  spec.max_positions = keys.count("max_position_embeddings", 1, kMostPositions);
  spec.norm_epsilon = keys.number("rms_norm_eps");
  spec.initializer_range = keys.number("initializer_range");
  spec.tied_embeddings = keys.flag(kTiedKey);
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
  keys.require_unless_read("hidden_act", "silu");
  keys.require_unless_read("mlp_bias", false);
  keys.require_unless_read("use_sliding_window", false);
  keys.require_unless_read("shared_expert_intermediate_size", 0);
  if (config.spec.moe.top_k > 0) keys.require_unless_read(FamilyRouter::kNormalizeKey, true);
}

}  // namespace

Json HfConfig::defaults_of(const Family& family) {
  Json all = Json::parse(kCommonDefaults);
  all.update(Json::parse(family.defaults));
  return all;
}

HfConfig HfConfig::parse(const std::string& json, const Path& origin) {
  Json object = parse_json_object(quote_non_finite(json), origin, kConfigLimits);
  const Json type = object.value("model_type", Json());
  HfConfig config;
  config.family = type.is_string() ? Family::wrapped_by(type.get<std::string>()) : nullptr;
  ConfigReader outer(object, Json::object(), origin.string());
  if (config.family != nullptr) {
    config.wrapper = &config.family->wrapper.value();
    outer.check(object.value(kTextKey, Json()).is_object(), kTextKey,
                "it must describe the text model");
  }
  const bool is_wrapped = config.wrapper != nullptr;
  const Json own_router = read_router_override(is_wrapped ? object[kTextKey] : object, origin);
  if (!is_wrapped) {
    config.family = &family_of(object, origin);
    config.architecture = config.family->architecture;
  }
  ConfigReader keys = is_wrapped
                          ? read_wrapper(outer, config)
                          : ConfigReader(object, defaults_of(*config.family), origin.string());
  read_common_keys(keys, config);
  if (is_wrapped) {
    config.spec.tied_embeddings =
        outer.is_none(kTiedKey) ? config.wrapper->ties_embeddings : outer.flag(kTiedKey);
    std::ranges::copy(outer.counts("eos_token_id", Index{1} << 31),
                      std::back_inserter(config.end_tokens));
  }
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

HfConfig HfConfig::read(const Path& file) {
  return parse(read_file(file, kConfigLimits.bytes), file);
}

Json HfConfig::generation_keys() const {
  const Json whole = Json::parse(source);
  Json keys = wrapper != nullptr ? whole[kTextKey] : whole;
  for (const auto& [key, value] : whole.items()) {
    if (!value.is_null()) keys[key] = value;
  }
  return keys;
}

void HfConfig::clear_carried_mtp_counts() {
  if (takes_mtp()) return;
  Json whole = Json::parse(source);
  Json& text = wrapper != nullptr ? whole[kTextKey] : whole;
  for (const char* key : {kMtpKey, "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules"}) {
    if (text.contains(key)) text[key] = 0;
  }
  if (text.contains("use_mtp")) text["use_mtp"] = false;
  source = whole.dump();
}

void HfConfig::set_vocabulary(Index size, const Json& ids) {
  Json whole = Json::parse(source);
  for (const auto& [key, id] : ids.items()) {
    if (whole.contains(key)) whole[key] = id;
  }
  Json& text = wrapper != nullptr ? whole[kTextKey] : whole;
  text.update(ids);
  text["vocab_size"] = spec.vocabulary = size;
  source = whole.dump();
  const Json &pad = ids.at("pad_token_id"), &end = ids.at("eos_token_id");
  spec.padding_token = pad.is_null() ? -1 : pad.get<Index>();
  end_tokens = end.is_null() ? std::vector<Index>() : std::vector{end.get<Index>()};
}

void HfConfig::override_router(const RouterSettings& given, bool needs_bias) {
  router.override_with(given, needs_bias);
  spec.moe.router = router.options;
}

std::string HfConfig::to_json(std::string_view torch_dtype) const {
  Json whole = Json::parse(source);
  Json& text = wrapper != nullptr ? whole[kTextKey] : whole;

  whole["architectures"] = Json::array({architecture});
  if (!router.unsupported_by_transformers().empty()) {
    text["model_type"] = fmt::format("{}{}", kOwnPrefix, family->name);
    whole["architectures"] = Json::array({fmt::format("Turnout{}", architecture)});
    text[family->refusal_key] = kOwnWarning;
    text[RouterConfig::kKey] = router.to_json();
  } else if (const bool normalize = router.options.evaluation.normalize;
             router.shape.experts > 0 && normalize != family_router.normalize) {
    text[FamilyRouter::kNormalizeKey] = normalize;
  }
  text["max_position_embeddings"] = spec.max_positions;
  if (takes_mtp()) {
    if (spec.mtp_depth > 0 || text.contains(kMtpKey)) text[kMtpKey] = spec.mtp_depth;
    if (text.contains("num_mtp_layers")) text["num_mtp_layers"] = spec.mtp_depth;
  }
  for (Json* part : {&whole, &text}) {
    (*part)["dtype"] = torch_dtype;
    if (part->contains("torch_dtype")) (*part)["torch_dtype"] = torch_dtype;
    part->erase(QuantizationConfig::kKey);
  }
  remove_local_paths(whole);
  return unquote_non_finite(format_json(whole));
}

std::string HfConfig::summary(Index parameters) const {
  const auto count = static_cast<double>(parameters);
  const MoeSpec& moe = spec.moe;
  return fmt::format("{}, {}{} parameters, {}, {}", model_type(),
                     format_figure(count / (count < 1e9 ? 1e6 : 1e9), 4), count < 1e9 ? 'M' : 'B',
                     plural(spec.layer_count(), "layer"),
                     spec.moe_layer_count() > 0
                         ? fmt::format("top-{} of {}", moe.top_k, plural(moe.experts, "expert"))
                         : "dense");
}

}  // namespace turnout
