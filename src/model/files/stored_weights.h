#pragma once

#include "model/files/tensor_names.h"

namespace turnout {

/// A model's weights in a Hugging Face folder. Experts may be stored one by one, fused, or fused
/// and transposed.
class StoredWeights {
 public:
  /// Fills values of one parameter, from an offset on.
  using Reader = std::function<void(Index, std::span<float>)>;
  using Wanted = FunctionRef<bool(const Parameter&)>;

  static bool exist(const Path& folder);
  StoredWeights(const Path& folder, const Family& family);

  const Path& folder() const { return folder_; }
  bool has(const std::string& name) const { return files_.names().contains(name); }
  FileStyle style() const;
  bool is_bf16() const;

  /// Refuses a missing or misshapen tensor of a `wanted` parameter, and one that the model has no
  /// place for, unless its name starts with one of `unused_prefixes`.
  void check(const Parameters& parameters, Wanted wanted,
             const std::vector<std::string>& unused_prefixes = {}) const;
  /// Checks likewise, and fills those parameters' masters.
  void load(const Parameters& parameters, Wanted wanted,
            const std::vector<std::string>& unused_prefixes = {}) const;
  /// It borrows this.
  Reader reader(const Parameter& parameter) const;

  std::string fingerprint() const { return files_.fingerprint(); }

 private:
  std::vector<StoredTensor> tensors_of(const Parameter& parameter) const;
  bool is_transposed(const Parameter& stack) const;
  void check_repeat(const Parameter& parameter, const Alias& alias, Index rank) const;

  Path folder_;
  const Family* family_;
  TensorFiles files_;
};

}  // namespace turnout
