#pragma once

#include "core/log.h"
#include "hf/source.h"

// A run's `model`, `adapter` or `best` folder.

namespace turnout {

/// Its turnout.json. Empty if that is missing or damaged.
Json result_note(const Path& folder);

/// Where the folder is, if the user has made it a link.
Path place_of_result(Path folder);

/// In a run's folder: the hashes of the weights that it last exported. A result's own note would
/// not tell this run's from another's.
constexpr const char* kExportsFile = ".exports";
constexpr const char* kBestExportsFile = ".exports-best";

/// Whether the note in `result`, which is in a run's folder, was written by that run.
bool is_own_result(const Path& result);

/// Collective. Replaces the folder, unless it already holds these weights in this type. Nothing
/// that someone has added to it or changed in it is lost.
void export_model(Communicator& comm, const Path& result, const ModelSource& source,
                  const Parameters& parameters, Index step, StoredType type, const Log& log,
                  std::optional<double> val_loss);

/// The step that the folder was exported at; 0 if it does not say.
Index exported_step(const Path& folder);
/// The validation loss that its own run exported it with, if any.
std::optional<double> exported_loss(const Path& result);

}  // namespace turnout
