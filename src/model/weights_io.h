#pragma once

#include "io/safetensors.h"
#include "model/parameters.h"

// A model's weights in a Hugging Face folder.

namespace turnout {

/// model.safetensors, or the shards that model.safetensors.index.json lists.
class StoredWeights {
 public:
  explicit StoredWeights(const Path& folder);

  /// Fills every master. Experts may be stored fused or one by one. A tensor that is missing, or
  /// that the model has no place for, is refused. Balancing biases that the folder is not meant to
  /// have start at zero.
  void load(const Parameters& parameters, bool has_balancing_bias = false) const;

  /// From names, shapes and the start of each tensor: enough to tell two trained models apart.
  std::string fingerprint() const;

 private:
  void add_file(const Path& path);
  void check_tied_head(const Parameter& embedding) const;

  Path folder_;
  std::vector<SafetensorsReader> files_;
  std::map<std::string, Index> file_of_;
};

enum class ExpertLayout : std::uint8_t { fused, one_by_one };

/// Writes the masters, in shards of about `shard_bytes` if they exceed it.
void write_weights(const Path& folder, const Parameters& parameters, DType dtype,
                   ExpertLayout layout, Index shard_bytes = 5'000'000'000);

}  // namespace turnout
