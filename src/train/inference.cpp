#include "train/inference.h"

#include "core/error.h"
#include "train/checkpoints.h"
#include "train/exported_model.h"
#include "train/memory_plan.h"

namespace turnout {

Path trained_model_folder(const Path& path) {
  namespace fs = std::filesystem;
  require(fs::is_directory(path),
          "model: '{}' is not a folder of trained weights; give a Hugging Face folder or a run's",
          path.string());
  if (!fs::exists(path / RunRecord::kFile) || fs::exists(path / "state.json")) return path;
  // A run that was killed, or is still going, has checkpoints that are newer than its model.
  const Checkpoints checkpoints(path / "checkpoints");
  if (checkpoints.last_step() > exported_step(path / "model")) {
    return checkpoints.latest([](std::string_view) {}).value().folder;
  }
  require(fs::exists(path / "model"), "{}: the run has saved nothing yet; wait for a checkpoint",
          path.string());
  return path / "model";
}

std::unique_ptr<Engine> load_engine(const ModelSource& source, const EngineOptions& options,
                                    Index sequences, Index memory_limit) {
  const MemoryUse plan = plan_memory(source.config, options, sequences);
  require_fit(plan, memory_limit);
  auto engine = std::make_unique<Engine>(source.config, options, Device::cpu, plan);
  source.load_weights(engine->parameters());
  return engine;
}

}  // namespace turnout
