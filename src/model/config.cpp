#include "model/config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>

#include "core/error.h"
#include "io/json.h"
#include "io/text.h"

namespace turnout {
namespace {

constexpr const char* kFamily = "qwen3_moe";
constexpr const char* kArchitecture = "Qwen3MoeForCausalLM";
constexpr const char* kMtpKey = "num_nextn_predict_layers";
// For a model with a router of its own.
constexpr const char* kOwnFamily = "turnout_qwen3_moe";
constexpr const char* kOwnArchitecture = "TurnoutQwen3MoeForCausalLM";
constexpr const char* kOwnNormalization = "only turnout can run this router; see turnout_router";

// Makes such a model's config an ordinary one again, and returns its router.
Json take_own_router(Json& object, const Path& origin) {
  if (object.value("model_type", Json()) != kOwnFamily) return {};
  Json router = object.value(RouterConfig::kKey, Json());
  require(!router.is_null(), "{}: it has no {}; restore it", origin.string(), RouterConfig::kKey);
  for (const char* key : {RouterConfig::kKey, "architectures", "norm_topk_prob"}) object.erase(key);
  object["model_type"] = kFamily;
  return router;
}

// Labels, loader hints and generation defaults, which transformers has written at various times.
constexpr std::string_view kInertKeys =
    " bos_token_id chunk_size_feed_forward diversity_penalty do_sample dtype early_stopping"
    " encoder_no_repeat_ngram_size finetuning_task gradient_checkpointing id2label is_decoder"
    " label2id length_penalty max_length max_window_layers min_length model_name name_or_path"
    " no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_attentions"
    " output_hidden_states output_router_logits output_scores pretraining_tp"
    " remove_invalid_values repetition_penalty return_dict return_dict_in_generate sep_token_id"
    " sliding_window temperature tf_legacy_loss tokenizer_class top_k top_p torch_dtype"
    " torchscript typical_p use_bfloat16 use_cache ";

bool is_inert(std::string_view key) {
  return kInertKeys.find(fmt::format(" {} ", key)) != std::string_view::npos ||
         key.starts_with('_') || key.starts_with("unsloth") || key.ends_with("_version");
}

// Reads typed keys, and remembers which, so that what is left over can be refused. It also mends
// what transformers' strict types would reject: a null for a default, and 0 for 0.0.
class KeyReader {
 public:
  KeyReader(Json& object, std::string origin, std::string prefix = "")
      : object_(object), origin_(std::move(origin)), prefix_(std::move(prefix)) {}

  Json take(const char* key) {
    taken_.emplace_back(key);
    Json value = object_.value(key, Json());
    if (value.is_null()) object_.erase(key);
    return value;
  }

  void check(bool holds, std::string_view key, std::string_view rule) const {
    if (holds) return;
    const std::string name(key);
    refuse("{}: {}{} is {}; {}", origin_, prefix_, key,
           object_.contains(name) ? excerpt(object_[name]) : "left at its default", rule);
  }

  Index count(const char* key, Index fallback, Index lowest = 1, Index highest = Index{1} << 24) {
    const Json value = take(key);
    if (value.is_null()) return fallback;
    check(value.is_number_integer() && value >= lowest && value <= highest, key,
          fmt::format("it must be a whole number from {} to {}", lowest, highest));
    return value;
  }

  double number(const char* key, double fallback, bool may_be_zero = false) {
    const Json value = take(key);
    if (value.is_null()) return fallback;
    check(value.is_number() && (value >= 1e-30 || (may_be_zero && value == 0)) && value <= 1e30,
          key, "it must be a positive number");
    return object_[key] = value.get<double>();
  }

  bool flag(const char* key) {
    const Json value = take(key);
    check(value.is_null() || value.is_boolean(), key, "it must be true or false");
    return value == true;
  }

