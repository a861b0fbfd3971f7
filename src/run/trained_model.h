#pragma once

#include <memory>

#include "hf/source.h"
#include "planner/devices.h"

// Opening a trained model to run it forward. Functions that take `comm` are collective.

namespace turnout {

/// Returns a Hugging Face folder or id as it is, and for a run's folder its latest weights.
Path trained_model_folder(const Path& path, Communicator& comm);
ModelSource open_trained(const Path& folder);

/// Plans the model, and loads its weights. It says which GPU it takes, if any. To generate, it has
/// a cache slot for each of `config.batch` sequences, or fewer if those do not fit.
std::unique_ptr<Engine> load_engine(const ModelSource& source, const PlannerConfig& config,
                                    Communicator& comm, const Log& log);
/// Refuses if the engine's guard has refused tokens.
void require_routing_fitted(Engine& engine);

}  // namespace turnout
