#pragma once

#include <optional>

#include "model/config.h"
#include "model/files/adapter.h"
#include "model/files/hub.h"
#include "model/files/presets.h"
#include "model/files/stored_weights.h"
#include "model/files/tokenizer_files.h"

namespace turnout {

enum class WeightForm : std::uint8_t { checkpoint, exported };

/// What the `model` setting names: a preset, a config.json, or a Hugging Face folder or id, which
/// may be an adapter's.
struct ModelSource {
  ModelConfig config;
  TokenizerFiles tokenizer{};
  std::optional<StoredWeights> weights{};  // Absent for a random start.
  bool is_preset = false;
  bool adds_bias = false;  // The router has a balancing bias that the weights do not.
  FileStyle style{};
  BaseModel base{};  // Where `weights` are from.
  std::optional<StoredAdapter> adapter{};

  static ModelSource open(const std::string& name, ModelPart part = ModelPart::weights);
  static ModelSource open_folder(const Path& folder, ModelPart part = ModelPart::weights);

  /// Lays an adapter over the weights, in place of any other. Refuses one for other weights.
  void set_adapter(StoredAdapter stored);
  /// Lays a run's settings over the model's own router.
  void set_router(const RouterSettings& given, bool needs_bias);
  /// The layers of multi-token prediction that the weights have.
  Index stored_mtp_depth() const;
  /// Fills this rank's masters from the files, and what they lack as at a random start.
  void fill_masters(Context& context, const Parameters& parameters, std::uint64_t seed) const;

  /// Changes when the architecture, the weights or the adapter do.
  std::string fingerprint() const;
  bool has_lora() const { return config.tuning.lora_rank > 0; }
  /// config.json and the tokenizer.
  void write_description(const Path& folder, DType dtype) const;
  /// Collective. Fills `folder` so that transformers loads it, unless it would route differently;
  /// or with LoRA, so that PEFT does. The leading rank writes the files that the result does not
  /// list.
  Writers write(Communicator& comm, const Path& folder, const Parameters& parameters, DType dtype,
                WeightForm form) const;
};

}  // namespace turnout
