#pragma once

#include "model/parameters.h"
#include "model/tensor_files.h"

// A model's weights in a Hugging Face folder.

namespace turnout {

class StoredWeights {
 public:
  static bool exist(const Path& folder);
  explicit StoredWeights(const Path& folder);

  bool has(const std::string& name) const { return files_.names().contains(name); }

  /// Fills the masters of the parameters that are `wanted`. Experts may be stored fused or one by
  /// one. A tensor that is missing is refused, and so is one that the model has no place for,
  /// unless its name starts with one of `unused_prefixes`.
  void load(const Parameters& parameters, FunctionRef<bool(const Parameter&)> wanted,
            const std::vector<std::string>& unused_prefixes = {}) const;

  /// From names, shapes and the start of each tensor: enough to tell two trained models apart.
  std::string fingerprint() const;

 private:
  void check_repeat(const Parameter& parameter, const Alias& alias, Index rank) const;

  Path folder_;
  TensorFiles files_;
};

/// A checkpoint has the tensors as they are in memory. An export has what `save_pretrained` and
/// DeepSeek write: a tensor for each expert, and each prediction layer's copy of what it shares.
enum class WeightForm : std::uint8_t { checkpoint, exported };

std::vector<StoredTensor> stored_weights(const Parameters& parameters, WeightForm form);
constexpr std::string_view kWeightsStem = "model";

}  // namespace turnout
