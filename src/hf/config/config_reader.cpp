#include "hf/config/config_reader.h"

#include <algorithm>

#include "core/error.h"
#include "io/text.h"

namespace turnout {
namespace {

// Keys that transformers or a model's makers have written, and that do not change the model.
constexpr std::string_view kInertKeys =
    " auto_map aux_loss_alpha bos_token_id chunk_size_feed_forward diversity_penalty do_sample"
    " dtype early_stopping encoder_no_repeat_ngram_size ep_size finetuning_task"
    " gradient_checkpointing id2label is_decoder is_llama_config label2id length_penalty"
    " max_length max_window_layers min_length model_name name_or_path no_repeat_ngram_size"
    " num_beam_groups num_beams num_return_sequences output_attentions output_hidden_states"
    " output_router_logits output_scores pretraining_tp remove_invalid_values repetition_penalty"
    " return_dict return_dict_in_generate sep_token_id seq_aux sliding_window temperature"
    " tf_legacy_loss tokenizer_class top_k top_p torch_dtype torchscript transformers.js_config"
    " typical_p use_bfloat16 use_cache ";

bool is_inert(std::string_view key) {
  return kInertKeys.find(fmt::format(" {} ", key)) != std::string_view::npos ||
         key.starts_with('_') || key.starts_with("unsloth") || key.ends_with("_version");
}

}  // namespace

bool remove_local_paths(Json& config) {
  bool has_inner = false;
  for (Json& inner : config) has_inner |= inner.is_object() && remove_local_paths(inner);
  return std::erase_if(
             config.get_ref<Json::object_t&>(),
             [](const auto& entry) {
               const auto& [key, value] = entry;
               const std::string text = value.is_string() ? value.template get<std::string>() : "";
               return (key.ends_with("_path") || key.ends_with("_file") || key.ends_with("_dir")) &&
                      (text.starts_with('/') || text.starts_with('~') || text.find(":\\") == 1);
             }) > 0 ||
         has_inner;
}

Json ConfigReader::take(const char* key) {
  taken_.emplace(key);
  Json value = object_.value(key, Json());
  if (!value.is_null()) return value;
  value = defaults_.value(key, Json());
  if (!value.is_null() || !has_default(key)) object_.erase(key);
  return value;
}

bool ConfigReader::is_none(const char* key) {
  taken_.emplace(key);
  return object_.value(key, defaults_.value(key, Json())).is_null();
}

void ConfigReader::check(bool holds, std::string_view key, std::string_view rule) const {
  if (holds) return;
  const std::string name(key);
  refuse("{}: {}{:.200} is {}; {}", origin_, prefix_, key,
         object_.contains(name)     ? excerpt(object_[name])
         : defaults_.contains(name) ? "left at its default"
                                    : "missing",
         rule);
}

Index ConfigReader::count(const char* key, Index lowest, Index highest) {
  const Json value = take(key);
  check(is_integer_within(value, lowest, highest), key,
        fmt::format("it must be a whole number from {} to {}", lowest, highest));
  return value;
}

double ConfigReader::number(const char* key, bool may_be_zero) {
  const Json value = take(key);
  check(value.is_number() && (value >= 1e-30 || (may_be_zero && value == 0)) && value <= 1e30, key,
        "it must be a positive number");
  if (object_.contains(key)) object_[key] = value.get<double>();
  return value;
}

bool ConfigReader::flag(const char* key) {
  const Json value = take(key);
  check(value.is_null() || value.is_boolean(), key, "it must be true or false");
  return value == true;
}

std::vector<Index> ConfigReader::counts(const char* key, Index limit) {
  if (is_none(key)) return {};
  Json values = take(key);
  if (!values.is_array() && std::string_view(key) == "eos_token_id") values = Json::array({values});
  check(values.is_array(), key, "it must be a list");
  for (const Json& value : values) {
    check(is_integer_within(value, 0, limit - 1), key,
          fmt::format("it must hold whole numbers below {}", limit));
  }
  return values;
}

void ConfigReader::require_value(const char* key, const Json& supported) {
  const Json value = take(key);
  check(value.is_null() || value == supported, key,
        fmt::format("that is not implemented, so use a model where it is {}", supported.dump()));
}

std::optional<ConfigReader> ConfigReader::nested(const char* key, Json defaults) {
  const Json value = take(key);
  if (value.is_null()) return std::nullopt;
  check(value.is_object(), key, "it must be an object");
  ConfigReader inner(object_[key], std::move(defaults), origin_);
  inner.prefix_ = prefix_ + key + ".";
  return inner;
}

void ConfigReader::refuse_leftovers() const {
  for (const auto& [key, value] : object_.items()) {
    if (taken_.contains(key) || is_inert(key)) continue;
    const auto near =
        nearest_word(key, std::vector<std::string_view>(taken_.begin(), taken_.end()));
    check(value.is_null() || (value.empty() && !near), key,
          near ? fmt::format("no such key is implemented; did you mean {}?", *near)
               : "that is not implemented; remove the key if it does not change the model");
  }
}

}  // namespace turnout
