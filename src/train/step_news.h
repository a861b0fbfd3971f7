#pragma once

#include <optional>
#include <vector>

#include "comm/communicator.h"

namespace turnout {

/// All that the ranks tell each other in an ordinary step, beside its losses. A flag is set if it
/// is on any rank.
struct StepNews {
  /// A stop or an error from before this step, which is therefore discarded.
  bool ends_before = false;
  /// One that came during it, and takes effect once it is complete.
  bool ends_after = false;
  bool refused_tokens = false;  // The memory guard has, so the step's results are void.
  bool is_time_to_save = false;
  bool has_write_ended = false;
  /// `count_targets` of the next step. Absent if any rank has no batches for it.
  std::optional<std::vector<double>> next_counts{};
  /// One entry for this rank, and after `share` one for each.
  std::vector<Index> peak_bytes{}, bytes_sent{};

  /// A step's one collective. It shares the news, and sums `totals` over the ranks. `counts` is the
  /// size that `next_counts` would have.
  void share(Communicator& comm, std::vector<double>& totals, std::size_t counts);
};

}  // namespace turnout
