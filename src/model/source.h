#pragma once

#include <optional>

#include "model/config.h"
#include "model/tokenizer_files.h"
#include "model/weights_io.h"

namespace turnout {

/// What the `model` setting names: a preset, a config.json, or a Hugging Face folder.
struct ModelSource {
  ModelConfig config;
  TokenizerFiles tokenizer;
  std::optional<StoredWeights> weights;  // Absent for a random start.
  bool is_preset = false;
  bool adds_bias = false;  // The router has a balancing bias that the weights do not.

  static ModelSource open(const std::string& name);
  static ModelSource open_folder(const Path& folder);

  /// Lays a run's settings over the model's own router.
  void set_router(const RouterSettings& given, bool needs_bias);
  void load_weights(const Parameters& parameters) const;

  /// Changes when the architecture or the weights do.
  std::string fingerprint() const;
  /// Fills `folder` so that transformers loads it, unless it would route differently.
  void write(const Path& folder, const Parameters& parameters, DType dtype,
             ExpertLayout layout) const;
};

bool is_preset(std::string_view name);

}  // namespace turnout
