#pragma once

#include "run/inputs.h"
#include "run/reference_scores.h"
#include "run/run_folder.h"
#include "train/losses.h"
#include "train/stops.h"

// Where DPO's reference scores come from. A run's reference is the model that it began with, which
// scores every pair before the first step.

namespace turnout {

/// The key of that model's fingerprint in a run's record.
constexpr const char* kReferenceKey = "reference";
constexpr const char* kReferenceTask = "scoring the reference";

/// The scores of the checkpoint that a run resumes from. Before its first, they are those that an
/// earlier attempt at the same run got through, if any.
ReferenceScores stored_reference(const RunFolder& folder, const RunRecord& record);

/// Collective. Adds the engine's scores of the sequences that `scores` has not reached. Returns
/// whether it has them all now.
bool score_reference(Engine& engine, const Scoring& scoring, ReferenceScores& scores);

/// Collective. Before a DPO run's first step, scores what its reference lacks. Returns false after
/// a stop, which keeps the scores so far for the next attempt. So does a kill, but for the last ten
/// minutes'.
bool complete_reference(Run& run, Stops& stops);

/// Collective. For `eval`, the scores of the model in `folder`'s reference: what its DPO run began
/// with, or else an adapter's base. That is loaded only if the run has not scored these pairs, and
/// is gone on return. A model that has no reference gets no scores.
ReferenceScores reference_of_model(const Path& folder, const ModelSource& model,
                                   const GivenSettings& given, const Inputs& inputs,
                                   Communicator& comm, const Log& log);

}  // namespace turnout
