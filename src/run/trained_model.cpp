#include "run/trained_model.h"

#include "comm/collectives.h"
#include "core/error.h"
#include "io/text.h"
#include "planner/descriptions.h"
#include "run/exported_model.h"
#include "run/run_folder.h"

namespace turnout {
namespace {

// Returns nothing for a run that was killed, or is still going: its checkpoints are newer than its
// model.
std::optional<Path> exported_folder(const Path& path) {
  namespace fs = std::filesystem;
  if (is_hub_id(path)) return path;
  require(fs::is_directory(path),
          "model: '{}' is not a folder of trained weights; give a Hugging Face folder or id, or a "
          "run's folder",
          path.string());
  if (!fs::exists(path / RunRecord::kFile) || Checkpoint::exists(path)) return path;
  Path result = path / result_name(fs::exists(path / result_name(true)));
  const Checkpoints all(path / Checkpoints::kFolder);
  if (fs::exists(result) ? all.last_good_step() > exported_step(result) : all.last_step() > 0)
    return std::nullopt;
  require(fs::exists(result), "{}: the run has saved nothing yet; wait for a checkpoint",
          path.string());
  return result;
}

}  // namespace

Path trained_model_folder(const Path& path, Communicator& comm) {
  const auto folder =
      collectively(comm, "finding the model", [&] { return exported_folder(path); });
  return folder ? *folder : Checkpoint::find(path, {}, comm).folder;
}

ModelSource open_trained(const Path& folder) {
  return is_hub_id(folder) ? ModelSource::open(folder) : ModelSource::open_folder(folder);
}

std::unique_ptr<Engine> load_engine(const ModelSource& source, const PlannerConfig& config,
                                    Communicator& comm, const Log& log) {
  // The device decides a reply's rounding, so it is chosen as for one sequence.
  PlannerConfig least = config;
  if (config.purpose == Purpose::generate) least.batch = 1;
  const ModelSpec& spec = source.config.spec;
  PlacedRun placed = place_run(least, spec, Resources::of(config.hardware, comm), comm, log);
  const Resources& resources = placed.resources;
  for (PlannerConfig more = config; more.batch > least.batch; more.batch /= 2) {
    const auto plan = plan_run(more, spec, resources);
    if (!resources.holds(*plan)) continue;
    placed.plan = plan;
    break;
  }
  auto engine = collectively(comm, "loading", [&] {
    const std::string shortfall = explain_out_of_memory(*placed.plan, least, resources);
    require(shortfall.empty(), "{}", shortfall);
    if (resources.gpu) log.info("device: {}", resources.backend->description(resources.threads));
    if (const std::string line = describe_quantization(*placed.plan); !line.empty())
      log.info("{}", line);
    auto made = RunPlan::make_engine(placed.plan, comm, resources.memory_limit);
    source.fill_masters(made->context(), made->host_context(), made->parameters(), 0);
    return made;
  });
  engine->connect(resources.peer_access);
  engine->sync_weights();
  return engine;
}

void require_routing_fitted(Engine& engine) {
  const Index needed = engine.oom_bytes();
  collectively(engine.comm(), "scoring", [&] {
    require(needed == 0,
            "routing needs at least {} on a rank; raise memory_limit, or lower microbatch",
            format_bytes(needed));
  });
}

}  // namespace turnout
