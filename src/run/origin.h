#pragma once

#include "run/checkpoints.h"

// The model that a run starts from, or resumes with.

namespace turnout {

struct Origin {
  ModelSource source;
  bool began_trained;  // The run did not begin from random weights.
  /// For run.json: of `model` or `from`, and `tokenizer`.
  std::map<std::string, std::string> fingerprints;

  /// For a new run. `start` is the checkpoint that `from` names, if that is set.
  static Origin open(const GivenSettings& given, const std::optional<Checkpoint>& start,
                     const Log& log);
  /// The checkpoint holds the whole model, so what the run began with need not exist any more.
  /// Under LoRA it must, but it may have moved.
  static Origin reopen(const GivenSettings& given, const RunRecord& earlier,
                       const Checkpoint& resumed);
};

/// Among a run's fingerprints: the hub id or the absolute folder that `model` named at its start.
/// The setting itself does not tell them apart from another working directory.
constexpr const char* kStartKey = "start";
void note_start(const GivenSettings& given, const std::optional<RunRecord>& earlier,
                RunRecord& record);

/// Refuses `tokenizer` and `shape`, given with a trained model.
void require_no_random_start(const GivenSettings& given);

/// What `model` or `from` names, only to look at. A checkpoint is not verified.
ModelSource open_start(const GivenSettings& given, ModelPart part);

}  // namespace turnout
