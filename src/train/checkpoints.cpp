#include "train/checkpoints.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "io/atomic.h"
#include "io/checksum.h"
#include "io/format_version.h"
#include "io/json.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

constexpr int kCheckpointVersion = 1;
constexpr const char* kStateFile = "state.json";
constexpr const char* kMomentsFile = "optimizer.safetensors";
constexpr const char* kCountsKey = "route_counts";
constexpr std::string_view kPrefix = "step-";

// Covers everything in the state but itself.
std::string checksum_of(Json state) {
  state.erase("checksum");
  return Checksum().add(state.dump()).hex();
}

Checkpoint verified(const Path& folder) {
  const Json state = read_json_object(folder / kStateFile);
  check_format_version(state, kCheckpointVersion, folder / kStateFile);
  const auto check = [&](bool intact, const std::string& name) {
    require(intact, "{}: it does not match its checksum; restore it from a copy",
            (folder / name).string());
  };
  check(state.value("checksum", Json()) == checksum_of(state), kStateFile);
  for (const auto& [name, checksum] : state.at("files").items()) {
    check(checksum == Checksum().add_file(folder / name).hex(), name);
  }
  return {folder,
          {state.at("step"), state.at("lr_decay")},
          state.value(kCountsKey, std::vector<Index>())};
}

}  // namespace

Checkpoint Checkpoint::find(const Path& path, const Notify& notify) {
  if (fs::exists(path / kStateFile)) return verified(path);
  const Path folder = fs::exists(path / "checkpoints") ? path / "checkpoints" : path;
  if (const auto found = Checkpoints(folder).latest(notify)) return *found;
  refuse(
      "from: {} holds no checkpoint; give a run's folder, or use model for a Hugging Face folder",
      path.string());
}

void Checkpoint::load_into(const Engine& engine) const {
  const SafetensorsReader file(folder / kMomentsFile);
  for (const NamedTensor& moment : engine.optimizer().moments())
    file.read(moment.name, moment.tensor);
  require(route_counts.empty() || std::ssize(route_counts) == engine.route_counts().elements(),
          "{}: its {} do not fit the model; restore it", (folder / kStateFile).string(),
          kCountsKey);
  std::ranges::copy(route_counts, engine.route_counts().data<Index>());
}

std::map<Index, Path> Checkpoints::list() const {
  std::map<Index, Path> found;
  if (!fs::is_directory(folder_)) return found;
  for (const auto& entry : fs::directory_iterator(folder_)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kPrefix)) continue;
    Index step = 0;
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + kPrefix.size(), end, step);
    if (parsed.ec == std::errc() && parsed.ptr == end) found[step] = entry.path();
  }
  return found;
}

Index Checkpoints::last_step() const {
  const auto all = list();
  return all.empty() ? 0 : all.rbegin()->first;
}

Path Checkpoints::folder_of(Index step) const {
  return folder_ / fmt::format("{}{:08}", kPrefix, step);
}

std::optional<Checkpoint> Checkpoints::latest(const Notify& notify) const {
  std::vector<std::string> damage;
  for (auto all = list(); !all.empty(); all.erase(std::prev(all.end()))) {
    try {
      Checkpoint checkpoint = verified(all.rbegin()->second);
      for (const std::string& cause : damage) {
        notify(fmt::format("warning: going back to step {}, past a damaged checkpoint: {}",
                           checkpoint.position.step, cause));
      }
      return checkpoint;
    } catch (const NewerFormat&) {
      throw;
    } catch (const InputError& error) {
      damage.emplace_back(error.what());
    }
  }
  if (!damage.empty()) refuse("no checkpoint is intact: {}", damage.front());
  return std::nullopt;
}

void Checkpoints::set_aside_after(Index step) const {
  for (const auto& [its_step, path] : list()) {
    if (its_step <= step) continue;
    Path aside = folder_ / ("damaged-" + path.filename().string());
    while (fs::exists(aside)) aside += "-again";
    fs::rename(path, aside);
  }
}

void Checkpoints::save(const RunRecord& record, const RunPosition& position,
                       const ModelSource& source, Engine& engine, Index keep) const {
  if (fs::create_directories(folder_)) sync_folder(folder_.parent_path());
  replace_folder(folder_of(position.step), [&](const Path& folder) {
    source.write(folder, engine.parameters(), DType::f32, ExpertLayout::fused);
    write_safetensors(folder / kMomentsFile, engine.optimizer().moments(), DType::f32);
    record.write(folder / RunRecord::kFile);
    Json state = {{kFormatVersionKey, kCheckpointVersion},
                  {"step", position.step},
                  {"lr_decay", position.decay}};
    if (source.config.router.options.training.balance_loss == GateOptions::BalanceLoss::batch) {
      const auto* counts = engine.route_counts().data<Index>();
      state[kCountsKey] = std::vector(counts, counts + engine.route_counts().elements());
    }
    for (const auto& entry : fs::directory_iterator(folder)) {
      state["files"][entry.path().filename()] = Checksum().add_file(entry).hex();
    }
    state["checksum"] = checksum_of(state);
    write_file(folder / kStateFile, format_json(state));
  });
  for (auto all = list(); std::ssize(all) > keep; all.erase(all.begin())) {
    remove_folder(all.begin()->second);
  }
}

}  // namespace turnout
