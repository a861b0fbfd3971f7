#pragma once

#include "hf/weights/tensor_names.h"

namespace turnout {

/// A model's weights in a Hugging Face folder. Experts may be stored one by one, fused, or fused
/// and transposed.
class StoredWeights {
 public:
  using Wanted = FunctionRef<bool(const Parameter&)>;

  static bool exist(const Path& folder);
  StoredWeights(const Path& folder, const HfConfig& config);

  const Path& folder() const { return folder_; }
  /// By its name in memory.
  bool has(const std::string& name) const { return files_.names().contains(stored_name(name)); }
  FileStyle style() const;

  /// Refuses a missing or misshapen tensor of a `wanted` parameter, and one that the model has no
  /// place for, unless its name starts with one of `unused_prefixes` or it is not the decoder's.
  /// Returns the names of those, and of any others that no parameter needs.
  std::vector<std::string> check(const Parameters& parameters, Wanted wanted,
                                 const std::vector<std::string>& unused_prefixes = {}) const;
  /// Refuses a copy of a parameter that differs from it.
  void check_repeat(const Parameter& parameter, const Alias& alias) const;
  /// Fills the wanted parameters' masters, on the threads of `host`. Call `check` first.
  void load(const Context& host, const Parameters& parameters, Wanted wanted) const;
  /// Reads a parameter's values in their order in memory. The reader borrows this.
  ValueReader reader(const Parameter& parameter) const;

  /// Absent unless the files hold all of it as codes and scales.
  std::optional<QuantLayout> quant_layout(const Parameter& parameter) const;
  /// If they do: those, for each expert and then each part, or for the whole stack.
  std::vector<const QuantizedTensor*> quantized_tensors(const Parameter& parameter) const;
  /// The named tensors, to be written out unchanged, or if quantised then in bf16. They borrow
  /// this.
  std::vector<StoredTensor> copies_of(const std::vector<std::string>& names) const;

  bool has_changed() const { return files_.has_changed(); }
  void require_unchanged() const { files_.require_unchanged(); }
  Fingerprint fingerprint() const { return files_.fingerprint(); }

 private:
  std::vector<StoredTensor> tensors_of(const Parameter& parameter) const;
  bool has_transposed_stacks(const std::string& module) const;
  std::string stored_name(const std::string& name) const {
    return with_trunk(name, trunk_, stored_trunk_);
  }
  /// Whether it belongs to another part of the model: a vision tower, or a family's own MTP layers.
  bool is_outside_decoder(const std::string& name) const;

  Path folder_;
  const Family* family_;
  std::optional<QuantFormat> format_;
  TensorFiles files_;
  std::string trunk_, stored_trunk_;
  Index hidden_;
  bool has_wrapper_;
};

}  // namespace turnout
