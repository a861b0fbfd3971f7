#pragma once

#include <limits>
#include <optional>

#include "core/notify.h"
#include "hf/source.h"
#include "optim/learning_rate.h"
#include "run/divergence.h"
#include "run/run_record.h"
#include "runtime/engine.h"

// docs/formats.md describes what is stored.

namespace turnout {

/// Where a run stands, beyond its tensors.
struct RunPosition {
  Index step = 0;  // Steps taken.
  RateState rate{};
  std::set<std::string> warned{};  // See LoadMonitor.
  DivergenceDetector watch{};
  /// Of the last checkpoint whose weights were sound. It is kept until there is a later one.
  Index sound_step = 0;
};

/// A checkpoint whose files match their checksums. Its folder is also a Hugging Face model.
struct Checkpoint {
  Path folder;
  RunPosition position;
  std::vector<Index> route_counts;  // Empty unless the balance loss needs them.

  /// Collective. `path` is a run's folder, its checkpoints folder, or one checkpoint. Of several it
  /// takes the latest that is sound.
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
  /// The same, but for those that were saved within a spike.
  Index last_sound_step() const;
  Path folder_of(Index step) const;
  /// Collective. The latest that is intact; damaged ones are reported. Refuses if there are only
  /// damaged ones.
  std::optional<Checkpoint> latest(const Notify& notify, Communicator& comm,
                                   Index up_to = std::numeric_limits<Index>::max()) const;
  /// Renames those past `step`, so that they are neither used nor lost. `why` starts their names.
  void set_aside_after(Index step, const std::string& why) const;
  /// Collective and atomic.
  void save(const RunRecord& record, const RunPosition& position, const ModelSource& source,
            Engine& engine) const;
  /// Removes all but the latest `keep` and that of step `spared`. Files that the user put or
  /// changed in one stay, in a folder of another name.
  void prune(Index keep, Index spared) const;

 private:
  Path folder_;
};

}  // namespace turnout