  std::vector<Index> counts(const char* key, Index limit) {
    Json values = take(key);
    if (values.is_null()) return {};
    if (!values.is_array() && std::string_view(key) == "eos_token_id")
      values = Json::array({values});
    check(values.is_array(), key, "it must be a list");
    for (const Json& value : values) {
      check(value.is_number_integer() && value >= 0 && value < limit, key,
            fmt::format("it must hold whole numbers below {}", limit));
    }
    return values;
  }

  void only(const char* key, const Json& supported) {
    const Json value = take(key);
    check(value.is_null() || value == supported, key,
          fmt::format("that is not implemented, so use a model where it is {}", supported.dump()));
  }

  void refuse_leftovers() const {
    for (const auto& [key, value] : object_.items()) {
      if (std::ranges::count(taken_, key) > 0 || is_inert(key)) continue;
      const auto near = nearest_word(key, taken_);
      check(value.empty() && !near, key,
            near ? fmt::format("no such key is implemented; did you mean {}?", *near)
                 : "that is not implemented; remove the key if it does not change the model");
    }
  }

  std::optional<KeyReader> nested(const char* key) {
    const Json value = take(key);
    if (value.is_null()) return std::nullopt;
    check(value.is_object(), key, "it must be an object");
    return KeyReader(object_[key], origin_, std::string(key) + ".");
  }

