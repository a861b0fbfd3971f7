#pragma once

#include "run/worker.h"
#include "train/losses.h"
#include "train/run.h"

namespace turnout {

/// Reads each step's batches while the step before it computes.
class BatchReader {
 public:
  BatchReader(const Run& run, const Objective& objective) : run_(run), objective_(objective) {}

  /// Returns the batches of the run's next step, which last until the next call, and starts reading
  /// those of the step after. It is collective only if `set_counts_ahead` has not been called since
  /// the last call, and then any rank's error in reading these batches is thrown on all.
  StepBatches take();
  /// Waits for the batches that are being read, and returns `count_targets` of them. Returns
  /// nothing if reading them failed, or there are none. The data is not in use after it.
  std::optional<std::vector<double>> count_ahead();
  /// Takes the sum of that over the ranks.
  void set_counts_ahead(std::vector<double> counts) { counts_ahead_ = std::move(counts); }

 private:
  using Batches = std::shared_future<std::vector<TokenBatch>>;

  Batches reading(Index step) const;

  const Run& run_;
  const Objective& objective_;
  Batches present_, ahead_;
  std::vector<double> counts_ahead_;
  Worker worker_;
};

}  // namespace turnout
