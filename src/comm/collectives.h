#pragma once

#include <optional>
#include <span>

#include "comm/communicator.h"
#include "core/function_ref.h"

// Small blocking collectives over all ranks, for decisions and statistics. `name` is for errors.

namespace turnout {

/// Replaces each value by its sum over the ranks. All get the same bits.
void all_reduce_sum(Communicator& comm, std::span<double> values, std::string_view name);
bool any_over_ranks(Communicator& comm, bool holds, std::string_view name);
/// Every rank's value, indexed by rank.
std::vector<double> all_gather_values(Communicator& comm, double value, std::string_view name);
std::vector<std::string> all_gather_values(Communicator& comm, const std::string& text,
                                           std::string_view name);
/// Rank 0's text, on every rank.
std::string text_of_rank0(Communicator& comm, const std::string& text, std::string_view name);
/// Every rank's text on rank 0, and nothing on the others.
std::vector<std::string> gather_to_rank0(Communicator& comm, std::string text,
                                         std::string_view name);

/// Runs `work`, which must not communicate. If it throws on any rank, all throw the lowest such
/// rank's error, and they stay in step.
void share_failure_of(Communicator& comm, std::string_view name, FunctionRef<void()> work);
/// Within a handler: whether every rank is handling the same error.
bool is_shared_failure(const Communicator& comm);

/// Returns this rank's result of `work`, once it has succeeded on every rank.
template <class Work>
std::invoke_result_t<Work> collectively(Communicator& comm, std::string_view name,
                                        const Work& work) {
  if constexpr (std::is_void_v<std::invoke_result_t<Work>>) {
    share_failure_of(comm, name, work);
  } else {
    std::optional<std::invoke_result_t<Work>> result;
    share_failure_of(comm, name, [&] { result.emplace(work()); });
    return std::move(*result);
  }
}

/// `collectively`, for work that only rank 0 does.
void on_rank0(Communicator& comm, std::string_view name, FunctionRef<void()> work);

}  // namespace turnout
