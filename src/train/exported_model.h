#pragma once

#include "model/files/source.h"

// A run's `model` or `adapter` folder.

namespace turnout {

/// Collective. Replaces the folder, unless it already holds these weights in this type. Files that
/// someone has added to it, such as a model card, are kept.
void export_model(Communicator& comm, const Path& folder, const ModelSource& source,
                  const Parameters& parameters, Index step, DType dtype);

/// The step that the folder was exported at; 0 if it does not say.
Index exported_step(const Path& folder);

}  // namespace turnout
