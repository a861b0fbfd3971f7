#pragma once

#include <optional>

#include "hf/adapters/adapter.h"
#include "hf/config/hf_config.h"
#include "hf/hub.h"
#include "hf/presets.h"
#include "hf/tokenizers/tokenizer_files.h"
#include "hf/weights/stored_weights.h"

namespace turnout {

enum class WeightForm : std::uint8_t { checkpoint, exported };

/// In a run's folder, beside its adapter and checkpoints: one line, with where their base is.
constexpr const char* kBaseFolderFile = "base_folder";

/// What the `model` setting names: a preset, a config.json, or a Hugging Face folder or id, which
/// may be an adapter's. source.cpp opens and loads it, and source_writing.cpp writes it.
struct ModelSource {
  HfConfig config;
  TokenizerFiles tokenizer{};
  std::optional<StoredWeights> weights{};  // Absent for a random start.
  bool is_preset = false;
  bool is_trained = false;  // It is a folder, though its weights may not have been opened.
  bool adds_bias = false;   // The router has a balancing bias that the weights do not.
  FileStyle style{};
  BaseModel base{};  // Where `weights` are from. Its fingerprint is set by `identify_base`.
  std::optional<StoredAdapter> adapter{};
  std::string signature = config.signature();  // Taken before a run changes the config.
  std::vector<std::string> unused_tensors{};   // A result copies these from `weights` unchanged.
  std::string adopted_tokenizer{};  // The fingerprint of what the `tokenizer` setting names.

  /// `shape` is for a preset.
  static ModelSource open(const std::string& name, ModelPart part = ModelPart::weights,
                          const PresetShape& shape = {});
  static ModelSource open_folder(const Path& folder, ModelPart part = ModelPart::weights);

  /// Lays an adapter over the weights, in place of any other. Refuses one for other weights.
  void set_adapter(StoredAdapter stored);
  /// Whether the adapter lies in the same folder as the weights.
  bool weights_hold_adapter() const;
  /// Replaces `config` with the one that `resolve` derived from it.
  void set_config(HfConfig resolved);
  /// The layers of multi-token prediction that the weights have.
  Index stored_mtp_depth() const;
  /// Refuses weights or an adapter that do not fit the config, or each other. Whatever uses their
  /// values calls this first. Returns the names of the tensors that `parameters` do not use.
  std::vector<std::string> check(const Parameters& parameters) const;
  /// Fills this rank's masters from the files, and what they lack as at a random start. `context`
  /// is the run's, and `host` is on the CPU.
  void fill_masters(Context& context, Context& host, Parameters& parameters,
                    std::uint64_t seed) const;
  /// By parameter, how the matrices that are published in a low-bit format lie in it. It goes by
  /// the files if they are open, and else by the config.
  std::map<std::string, QuantLayout> published_layouts() const;
  /// Whether `weights` have the parameter's values.
  bool stores(const Parameter& parameter) const;

  /// Sets `base.fingerprint`. It reads all the weights, unless the cache remembers their hashes.
  void identify_base();
  /// Changes when the architecture, the weights or the adapter do. It reads as much.
  std::string fingerprint() const;
  bool has_lora() const { return config.spec.finetune.lora_rank > 0; }

  /// Call it after loading. It closes the files, unless a result needs what only they hold (unused
  /// tensors, and frozen weights that were rounded in memory), or they are mapped.
  void close_unneeded_files(const Parameters& parameters);
  /// Reads those tensors from a checkpoint that was just written, so that the earlier files may go.
  void copy_from(const Path& checkpoint);
  /// Refuses an adapter's base that is no longer what it was.
  void reopen_base();
  /// The type of a result's tensors, unless the user chooses one.
  StoredType result_type(bool is_adapter) const;
  /// Writes config.json and the tokenizer.
  void write_description(const Path& folder, StoredType type) const;
  /// The tensors that `write` takes. They borrow this and the parameters.
  std::vector<StoredTensor> tensors_to_write(const Parameters& parameters, StoredType type,
                                             WeightForm form) const;
  /// Collective. Fills `folder` so that transformers loads it, unless it would route differently;
  /// or with LoRA, so that PEFT does. Rank 0 writes the files that the result does not list.
  Writers write(Communicator& comm, const Path& folder, const Parameters& parameters,
                const std::vector<StoredTensor>& tensors, StoredType type, WeightForm form) const;

 private:
  /// The part of `check` that reads only the files' headers.
  std::vector<std::string> check_entries(const Parameters& parameters) const;
  void copy_token_rows(const Parameter& rows, Index rank) const;
};

/// A checkpoint's tensors are as in memory, so this file keeps the style of the run's source.
constexpr const char* kStyleFile = "turnout_style.json";
/// In a run's result: what the run wrote there.
constexpr const char* kResultNote = "turnout.json";

}  // namespace turnout
