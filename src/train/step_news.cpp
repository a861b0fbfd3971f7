#include "train/step_news.h"

#include <algorithm>
#include <array>

#include "comm/collectives.h"

namespace turnout {

// The array is: totals, flags, next_counts, and then a place for each rank in each list by rank.
void StepNews::share(Communicator& comm, std::vector<double>& totals, std::size_t counts) {
  bool lacks_counts = !next_counts;
  const std::array flags{&ends_before,     &ends_after,      &refused_tokens,
                         &is_time_to_save, &has_write_ended, &lacks_counts};
  const std::array by_rank{&peak_bytes, &bytes_sent};
  std::vector<double> all = totals;
  for (const bool* flag : flags) all.push_back(*flag ? 1 : 0);
  std::ranges::copy(next_counts.value_or(std::vector<double>(counts)), std::back_inserter(all));
  for (const std::vector<Index>* list : by_rank) {
    for (Index rank = 0; rank < comm.ranks(); ++rank)
      all.push_back(rank == comm.rank() ? static_cast<double>(list->front()) : 0);
  }

  all_reduce_sum(comm, all, "summing a step's totals");

  auto next = all.begin();
  const auto take = [&](auto& values, Index count) {
    values.assign(next, next + count);
    next += count;
  };
  take(totals, std::ssize(totals));
  for (bool* flag : flags) *flag = *next++ > 0;
  take(next_counts.emplace(), static_cast<Index>(counts));
  if (lacks_counts) next_counts.reset();
  for (std::vector<Index>* list : by_rank) take(*list, comm.ranks());
}

}  // namespace turnout
