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
  /// As `open`, but of a folder it takes only config.json.
  static ModelSource open_config(const std::string& name);

  /// Lays a run's settings over the model's own router.
  void set_router(const RouterSettings& given, bool needs_bias);
  /// The layers of multi-token prediction that the weights have.
  Index stored_mtp_depth() const;
  /// Fills this rank's masters from the weights, and what they lack as at a random start.
  void fill_masters(Context& context, const Parameters& parameters, std::uint64_t seed) const;

  /// Changes when the architecture or the weights do.
  std::string fingerprint() const;
  /// Collective. Fills `folder` so that transformers loads it, unless it would route differently.
  /// The leading rank writes the files that the result does not list.
  Writers write(Communicator& comm, const Path& folder, const Parameters& parameters, DType dtype,
                WeightForm form) const;
};

bool is_preset(std::string_view name);

}  // namespace turnout
