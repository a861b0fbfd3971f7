#pragma once

#include "comm/collectives.h"
#include "core/system.h"
#include "run/snapshot.h"
#include "run/worker.h"
#include "train/step_timer.h"

namespace turnout {

/// Writes a run's checkpoints, one at a time, either at once or while training goes on. In the
/// background, a thread on each rank does all that a blocking save does, through a communicator of
/// its own. Every rank must call the functions that are not const, in the same order.
class Saver {
 public:
  Saver(Run& run, StepTimer& timer);
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  /// A write is left only if this rank failed alone. It is given up.
  ~Saver();

  /// Whether the present step is saved, or being saved.
  bool has_present_step() const { return saved_step_ == run_.position.step; }
  /// Returns once the checkpoint is published.
  void save(bool is_good);

  /// Starts a write in the background. It is published only after `judge`, which like
  /// `release_state` must come before the next update.
  void begin();
  bool awaits_verdict() const { return write_ && !write_->is_judged; }
  /// Says whether the weights are good, or within a spike of the loss.
  void judge(bool is_good);
  /// In place of `judge`: nothing is left of the write.
  void discard();
  /// Returns once the weights and moments may change.
  void release_state();
  /// If so on any rank, `finish` has next to no wait.
  bool has_write_ended() const;
  /// Waits for any write, and throws its error.
  void finish();
  /// For a run that ends with another error.
  void finish_quietly();

  /// After an error the data may be unreadable, so the running loss stands in for a check.
  void save_unchecked();
  /// Runs work that can throw between steps, while the state is consistent, and saves if it does.
  template <class Work>
  std::invoke_result_t<Work> saving_on_failure(const Work& work) {
    try {
      return work();
    } catch (...) {
      if (is_shared_failure(comm_)) save_unchecked();
      throw;
    }
  }

 private:
  struct Write {
    CheckpointContents contents;
    Snapshot snapshot{};
    std::promise<Index> last_good_step{};
    bool is_judged = false, is_released = false;
    std::future<void> outcome{};
    double seconds = 0;  // Without the wait for the verdict.
  };

  void write_in_background(Write& write, const std::shared_future<Index>& last_good_step);
  std::unique_ptr<Write> await_write();
  bool seems_good() const { return run_.position.divergence.raised_steps == 0; }

  Run& run_;
  Communicator& comm_;
  StepTimer& timer_;
  Index saved_step_;
  // For snapshots. It is kept, because copying to fresh pages is several times slower.
  std::optional<PageBlock> room_;
  std::unique_ptr<Communicator> background_;
  std::unique_ptr<Write> write_;
  Worker worker_;
};

}  // namespace turnout
