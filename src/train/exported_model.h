#pragma once

#include "core/notify.h"
#include "model/files/source.h"

// A run's `model` or `adapter` folder.

namespace turnout {

/// Where the folder is, if the user has made it a link.
Path place_of_result(Path folder);

/// Collective. Replaces the folder, unless it already holds these weights in this type. Nothing
/// that someone has added to it or changed in it is lost.
void export_model(Communicator& comm, const Path& result, const ModelSource& source,
                  const Parameters& parameters, Index step, StoredType type, const Notify& notify);

/// The step that the folder was exported at; 0 if it does not say.
Index exported_step(const Path& folder);

}  // namespace turnout