 private:
  Json& object_;
  std::string origin_, prefix_;
  std::vector<std::string_view> taken_;
};

// transformers 4 writes rope_theta and rope_scaling; transformers 5 writes rope_parameters.
double read_rope_theta(KeyReader& keys) {
  double theta = keys.number("rope_theta", 10000);
  keys.only("partial_rotary_factor", 1);
  for (const char* name : {"rope_parameters", "rope_scaling"}) {
    std::optional<KeyReader> nested = keys.nested(name);
    if (!nested) continue;
    KeyReader& rope = *nested;
    rope.only("rope_type", "default");
    rope.only("type", "default");
    rope.only("partial_rotary_factor", 1);
    theta = rope.number("rope_theta", theta);
    rope.refuse_leftovers();
  }
  return theta;
}

void read_attention(KeyReader& keys, ModelConfig& config) {
  config.heads = keys.count("num_attention_heads", 32, 1, 4096);
  config.kv_heads = keys.count("num_key_value_heads", 4);
  keys.check(config.heads % config.kv_heads == 0, "num_key_value_heads",
             fmt::format("it must divide num_attention_heads, which is {}", config.heads));
  config.head_dim = keys.count("head_dim", config.hidden / config.heads, 2, 4096);
  keys.check(config.head_dim > 0 && config.head_dim % 2 == 0, "head_dim", "it must be even");
  config.max_positions = keys.count("max_position_embeddings", 32768, 1, Index{1} << 30);
  config.rope_theta = read_rope_theta(keys);
  for (const char* key : {"is_causal", "use_qk_norm"}) keys.only(key, true);
  for (const char* key : {"attention_bias", "qkv_bias", "use_sliding_window", "add_cross_attention",
                          "is_encoder_decoder", "tie_encoder_decoder"}) {
    keys.only(key, false);
  }
  keys.only("attention_dropout", 0);
  keys.only("layer_types", std::vector<std::string>(config.layers, "full_attention"));
}

void read_experts(KeyReader& keys, ModelConfig& config) {
  // transformers 5 saves the first name and Qwen publishes the second.
  const Index local = keys.count("num_local_experts", -1, 0, 1 << 16);
  config.experts = keys.count("num_experts", local < 0 ? 128 : local, 0, 1 << 16);
  keys.check(local < 0 || local == config.experts, "num_experts",
             "it must equal num_local_experts");
  config.top_k = keys.count("num_experts_per_tok", 8);
  keys.check(config.experts == 0 || config.top_k <= config.experts, "num_experts_per_tok",
             fmt::format("it cannot exceed the {} experts", config.experts));
  config.expert_width = keys.count("moe_intermediate_size", 768);
  config.dense_width = keys.count("intermediate_size", 6144);
  config.normalize_top_k = keys.flag("norm_topk_prob");
  config.aux_loss_coefficient = keys.number("router_aux_loss_coef", 0.001, true);
  keys.only("hidden_act", "silu");
  keys.only("mlp_bias", false);
  keys.only("shared_expert_intermediate_size", 0);
  keys.only("router_jitter_noise", 0);

  const Index sparse_step = keys.count("decoder_sparse_step", 1);
  for (Index layer = 0; layer < config.layers; ++layer) {
    config.is_sparse.push_back(config.experts > 0 && (layer + 1) % sparse_step == 0);
  }
  for (const Index layer : keys.counts("mlp_only_layers", config.layers)) {
    config.is_sparse[layer] = false;
  }
}

}  // namespace

ModelConfig ModelConfig::parse(const std::string& json, const Path& origin) {
  Json object = parse_json_object(json, origin);
  const Json own_router = take_own_router(object, origin);
  KeyReader keys(object, origin.string());
  keys.check(keys.take("model_type") == kFamily, "model_type", "only \"qwen3_moe\" is implemented");
  keys.only("architectures", Json::array({kArchitecture}));
  ModelConfig config;
  config.vocabulary = keys.count("vocab_size", 151936);
  config.hidden = keys.count("hidden_size", 2048);
  config.layers = keys.count("num_hidden_layers", 24, 1, 4096);
  config.norm_epsilon = keys.number("rms_norm_eps", 1e-6);
  config.initializer_range = keys.number("initializer_range", 0.02);
  config.tied_embeddings = keys.flag("tie_word_embeddings");
  config.padding_token = keys.count("pad_token_id", -1, 0, config.vocabulary - 1);
  config.end_tokens = keys.counts("eos_token_id", Index{1} << 31);
  keys.count(kMtpKey, 0, 0);
  read_attention(keys, config);
  read_experts(keys, config);
  keys.refuse_leftovers();
  const Index routed = std::ranges::count(config.is_sparse, true) > 0 ? config.experts : 0;
  config.router = RouterConfig::read(
      own_router, {.experts = routed, .top_k = config.top_k, .normalize = config.normalize_top_k},
      origin);
  config.source = object.dump();
  return config;
}

Index ModelConfig::depth_of(Site site) const {
  if (site.node == Node::merge || site.node == Node::head) return site.layer;
  return std::max<Index>(site.layer - layers + 1, 0);
}

std::string block_name(Index block) { return fmt::format("model.layers.{}.", block); }

std::string ModelConfig::to_json(std::string_view torch_dtype) const {
  Json object = Json::parse(source);
  object["architectures"] = Json::array({kArchitecture});
  if (!router.foreign_settings().empty()) {
    object["model_type"] = kOwnFamily;
    object["architectures"] = Json::array({kOwnArchitecture});
    // Given the model's class, transformers only warns of another model_type, but it checks types.
    object["norm_topk_prob"] = kOwnNormalization;
    object[RouterConfig::kKey] = router.to_json();
  } else if (router.site.experts > 0 && router.options.evaluation.normalize != normalize_top_k) {
    object["norm_topk_prob"] = !normalize_top_k;
  }
  object["max_position_embeddings"] = max_positions;
  if (mtp_depth > 0 || object.contains(kMtpKey)) object[kMtpKey] = mtp_depth;
  object["dtype"] = torch_dtype;
  if (object.contains("torch_dtype")) object["torch_dtype"] = torch_dtype;
  return format_json(object);
}

std::string ModelConfig::signature() const {
  std::string kinds;
  for (const bool sparse : is_sparse) kinds += sparse ? 's' : 'd';
  return fmt::format("{} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {}", vocabulary, hidden,
                     kinds, heads, kv_heads, head_dim, experts, top_k, expert_width, dense_width,
                     padding_token, normalize_top_k, tied_embeddings, rope_theta, norm_epsilon,
                     initializer_range, aux_loss_coefficient, max_positions, end_tokens) +
         (router.foreign_settings().empty() ? "" : router.to_json().dump());
}

}  // namespace turnout
