#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace turnout {

class ConfigReader;
struct HfConfig;

/// Parts of names in memory, each with what files have in its place.
using Renames = std::vector<std::pair<std::string_view, std::string_view>>;

/// The modules of one expert, as in "experts.7.gate_proj.weight".
struct ExpertNames {
  std::string_view gate = "gate_proj", up = "up_proj", down = "down_proj";
};

/// SGLang takes vLLM's names.
enum class Server : std::uint8_t { vllm, llama_cpp };

/// Matrices whose adapters a server gets wrong, or fails on without saying why.
struct ServerLimit {
  Server server;
  std::vector<std::string_view> matrices;  // As `freeze` names them.
  std::string_view reason;                 // It follows "whose factors".
};

/// How a server names the modules of an adapter.
struct ServedNames {
  Renames renames{};
  ExpertNames experts{};    // With no `gate`, `up` stands for both.
  bool is_stacked = false;  // One module holds a projection of all the experts, along a first axis.
};

/// How `save_pretrained` names tensors, where that differs from their names in memory.
struct PublishedNames {
  Renames renames{};
  /// Absent if files keep each layer's experts stacked.
  std::optional<ExpertNames> per_expert = ExpertNames{};
  /// Servers take [experts, inputs, outputs], so a result keeps that.
  bool may_transpose_stacks = false;
  std::string_view trunk{};  // What stands for "model.", if anything else does.
  /// For a family whose servers do not take an adapter under those names, expert by expert. The
  /// second is for llama.cpp, where it differs from vLLM.
  std::optional<ServedNames> served_adapter{}, llama_cpp_adapter{};
};

/// A multimodal model type that has a family's config as its `text_config`. Only the text model is
/// trained.
struct Wrapper {
  std::string_view name, architecture;
  /// The default for `tie_word_embeddings`. The LM head is the wrapper's, so its text config has
  /// no say.
  bool ties_embeddings = false;
  /// What transformers writes in place of the class's and the text config's published names.
  std::string_view other_architecture{}, other_text_type{};
};

/// One of transformers' model types. Each is a file in hf/families/, which the build finds.
struct Family {
  std::string_view name, architecture;  // As `model_type` and `architectures` have them.
  /// A JSON object: transformers' defaults for its keys, where they are not the common ones.
  std::string_view defaults;
  /// Completes `config`, which has the keys common to all families, and dense layers with no
  /// mixers. Any key that it does not read is refused.
  void (*read)(ConfigReader& keys, HfConfig& config);
  PublishedNames published{};
  /// A key that makes transformers refuse the config if it holds a sentence. A model whose router
  /// transformers cannot express is saved so, because another `model_type` alone is only a warning.
  const char* refusal_key = "hidden_act";
  std::optional<Wrapper> wrapper{};
  /// Whether DeepSeek-V3's MTP layers may be added. If not, the family's own pass through
  /// untrained.
  bool takes_mtp = true;
  std::optional<ServerLimit> server_limit{};

  static const std::vector<Family>& all();
  /// Returns null if there is none of that name.
  static const Family* find(std::string_view name);
  static const Family* wrapped_by(std::string_view wrapper_name);
};

namespace families {
#define TURNOUT_FAMILY(name) Family name();
#include "families.inc"
#undef TURNOUT_FAMILY
}  // namespace families

}  // namespace turnout
