#pragma once

#include "io/json.h"
#include "ops/quant_format.h"

namespace turnout {

/// A config's `quantization_config`. It says how the weights are stored, not what they mean, so one
/// that is not implemented is refused only where the weights are to be read.
class QuantizationConfig {
 public:
  static constexpr const char* kKey = "quantization_config";

  QuantizationConfig() = default;
  /// `has_bf16_weights` says what type the model's other tensors have, which int4's scales share.
  QuantizationConfig(const Json& keys, bool has_bf16_weights);

  /// Absent if the weights are not quantised, or in a way that is not implemented.
  const std::optional<QuantFormat>& format() const { return format_; }
  /// What is not implemented, as in `quantization_config.quant_method is "awq"`. Empty if all is.
  const std::string& objection() const { return objection_; }
  void require_implemented(const Path& origin) const;

  /// Those of these linear modules that it quantises. Only `plan` asks, since files show it.
  std::vector<bool> quantizes(const std::vector<std::string>& modules) const;

 private:
  void read_fp8(const Json& keys);
  void read_compressed_tensors(const Json& keys, DType scale);
  /// Objects unless the key has one of these values, of which null stands for its absence too.
  void accept(const Json& keys, const char* key, const std::vector<Json>& values,
              std::string_view prefix = "");
  void object_to(std::string_view key, const Json& value);

  std::optional<QuantFormat> format_;
  std::string objection_;
  std::vector<std::string> skipped_;
};

}  // namespace turnout
