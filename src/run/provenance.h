#pragma once

#include "hf/model_card.h"
#include "hf/source.h"

// What a model card says of a run.

namespace turnout {

/// The key under which a result's note keeps it, for `export`.
constexpr const char* kProvenanceKey = "provenance";

/// Of `source` at that step, by the run.json in `folder`, which is the run's or a checkpoint's.
Provenance provenance_in_run(const Path& folder, const ModelSource& source, Index step);
/// Of a result, a checkpoint, or a model from elsewhere.
Provenance provenance_of(const ModelSource& source);

}  // namespace turnout
