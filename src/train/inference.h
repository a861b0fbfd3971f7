#pragma once

#include <memory>

#include "model/source.h"
#include "train/engine.h"

// Opening a trained model to run it forward.

namespace turnout {

/// A Hugging Face folder, or the latest weights in a run's folder.
Path trained_model_folder(const Path& path);

std::unique_ptr<Engine> load_engine(const ModelSource& source, const EngineOptions& options,
                                    Index sequences, Index memory_limit = kUnset);

}  // namespace turnout
