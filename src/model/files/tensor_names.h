#pragma once

#include "model/family.h"
#include "model/files/tensor_files.h"
#include "model/parameters.h"

// The names that parameters have in a Hugging Face folder.

namespace turnout {

/// What differs between folders of one family. An export is in its source's style.
struct FileStyle {
  bool is_fused = false;  // Tensors are as in memory, not as `save_pretrained` writes them.
  bool repeats_tied_head = false;
};

StoredTensor as_in_memory(const Parameter& parameter);
/// For most families, a tensor for each expert. They are equally large.
std::vector<StoredTensor> as_published(const Parameter& parameter, const Family& family);

/// Without adapters.
std::vector<StoredTensor> checkpoint_tensors(const Parameters& parameters);
/// Likewise, and with each prediction layer's copy of what it shares, as DeepSeek writes them.
std::vector<StoredTensor> exported_tensors(const Parameters& parameters, const Family& family,
                                           FileStyle style);

}  // namespace turnout
