#pragma once

#include <optional>

#include "core/notify.h"
#include "model/files/source.h"
#include "train/engine/engine.h"
#include "train/run_record.h"

// docs/formats.md describes what is stored.

namespace turnout {

/// Where a run stands, beyond its tensors.
struct RunPosition {
  Index step = 0;                  // Steps taken.
  double decay = 1;                // See learning_rate.
  std::set<std::string> warned{};  // See LoadWatch.
};

/// A checkpoint whose files match their checksums. Its folder is also a Hugging Face model.
struct Checkpoint {
  Path folder;
  RunPosition position;
  std::vector<Index> route_counts;  // Empty unless the balance loss needs them.

  /// Collective. `path` is a run's folder, its checkpoints folder, or one checkpoint.
  static Checkpoint find(const Path& path, const Notify& notify, Communicator& comm);
  static bool exists(const Path& folder);
  /// The folder that `find` would try first. Nothing is read.
  static Path locate(const Path& path);
  RunRecord record() const { return RunRecord::read(folder / RunRecord::kFile); }
  /// All but the weights.
  void load_into(Engine& engine) const;
};

/// What `model` or `from` names, to look at. A checkpoint is not verified.
ModelSource open_start(const Options& options, ModelPart part);

/// A run's `checkpoints` folder.
class Checkpoints {
 public:
  static constexpr const char* kFolder = "checkpoints";

  explicit Checkpoints(Path folder) : folder_(std::move(folder)) {}

  /// By step, whether intact or not.
  std::map<Index, Path> list() const;
  /// Of those; 0 if there is none.
  Index last_step() const;
  Path folder_of(Index step) const;
  /// Collective. The latest that is intact; damaged ones are reported. Refuses if there are only
  /// damaged ones.
  std::optional<Checkpoint> latest(const Notify& notify, Communicator& comm) const;
  /// Renames those past `step`, which are damaged, so that they are neither used nor lost.
  void set_aside_after(Index step) const;
  /// Collective and atomic. Older ones are removed, down to `keep`, only once the new one is on the
  /// disk.
  void save(const RunRecord& record, const RunPosition& position, const ModelSource& source,
            Engine& engine, Index keep) const;

 private:
  Path folder_;
};

}  // namespace turnout
