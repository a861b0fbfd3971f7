#pragma once

#include <memory>

#include "hf/source.h"
#include "planner/devices.h"

// Opening a trained model to run it forward. Functions that take `comm` are collective.

namespace turnout {

/// A Hugging Face folder or id, or the latest weights in a run's folder.
Path trained_model_folder(const Path& path, Communicator& comm);
ModelSource open_trained(const Path& folder);

/// For passes of `microbatch` sequences of `seq_len`. It says which GPU it takes, if any.
std::unique_ptr<Engine> load_engine(const ModelSource& source, const Options& options,
                                    Purpose purpose, Communicator& comm, const Notify& notify);

}  // namespace turnout
