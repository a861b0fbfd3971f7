#include "hf/adapters/adapter_config.h"

#include <algorithm>
#include <cmath>
#include <regex>
#include <sstream>

#include "hf/config/config_reader.h"
#include "io/format_version.h"
#include "model/limits.h"

namespace turnout {
namespace {

// Version 3 adds `server`, so an adapter in PEFT's form is still written as version 2.
constexpr int kBaseVersion = 3, kPeftFormVersion = 2;
constexpr Index kHighestRank = 4096, kMostPatterns = 4096;

// The keys that we read, and those that only say how training began or went. Which modules are
// adapted is read from the tensors' names.
constexpr std::string_view kHarmlessKeys =
    " alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config"
    " exclude_modules inference_mode init_lora_weights layers_pattern layers_to_transform"
    " lora_alpha lora_dropout megatron_core peft_type peft_version qalora_group_size r rank_pattern"
    " revision runtime_config target_modules target_parameters task_type trainable_token_indices"
    " unsloth_fixed use_rslora ";

// A path with a NUL in it would be cut short by the system.
bool is_usable_text(const Json& value) {
  const std::string text = value.is_string() ? value.get<std::string>() : "";
  return !text.empty() && text.find('\0') == std::string::npos;
}

// PEFT adds options in each release, and one that is switched off is null, false or empty.
void require_plain_lora(ConfigReader& keys, const Json& config) {
  keys.require_value("peft_type", "LORA");
  keys.require_value("bias", "none");
  keys.require_value("task_type", "CAUSAL_LM");
  for (const auto& [key, value] : config.items()) {
    const bool is_harmless = kHarmlessKeys.find(" " + key + " ") != std::string_view::npos;
    keys.check(is_harmless || value.empty() || value == false, key,
               "only plain LoRA is implemented, so merge this adapter with PEFT");
  }
  const Json start = config.value("init_lora_weights", Json());
  keys.check(!start.is_string() || start == "gaussian" || start == "eva" || start == "orthogonal" ||
                 start == "nora",
             "init_lora_weights",
             "that may change the base weights too, so merge this adapter with PEFT");
}

// As PEFT matches it: against the whole name, or its last parts. The polynomial matcher refuses
// back-references, and in return no pattern takes exponential time.
std::regex regex_for(const std::string& pattern) {
#ifdef __GLIBCXX__
  constexpr auto kFlags = std::regex::ECMAScript | std::regex_constants::__polynomial;
#else
  constexpr auto kFlags = std::regex::ECMAScript;
#endif
  return std::regex(R"((.*\.)?()" + pattern + ")", kFlags);
}

// Most patterns are names, and compiling each for each module would take seconds. A dot in a name
// stands for any letter, but no two of a model's names differ only where one has a dot.
bool pattern_matches(const std::string& pattern, const std::string& name) {
  if (pattern.find_first_of(R"(\^$*+?()[]{}|)") != std::string::npos)
    return std::regex_match(name, regex_for(pattern));
  return name == pattern || name.ends_with("." + pattern);
}

Json as_integer_if_exact(double value) {
  return value == std::floor(value) && value < 1e15 ? Json(std::llround(value)) : Json(value);
}

Json plain_lora_config(LoraSize size, const BaseModel& base) {
  Json config = {{"peft_type", "LORA"},
                 {"task_type", "CAUSAL_LM"},
                 {"base_model_name_or_path", base.name},
                 {"r", size.rank},
                 {"lora_alpha", as_integer_if_exact(size.alpha)},
                 {"lora_dropout", 0.0},
                 {"bias", "none"},
                 {"inference_mode", true},
                 {"target_modules", Json::array()},
                 {"target_parameters", nullptr}};
  if (!base.revision.empty()) config["revision"] = base.revision;
  return config;
}

void write_base_note(const Path& folder, Json note, const BaseModel& base) {
  note["fingerprint"] = base.fingerprint;
  if (!base.commit.empty()) note["commit"] = base.commit;
  write_file(folder / kBaseNote, format_json(note));
}

}  // namespace

AdapterConfig::AdapterConfig(const Path& folder) : file_(folder / kAdapterConfig) {
  const std::string text = read_file(file_, kConfigLimits.bytes);
  config_ = parse_json_object(text, file_, kConfigLimits);
  ConfigReader keys(config_, {{"r", 8}, {"lora_alpha", 8}}, file_.string());
  require_plain_lora(keys, config_);
  default_size_ = {keys.count("r", 1, kHighestRank), keys.number("lora_alpha")};
  is_rank_stabilised_ = keys.flag("use_rslora");
  ranks_ = read_patterns(text, "rank_pattern");
  alphas_ = read_patterns(text, "alpha_pattern");

  const Json name = keys.take("base_model_name_or_path"), revision = keys.take("revision");
  keys.check(is_usable_text(name), "base_model_name_or_path", "it must name the base model");
  keys.check(revision.is_null() || is_usable_text(revision), "revision",
             "it must name a branch, tag or commit of the base model");
  base_.name = name;
  if (!revision.is_null()) base_.revision = revision;
  if (std::filesystem::exists(folder / kBaseNote)) read_base_note(folder / kBaseNote);
}

AdapterConfig::Patterns AdapterConfig::read_patterns(const std::string& text,
                                                     const char* key) const {
  if (config_.value(key, Json()).empty()) return {};
  require(config_[key].is_object() && std::ssize(config_[key]) <= kMostPatterns,
          "{}: {} must be an object of at most {} patterns", file_.string(), key, kMostPatterns);
  const bool is_rank = std::string_view(key) == "rank_pattern";
  const auto in_order = nlohmann::ordered_json::parse(text);
  Patterns patterns;
  for (const auto& item : in_order[key].items()) {
    const Json& value = config_[key][item.key()];
    require(is_rank ? is_integer_within(value, 1, kHighestRank)
                    : value.is_number() && value >= 1e-30 && value <= 1e30,
            "{}: {} gives {:.200} {}, which is out of range", file_.string(), key, item.key(),
            excerpt(value));
    try {
      if (std::ssize(item.key()) > kLongestName)
        throw std::regex_error(std::regex_constants::error_space);
      pattern_matches(item.key(), "");
    } catch (const std::regex_error&) {
      refuse("{}: {} has {:.200}, whose syntax is not implemented; merge this adapter with PEFT",
             file_.string(), key, item.key());
    }
    patterns.emplace_back(item.key(), value);
  }
  return patterns;
}

void AdapterConfig::read_base_note(const Path& file) {
  const Json note = read_json_object(file, kConfigLimits);
  check_format_version(note, kBaseVersion, file);
  const auto field = [&](const char* key, bool is_needed) -> std::string {
    if (!is_needed && !note.contains(key)) return "";
    require(is_usable_text(note.value(key, Json())), "{}: it is damaged; restore or remove it",
            file.string());
    return note[key];
  };
  base_.fingerprint = field("fingerprint", true);
  base_.commit = field("commit", false);
  base_.folder = field("folder", note[kFormatVersionKey] == 1);
  if (note.contains("server"))
    server_codec(server_).read_or_refuse(file.string() + ": server", field("server", true));
}

double AdapterConfig::value_for(const std::string& name, const Patterns& patterns,
                                double fallback) const {
  const auto found = std::ranges::find_if(patterns, [&](const auto& pattern) {
    return !name.empty() && pattern_matches(pattern.first, name);
  });
  return found == patterns.end() ? fallback : found->second;
}

LoraSize AdapterConfig::size_of(const std::string& name) const {
  const double rank = value_for(name, ranks_, static_cast<double>(default_size_.rank));
  // Rank-stabilised LoRA scales by alpha / sqrt(rank).
  return {static_cast<Index>(rank), value_for(name, alphas_, default_size_.alpha) *
                                        (is_rank_stabilised_ ? std::sqrt(rank) : 1)};
}

// A target is the last parts of a name.
bool AdapterConfig::targets_parameter(std::string name) const {
  const auto targets = config_.find("target_parameters");
  if (targets == config_.end()) return false;
  name.insert(0, ".");
  return std::ranges::any_of(*targets, [&](const Json& target) {
    return target.is_string() && name.ends_with("." + target.get<std::string>());
  });
}

std::vector<Index> AdapterConfig::trainable_tokens(const std::string& module,
                                                   bool is_embedding) const {
  constexpr const char* kKey = "trainable_token_indices";
  const Json all = config_.value(kKey, Json());
  Json ids = all.is_array() && is_embedding ? all : Json();
  for (const auto& [name, value] : all.items()) {
    if (all.is_object() && module.ends_with(name)) ids = value;
  }
  if (ids.is_null()) return {};
  const auto is_id = [](const Json& id) { return is_integer_within(id, 0, kLargestVocabulary); };
  require(ids.is_array() && std::ranges::all_of(ids, is_id) &&
              ids.get<std::set<Index>>().size() == ids.size(),
          "{}: {} must list each token's id once", file_.string(), kKey);
  return ids;
}

// PEFT has written its version since 0.18, and `megatron_core` since long before it could adapt a
// stack. We write neither.
void AdapterConfig::require_current_stacks() const {
  const Json stated = config_.value("peft_version", Json());
  if (!stated.is_string() && !config_.contains("megatron_core")) return;
  std::array<int, 3> version{};
  std::istringstream parts(stated.is_string() ? stated.get<std::string>() : "");
  for (int& number : version) (parts >> number).ignore();
  require(version >= std::array{0, 19, 1},
          "{}: peft_version is {}, and before 0.19.1 PEFT stored the experts' factors transposed; "
          "merge this adapter with the version of PEFT that trained it",
          file_.string(), stated.is_string() ? excerpt(stated) : "missing, so it is before 0.18");
}

void write_adapter_config(const Path& folder, const Parameters& parameters,
                          const FinetuneSpec& finetune, const BaseModel& base) {
  Json config = plain_lora_config({finetune.lora_rank, finetune.lora_alpha}, base);
  for (const Parameter& factor : parameters.all()) {
    if (factor.role == Role::token_rows) {
      config["trainable_token_indices"][factor.adapts->module_name()] =
          finetune.trained_tokens.at(factor.adapts->name);
    }
    if (factor.role != Role::lora_a) continue;
    // Whole names, because PEFT takes a short one such as up_proj to mean the experts' too.
    const Parameter& matrix = *factor.adapts;
    // Experts and routers are bare parameters in transformers, not nn.Linear modules.
    const bool is_bare = matrix.has_axis(LogicalAxis::expert) || matrix.role == Role::router;
    const std::string name = is_bare ? matrix.name : matrix.module_name();
    config[is_bare ? "target_parameters" : "target_modules"].push_back(name);
    const LoraSize size = finetune.size_of(matrix);
    if (size.rank != finetune.lora_rank) config["rank_pattern"][name] = size.rank;
    if (size.alpha != finetune.lora_alpha)
      config["alpha_pattern"][name] = as_integer_if_exact(size.alpha);
  }
  // PEFT refuses to load an adapter that has both dropout and a bare parameter.
  if (config["target_parameters"].is_null()) config["lora_dropout"] = finetune.lora_dropout;
  write_file(folder / kAdapterConfig, format_json(config));
  write_base_note(folder, {{kFormatVersionKey, kPeftFormVersion}}, base);
}

void write_served_config(const Path& folder, LoraSize size, const std::set<std::string>& targets,
                         Server server, const BaseModel& base) {
  Json config = plain_lora_config(size, base);
  config["target_modules"] = targets;
  write_file(folder / kAdapterConfig, format_json(config));
  write_base_note(folder, {{kFormatVersionKey, kBaseVersion}, {"server", name_of(server)}}, base);
}

}  // namespace turnout
