#pragma once

#include "hf/adapters/served_names.h"
#include "io/json.h"
#include "nn/parameters.h"

// PEFT's adapter_config.json, and our turnout_base.json beside it.

namespace turnout {

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kBaseNote = "turnout_base.json";
constexpr std::string_view kAdapterStem = "adapter_model";
constexpr std::string_view kPeftPrefix = "base_model.model.";

/// The model that an adapter is for.
struct BaseModel {
  std::string name;        // A hub id, or a path.
  std::string revision{};  // On the hub, as the user named it.
  // The rest is empty for an adapter that turnout did not write.
  std::string commit{};  // The hash that `revision` resolved to.
  std::string fingerprint{};
  Path folder{};  // Where it is on this machine. That is never stored in an adapter.

  /// Empty for a local model, whose name starts with a dot.
  std::string hub_id() const { return name.starts_with('.') ? "" : name; }
};

class AdapterConfig {
 public:
  /// Refuses by its key all that is not plain LoRA, and any key that it does not know.
  explicit AdapterConfig(const Path& folder);

  const BaseModel& base() const { return base_; }
  /// Set if `export` gave the tensors that server's names.
  std::optional<Server> server() const { return server_; }
  /// For a module or a parameter, by its whole name. With "", the config's `r` and `lora_alpha`.
  LoraSize size_of(const std::string& name) const;
  /// Whether `target_parameters` names it.
  bool targets_parameter(std::string name) const;
  /// The ids that `trainable_token_indices` lists for the embedding or the LM head.
  std::vector<Index> trainable_tokens(const std::string& module, bool is_embedding) const;
  /// Refuses a version of PEFT that stored the factors of a stack of experts the other way round.
  void require_current_stacks() const;

 private:
  /// Regular expressions, with their values, in the order in which they are tried.
  using Patterns = std::vector<std::pair<std::string, double>>;

  Patterns read_patterns(const std::string& text, const char* key) const;
  double value_for(const std::string& name, const Patterns& patterns, double fallback) const;
  void read_base_note(const Path& file);

  Path file_;
  Json config_;
  BaseModel base_;
  std::optional<Server> server_;
  LoraSize default_size_;
  bool is_rank_stabilised_ = false;
  Patterns ranks_, alphas_;
};

/// Writes both files, for the adapters among `parameters`.
void write_adapter_config(const Path& folder, const Parameters& parameters,
                          const FinetuneSpec& finetune, const BaseModel& base);
/// The same for a server. `targets` are the last parts of the modules' names.
void write_served_config(const Path& folder, LoraSize size, const std::set<std::string>& targets,
                         Server server, const BaseModel& base);

}  // namespace turnout
