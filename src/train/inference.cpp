#include "train/inference.h"

#include "comm/collectives.h"
#include "core/error.h"
#include "train/checkpoints.h"
#include "train/exported_model.h"

namespace turnout {
namespace {

// Nothing for a run that was killed, or is still going: its checkpoints are newer than its model.
std::optional<Path> exported_folder(const Path& path) {
  namespace fs = std::filesystem;
  require(fs::is_directory(path),
          "model: '{}' is not a folder of trained weights; give a Hugging Face folder or a run's",
          path.string());
  if (!fs::exists(path / RunRecord::kFile) || fs::exists(path / "state.json")) return path;
  if (Checkpoints(path / "checkpoints").last_step() > exported_step(path / "model"))
    return std::nullopt;
  require(fs::exists(path / "model"), "{}: the run has saved nothing yet; wait for a checkpoint",
          path.string());
  return path / "model";
}

}  // namespace

Path trained_model_folder(const Path& path, Communicator& comm) {
  const auto folder =
      made_together(comm, "finding the model", [&] { return exported_folder(path); });
  return folder ? *folder : Checkpoint::find(path, [](std::string_view) {}, comm).folder;
}

std::unique_ptr<Engine> load_engine(const ModelSource& source, const Options& options,
                                    Purpose purpose, Communicator& comm) {
  const Resources resources = Resources::of(options, comm);
  auto engine = made_together(comm, "loading", [&] {
    const auto plan = plan_run(options, source.config, purpose, resources);
    const std::string misfit = explain_misfit(*plan, options, resources);
    require(misfit.empty(), "{}", misfit);
    auto made = RunPlan::make_engine(plan, comm, resources.memory_limit);
    source.fill_masters(made->context(), made->parameters(), 0);
    return made;
  });
  engine->adopt_masters();
  return engine;
}

}  // namespace turnout
