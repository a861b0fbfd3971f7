#pragma once

#include <optional>
#include <span>

#include "comm/communicator.h"
#include "core/function_ref.h"

// Small blocking collectives over all ranks, for decisions and statistics. `name` is for errors.

namespace turnout {

/// Replaces each value by its sum over the ranks. All get the same bits.
void sum_over_ranks(Communicator& comm, std::span<double> values, std::string_view name);
bool on_any_rank(Communicator& comm, bool holds, std::string_view name);
/// Each rank's, by rank.
std::vector<double> from_every_rank(Communicator& comm, double value, std::string_view name);
std::vector<std::string> from_every_rank(Communicator& comm, const std::string& text,
                                         std::string_view name);
/// Likewise, but only the leading rank gets them.
std::vector<std::string> collect(Communicator& comm, std::string text, std::string_view name);

/// Runs `work`, which must not communicate. If it throws on any rank, all throw the lowest such
/// rank's error, and they stay in step.
void together(Communicator& comm, std::string_view name, FunctionRef<void()> work);

/// Within a handler: whether every rank is handling the same error.
bool is_shared_failure(const Communicator& comm);

/// `together`, for work with a result.
template <class Work>
std::invoke_result_t<Work> made_together(Communicator& comm, std::string_view name,
                                         const Work& work) {
  std::optional<std::invoke_result_t<Work>> result;
  together(comm, name, [&] { result.emplace(work()); });
  return std::move(*result);
}

/// `together`, for work that only the leading rank does.
void on_leader(Communicator& comm, std::string_view name, FunctionRef<void()> work);

}  // namespace turnout
