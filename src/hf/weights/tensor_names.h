#pragma once

#include "hf/config/family.h"
#include "hf/config/hf_config.h"
#include "hf/weights/tensor_files.h"
#include "io/json.h"
#include "nn/parameters.h"

// The names that parameters have in a Hugging Face folder.

namespace turnout {

/// What differs between folders of one family. An export is in its source's style.
struct FileStyle {
  bool is_fused = false;  // Tensors are as in memory, not as `save_pretrained` writes them.
  bool repeats_tied_head = false;
  StoredType type = StoredType::bf16;
  std::map<std::string, StoredType> other_types{};  // For the tensors of any other type.
  bool is_transposed = false;  // Stacks of experts are [experts, inputs, outputs].
  std::string trunk{};         // The prefix of the decoder's names, if it is not the one in memory.

  static FileStyle from_json(const Json& stored);
  Json to_json() const;
};

/// The prefixes under which files keep a decoder.
constexpr std::array<std::string_view, 4> kTrunks{"model.language_model.", "language_model.model.",
                                                  "backbone.", "model."};

/// A tensor's name under another of those prefixes. An empty `to` changes nothing.
std::string with_trunk(const std::string& name, std::string_view from, std::string_view to);

std::string renamed(std::string name, const Renames& renames);
/// The modules among which an expert's matrix of that role is split, in the order of its rows.
std::vector<std::string_view> parts_of(const ExpertNames& names, Role role);

/// As transformers has it in memory.
StoredTensor as_in_memory(const Parameter& parameter);
/// The same, with each matrix of a stack transposed.
StoredTensor as_transposed(const Parameter& stack);
/// As `save_pretrained` writes it. Most families split a stack into equal tensors for each expert.
std::vector<StoredTensor> as_published(const Parameter& parameter, const Family& family);

/// Every parameter but the adapters, as it is in memory.
std::vector<StoredTensor> checkpoint_tensors(const Parameters& parameters);
/// The same in the style's form, with each MTP layer's copies of what it shares, as in DeepSeek's.
/// If `type` is the style's, tensors that had another keep it.
std::vector<StoredTensor> exported_tensors(const Parameters& parameters, const HfConfig& config,
                                           const FileStyle& style, StoredType type);

}  // namespace turnout
