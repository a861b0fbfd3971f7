#include "run/checkpoints.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "io/atomic.h"
#include "io/checksum.h"
#include "io/format_version.h"
#include "io/json.h"
#include "run/replace_folder.h"
#include "run/results.h"

namespace turnout {
namespace {

namespace fs = std::filesystem;

constexpr int kCheckpointVersion = 2;
constexpr const char* kStateFile = Checkpoint::kStateFile;
constexpr std::string_view kMomentsStem = "optimizer";
constexpr const char* kCountsKey = "route_counts";
constexpr const char* kWarnedKey = "warned";
constexpr const char* kValidationKey = "validation";
constexpr std::string_view kPrefix = "step-";

// A checkpoint of an earlier release has no such key, and owes no validation.
EarlyStopping validation_in(const Json& state) {
  if (!state.contains(kValidationKey)) return {.last_step = state.at("step")};
  const Json& stored = state[kValidationKey];
  return {stored.at("last_step"), stored.at("best_step"), stored.at("best_loss"),
          stored.at("since_best")};
}

// The checksum covers all of state.json but its own key.
std::string checksum_of(Json state) {
  state.erase("checksum");
  return Checksum().add(state.dump()).hex();
}

Checkpoint verified_share(const Path& folder, const Communicator& comm) {
  const Path state_file = folder / kStateFile;
  const Json state = read_json_object(state_file);
  try {
    check_format_version(state, kCheckpointVersion, state_file);
  } catch (const NewerFormat& error) {
    // A later format may have another checksum, so this cannot be told from damage.
    throw NewerFormat(fmt::format("{}. If no later one wrote it, it is damaged: move {} away",
                                  error.what(), folder.string()));
  }
  const auto check = [&](bool intact, const std::string& name) {
    require(intact, "{}: it does not match its checksum; restore it from a copy",
            (folder / name).string());
  };
  check(state.value("checksum", Json()) == checksum_of(state), kStateFile);
  const auto is_count = [](const Json& value) {
    return is_integer_within(value, 0, Index{1} << 62);
  };
  require(state.value("files", Json()).is_object() && is_count(state.value("step", Json())) &&
              std::ranges::all_of(state.value(kCountsKey, Json::array()), is_count),
          "{}: its files, step or {} are damaged; restore it from a copy", state_file.string(),
          kCountsKey);
  try {
    for (Index i = 0; const auto& [name, checksum] : state.at("files").items()) {
      require(is_file_name(name), "{}: it names a file outside its folder; restore it",
              state_file.string());
      if (i++ % comm.ranks() != comm.rank()) continue;
      check(checksum == Checksum().add_file(folder / name).hex(), name);
    }
    const Index step = state.at("step");
    const RunPosition position{step,
                               {state.value("lr_restart", Index{0}), state.at("lr_decay")},
                               state.value(kWarnedKey, std::set<std::string>()),
                               DivergenceDetector::from_json(state.value("watch", Json::object())),
                               state.value("sound_step", step),
                               validation_in(state)};
    const auto is_taken = [&](Index other) { return other >= 0 && other <= step; };
    require(step > 0 && position.rate.decay >= 0 && position.rate.decay <= 1 &&
                std::ranges::all_of(
                    std::array{position.rate.restart, position.last_good_step,
                               position.divergence.stable_step, position.divergence.raised_steps,
                               position.divergence.spike_steps, position.divergence.blowup_steps,
                               position.validation.best_step, position.validation.since_best},
                    is_taken),
            "{}: a step or lr_decay is out of range; restore it", state_file.string());
    return {folder, position, state.value(kCountsKey, std::vector<Index>())};
  } catch (const Json::exception& error) {
    refuse("{}: it is damaged ({}); restore it from a copy", state_file.string(), error.what());
  }
}

// Only an InputError means damage. A file that cannot be read now may be whole.
Checkpoint verified(const Path& folder, Communicator& comm) {
  return collectively(comm, "checking a checkpoint", [&] {
    Checkpoint checkpoint;
    try {
      retrying_reads([&] { checkpoint = verified_share(folder, comm); });
    } catch (const ReadFailure& error) {
      throw std::runtime_error(error.what());
    }
    return checkpoint;
  });
}

// A checkpoint's entries that the run did not write, or that have been changed since.
std::vector<Path> users_entries(const Path& checkpoint) {
  std::error_code unreadable;
  const auto saved_at = fs::last_write_time(checkpoint / kStateFile, unreadable);
  if (unreadable || fs::is_symlink(checkpoint)) return {};
  const Json state =
      Json::parse(read_file(checkpoint / kStateFile, kListingLimits.bytes), {}, false);
  const Json listed = state.contains("files") ? state["files"] : Json::object();
  std::vector<Path> theirs;
  for (const auto& entry : fs::directory_iterator(checkpoint)) {
    const std::string name = entry.path().filename();
    const bool is_newer = fs::last_write_time(entry, unreadable) > saved_at;
    const bool is_ours = listed.contains(name)
                             ? !is_newer || listed[name] == Checksum().add_file(entry).hex()
                             : name == kStateFile || (name == kNamedTemplatesFolder && !is_newer);
    if (!is_ours) theirs.push_back(entry);
  }
  return theirs;
}

// Tensors were summed as they were written. The other files are rank 0's, and only it gets the
// result.
Json checksums_of(const Path& folder, const Writers& writers, Communicator& comm) {
  Json own = Json::object();
  collectively(comm, "saving", [&] {
    for (const auto& entry : fs::directory_iterator(folder)) {
      const std::string name = entry.path().filename();
      if (entry.is_directory()) continue;
      const auto found = writers.find(name);
      if (found == writers.end()) {
        if (comm.is_rank0()) own[name] = Checksum().add_file(entry).hex();
      } else if (found->second.rank == comm.rank()) {
        own[name] = found->second.checksum;
      }
    }
  });
  Json all;
  for (const std::string& text : gather_to_rank0(comm, own.dump(), "saving"))
    all.update(Json::parse(text));
  return all;
}

}  // namespace

std::vector<StoredTensor> stored_state_of(const Optimizer& optimizer) {
  std::vector<StoredTensor> tensors;
  for (const auto& [name, parameter, owned, codec] : optimizer.state()) {
    tensors.push_back({.name = name,
                       .shape = parameter->shape,
                       .parameter = parameter,
                       .owned = owned,
                       .codec = codec});
  }
  return tensors;
}

bool Checkpoint::exists(const Path& folder) { return fs::exists(folder / kStateFile); }

Path Checkpoint::locate(const Path& path) {
  if (exists(path) || is_best_folder(path)) return path;
  const Path inner = path / Checkpoints::kFolder;
  const Checkpoints all(fs::exists(inner) ? inner : path);
  require(
      all.last_step() > 0,
      "from: {} holds no checkpoint; give a run's folder, or use model for a Hugging Face folder",
      path.string());
  const Index good = all.last_good_step();
  require(all.list().contains(good),
          "{}: its checkpoints are from within a spike of the loss; resume the run, or name one to "
          "use it all the same",
          path.string());
  return all.folder_of(good);
}

Checkpoint Checkpoint::find(const Path& path, const Log& log, Communicator& comm) {
  const Path first = collectively(comm, "finding a checkpoint", [&] { return locate(path); });
  if (first == path) return exists(path) ? verified(path, comm) : Checkpoint{path, {}, {}};
  const Checkpoints all(first.parent_path());
  const Index good =
      collectively(comm, "finding a checkpoint", [&] { return all.last_good_step(); });
  return all.latest(log, comm, good).value();
}

void Checkpoint::load_into(Engine& engine) const {
  const TensorFiles files(folder, kMomentsStem);
  std::vector<StoredTensor> moments = stored_state_of(engine.optimizer());
  std::ranges::reverse(moments);  // A quantised first moment is relative to the second.
  files.read(engine.host_context(), moments, engine.comm().rank());
  require(route_counts.empty() || route_counts.size() == engine.route_counts().size(),
          "{}: its {} do not fit the model; restore it", (folder / kStateFile).string(),
          kCountsKey);
  if (!route_counts.empty()) engine.set_route_counts(route_counts);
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

// A damaged state is for `latest` to report.
Index Checkpoints::last_good_step() const {
  const Index last = last_step();
  if (!Checkpoint::exists(folder_of(last))) return last;
  const Json state =
      Json::parse(read_file(folder_of(last) / kStateFile, kListingLimits.bytes), {}, false);
  const bool says = state.contains("sound_step") && is_integer_within(state["sound_step"], 0, last);
  return says ? state["sound_step"].get<Index>() : last;
}

Path Checkpoints::folder_of(Index step) const {
  return folder_ / fmt::format("{}{:08}", kPrefix, step);
}

std::optional<Checkpoint> Checkpoints::latest(const Log& log, Communicator& comm,
                                              Index up_to) const {
  std::vector<std::string> damage;
  for (auto all = list(); !all.empty(); all.erase(std::prev(all.end()))) {
    try {
      const auto& [step, folder] = *all.rbegin();
      if (step > up_to) continue;
      Checkpoint checkpoint = verified(folder, comm);
      require(checkpoint.position.step == step, "{}: it holds step {}; restore its name",
              folder.string(), checkpoint.position.step);
      for (const std::string& cause : damage) {
        log.warning("going back to step {}, past a damaged checkpoint: {}",
                    checkpoint.position.step, cause);
      }
      return checkpoint;
    } catch (const NewerFormat&) {
      throw;
    } catch (const InputError& error) {
      damage.emplace_back(error.what());
    }
  }
  collectively(comm, "finding a checkpoint", [&] {
    if (!damage.empty()) refuse("no checkpoint is intact: {}", damage.front());
  });
  return std::nullopt;
}

void Checkpoints::set_aside_after(Index step, const std::string& why) const {
  for (const auto& [its_step, path] : list()) {
    if (its_step > step)
      fs::rename(path, unused_name(folder_ / (why + "-" + path.filename().string())));
  }
}

void Checkpoints::save(Communicator& comm, const CheckpointContents& contents,
                       FunctionRef<Index()> last_good_step) const {
  const RunPosition& position = contents.position;
  const ModelSource& source = contents.source;
  replace_folder(comm, folder_of(position.step), [&](const Path& folder) {
    Writers writers = source.write(comm, folder, contents.parameters, contents.weights,
                                   StoredType::f32, WeightForm::checkpoint);
    writers.merge(
        write_tensor_files(comm, folder, kMomentsStem, contents.moments, StoredType::f32));
    on_rank0(comm, "saving", [&] {
      contents.record.write(folder / RunRecord::kFile);
      if (contents.reference) contents.reference->write(folder / ReferenceScores::kFile);
    });
    const Json checksums = checksums_of(folder, writers, comm);
    const Index good_step = last_good_step();
    Json state = {{kFormatVersionKey, kCheckpointVersion},
                  {"step", position.step},
                  {"lr_decay", position.rate.decay},
                  {"lr_restart", position.rate.restart},
                  {"watch", position.divergence.to_json()},
                  {"sound_step", good_step},
                  {"files", checksums}};
    const auto [last_step, best_step, best_loss, since_best] = position.validation;
    state[kValidationKey] = {{"last_step", last_step},
                             {"best_step", best_step},
                             {"best_loss", best_loss},
                             {"since_best", since_best}};
    if (!position.warned.empty()) state[kWarnedKey] = position.warned;
    if (!contents.route_counts.empty()) state[kCountsKey] = contents.route_counts;
    on_rank0(comm, "saving", [&] {
      for (const auto& [name, writer] : writers) expect(state["files"].contains(name));
      state["checksum"] = checksum_of(state);
      write_file(folder / kStateFile, format_json(state));
    });
  });
}

void Checkpoints::prune(Index keep, Index spared) const {
  for (auto all = list(); std::ssize(all) > keep; all.erase(all.begin())) {
    const auto& [step, folder] = *all.begin();
    if (step == spared) continue;
    const Path kept = unused_name(folder_ / ("kept-" + folder.filename().string()));
    for (const Path& entry : users_entries(folder)) {
      fs::create_directory(kept);
      fs::rename(entry, kept / entry.filename());
    }
    remove_folder(folder);
  }
}

}  // namespace turnout
