#pragma once

#include <limits>
#include <optional>

#include "core/log.h"
#include "hf/source.h"
#include "optim/learning_rate.h"
#include "run/divergence.h"
#include "run/early_stopping.h"
#include "run/reference_scores.h"
#include "run/run_record.h"
#include "runtime/engine.h"

// docs/dev/formats.md describes what is stored.

namespace turnout {

/// Where a run stands, beyond its tensors.
struct RunPosition {
  Index step = 0;  // Steps taken.
  RateState rate{};
  std::set<std::string> warned{};  // See LoadMonitor.
  DivergenceDetector divergence{};
  /// The step of the last checkpoint whose weights were good. It is kept until a later one is.
  Index last_good_step = 0;
  EarlyStopping validation{};
};

/// A checkpoint whose files match their checksums. Its folder is also a Hugging Face model.
struct Checkpoint {
  static constexpr const char* kStateFile = "state.json";

  Path folder;
  RunPosition position;
  std::vector<Index> route_counts;  // Empty unless the auxiliary loss or expert copies need them.

  /// Collective. `path` is a run's folder, its checkpoints folder, or one checkpoint. Of several it
  /// takes the latest that is good. For a run's `best` folder, it sets only `folder`.
  static Checkpoint find(const Path& path, const Log& log, Communicator& comm);
  static bool exists(const Path& folder);
  /// The folder that `find` would try first. Nothing is read.
  static Path locate(const Path& path);
  RunRecord record() const { return RunRecord::read(folder / RunRecord::kFile); }
  /// Loads the optimiser's state and the route counts. ModelSource loads the weights.
  void load_into(Engine& engine) const;
};

/// The optimiser's state, as the tensors of a checkpoint.
std::vector<StoredTensor> stored_state_of(const Optimizer& optimizer);

/// What a checkpoint is to hold. Nothing in it changes as training goes on, except the values that
/// its tensors point to.
struct CheckpointContents {
  const RunRecord& record;
  const ModelSource& source;
  const Parameters& parameters;
  const std::optional<ReferenceScores>& reference;
  RunPosition position;
  std::vector<Index> route_counts;  // Empty unless the next step depends on them.
  std::vector<StoredTensor> weights, moments;
};

/// A run's `checkpoints` folder.
class Checkpoints {
 public:
  static constexpr const char* kFolder = "checkpoints";

  explicit Checkpoints(Path folder) : folder_(std::move(folder)) {}

  /// The checkpoints by step, whether they are intact or not.
  std::map<Index, Path> list() const;
  /// Returns 0 if there is no checkpoint.
  Index last_step() const;
  /// The same, leaving out checkpoints that were saved within a loss spike.
  Index last_good_step() const;
  Path folder_of(Index step) const;
  /// Collective. The latest that is intact; damaged ones are reported. Refuses if there are only
  /// damaged ones.
  std::optional<Checkpoint> latest(const Log& log, Communicator& comm,
                                   Index up_to = std::numeric_limits<Index>::max()) const;
  /// Renames those past `step`, so that they are neither used nor lost. `why` starts their names.
  void set_aside_after(Index step, const std::string& why) const;
  /// Collective and atomic. Once the tensors are on the disk it asks for the position's
  /// `last_good_step`, and if that throws on every rank, nothing is left of the checkpoint.
  void save(Communicator& comm, const CheckpointContents& contents,
            FunctionRef<Index()> last_good_step) const;
  /// Removes all but the latest `keep` and that of step `spared`. Files that the user put or
  /// changed in one stay, in a folder of another name.
  void prune(Index keep, Index spared) const;

 private:
  Path folder_;
};

}  // namespace turnout
