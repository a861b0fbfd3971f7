#pragma once

#include "hf/config/family.h"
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

  static FileStyle from_json(const Json& stored);
  Json to_json() const;
};

StoredTensor as_in_memory(const Parameter& parameter);
/// As `save_pretrained` writes it. Most families split a stack into equal tensors for each expert.
std::vector<StoredTensor> as_published(const Parameter& parameter, const Family& family);

/// Every parameter but the adapters, as it is in memory.
std::vector<StoredTensor> checkpoint_tensors(const Parameters& parameters);
/// The same in the style's form, with each MTP layer's copies of what it shares, as in DeepSeek's.
/// If `type` is the style's, tensors that had another keep it.
std::vector<StoredTensor> exported_tensors(const Parameters& parameters, const Family& family,
                                           const FileStyle& style, StoredType type);

}  // namespace turnout
