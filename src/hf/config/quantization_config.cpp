#include "hf/config/quantization_config.h"

#include <fnmatch.h>

#include <regex>

#include "core/error.h"

namespace turnout {
namespace {

constexpr Index kLargestBlock = Index{1} << 30;

Json at_key(const Json& keys, const char* key) { return keys.contains(key) ? keys[key] : Json(); }

bool is_block_width(const Json& value) {
  return is_integer_within(value, 1, kLargestBlock) && value.get<Index>() % kQuantRun == 0;
}

// compressed-tensors marks a regular expression with "re:". Without counted repeats and
// backtracking, the time that one takes is bounded by its length.
std::regex regex_of(const std::string& pattern) {
  constexpr std::size_t kLongest = 512;
  try {
    if (pattern.size() <= kLongest && pattern.find('{') == std::string::npos)
      return std::regex(pattern.substr(3),
                        std::regex::ECMAScript | std::regex_constants::__polynomial);
  } catch (const std::regex_error&) {  // NOLINT(bugprone-empty-catch): it is refused below.
  }
  refuse("{}.ignore: the pattern '{:.80}' is not understood; simplify it in a copy of config.json",
         QuantizationConfig::kKey, pattern);
}

}  // namespace

QuantizationConfig::QuantizationConfig(const Json& keys, bool has_bf16_weights) {
  const Json method = at_key(keys, "quant_method");
  accept(keys, "quant_method", {"mxfp4", "fp8", "compressed-tensors"});
  if (method == "mxfp4") format_ = {CodeType::e2m1, DType::u8, 1, 32};
  if (method == "fp8") read_fp8(keys);
  if (method == "compressed-tensors")
    read_compressed_tensors(keys, has_bf16_weights ? DType::bf16 : DType::f32);
  if (!objection_.empty()) format_.reset();
  for (const char* key : {"modules_to_not_convert", "ignored_layers", "ignore"}) {
    for (const Json& name : at_key(keys, key)) {
      if (name.is_string()) skipped_.push_back(name);
    }
  }
}

void QuantizationConfig::read_fp8(const Json& keys) {
  accept(keys, "fmt", {nullptr, "e4m3", "float8_e4m3fn"});
  accept(keys, "activation_scheme", {nullptr, "dynamic"});
  const Json block = keys.value("weight_block_size", Json{128, 128});
  if (!block.is_array() || block.size() != 2 || !is_integer_within(block[0], 1, kLargestBlock) ||
      !is_block_width(block[1])) {
    return object_to("weight_block_size", block);
  }
  format_ = {CodeType::e4m3, DType::f32, block[0], block[1]};
}

void QuantizationConfig::read_compressed_tensors(const Json& keys, DType scale) {
  accept(keys, "format", {"pack-quantized"});
  accept(keys, "kv_cache_scheme", {nullptr});
  accept(keys, "transform_config", {nullptr, Json::object()});
  accept(at_key(keys, "sparsity_config"), "format", {nullptr, "dense"}, "sparsity_config.");
  const Json groups = at_key(keys, "config_groups");
  if (!groups.is_object() || groups.empty()) return object_to("config_groups", groups);
  for (const auto& [name, group] : groups.items()) {
    const std::string prefix = fmt::format("config_groups.{:.40}.", name);
    accept(group, "input_activations", {nullptr}, prefix);
    accept(group, "output_activations", {nullptr}, prefix);
    const Json weights = at_key(group, "weights");
    const std::string in_weights = prefix + "weights.";
    accept(weights, "num_bits", {4}, in_weights);
    accept(weights, "type", {nullptr, "int"}, in_weights);
    accept(weights, "symmetric", {nullptr, true}, in_weights);
    accept(weights, "strategy", {nullptr, "group", "channel"}, in_weights);
    // These orders only affect calibration. The other permutes the columns among the groups.
    accept(weights, "actorder", {nullptr, false, "weight", "static"}, in_weights);
    const Json size = at_key(weights, "strategy") == "channel" ? Json(kLargestBlock)
                                                               : at_key(weights, "group_size");
    if (!is_block_width(size) || (format_ && size != format_->block_columns))
      return object_to(in_weights + "group_size", size);
    format_ = {CodeType::int4, scale, 1, size};
  }
}

void QuantizationConfig::accept(const Json& keys, const char* key, const std::vector<Json>& values,
                                std::string_view prefix) {
  const Json value = at_key(keys, key);
  if (std::ranges::count(values, value) == 0) object_to(std::string(prefix) + key, value);
}

void QuantizationConfig::object_to(std::string_view key, const Json& value) {
  if (objection_.empty()) objection_ = fmt::format("{}.{} is {}", kKey, key, excerpt(value));
}

void QuantizationConfig::require_implemented(const Path& origin) const {
  require(objection_.empty(),
          "{}: {}, which is not implemented; use a copy of the model in bf16, MXFP4, block-wise "
          "FP8 or compressed-tensors' symmetric int4",
          origin.string(), objection_);
}

std::vector<bool> QuantizationConfig::quantizes(const std::vector<std::string>& modules) const {
  std::vector<bool> is_quantized(modules.size(), format_.has_value());
  for (const std::string& pattern : skipped_) {
    const auto regex = pattern.starts_with("re:") ? std::optional(regex_of(pattern)) : std::nullopt;
    const std::string glob = "*." + pattern + ".*";
    for (std::size_t i = 0; i < modules.size(); ++i) {
      if (is_quantized[i] &&
          (regex ? std::regex_search(modules[i], *regex, std::regex_constants::match_continuous)
                 : fnmatch(glob.c_str(), ("." + modules[i] + ".").c_str(), 0) == 0)) {
        is_quantized[i] = false;
      }
    }
  }
  return is_quantized;
}

}  // namespace turnout
