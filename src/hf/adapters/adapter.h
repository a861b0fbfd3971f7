#pragma once

#include "hf/adapters/adapter_config.h"
#include "hf/config/hf_config.h"
#include "hf/weights/tensor_files.h"

// LoRA adapters in PEFT's format, or as `export` wrote them for a server.

namespace turnout {

class StoredAdapter {
 public:
  static bool exists(const Path& folder);
  /// Refuses any but plain LoRA.
  explicit StoredAdapter(const Path& folder);

  const Path& folder() const { return folder_; }
  const BaseModel& base() const { return config_.base(); }
  /// Gives `finetune` the model's names. An adapter that was trained on a multimodal model's text
  /// model alone has another prefix, and the other way round.
  void fit_to(const HfConfig& config);
  const FinetuneSpec& finetune() const { return finetune_; }

  /// Refuses a tensor that is missing or misshapen, or that the model has no place for.
  void check(const Parameters& parameters) const;
  /// Fills the masters of LoRA's factors and of the token rows. Call `check` first.
  void load(const Parameters& parameters) const;
  /// A whole factor, as it is in memory.
  std::vector<float> values(const Parameter& factor) const;
  StoredType type() const { return files_.dominant_type(); }
  Fingerprint fingerprint() const;

 private:
  void find_adapted();
  void find_served(const HfConfig& config, Server server);
  /// The tensors that hold a factor. In PEFT's form there is one.
  std::vector<StoredTensor> stored(const Parameter& factor) const;
  std::vector<float> joined(const Parameter& factor) const;

  Path folder_;
  TensorFiles files_;
  AdapterConfig config_;
  std::string trunk_, stored_trunk_;
  FinetuneSpec finetune_;
  std::map<std::string, std::vector<ServedModule>> served_;  // By the name of their matrix.
};

/// The adapter's tensors, as PEFT names them.
std::vector<StoredTensor> adapter_tensors(const Parameters& parameters,
                                          const FinetuneSpec& finetune);
/// Collective. Writes those. Rank 0 writes the files that the result does not list.
Writers write_adapter(Communicator& comm, const Path& folder, const Parameters& parameters,
                      const std::vector<StoredTensor>& factors, const FinetuneSpec& finetune,
                      const BaseModel& base, StoredType type);

}  // namespace turnout
