#include "comm/collectives.h"

#include <algorithm>
#include <bit>

#include "core/error.h"

namespace turnout {
namespace {

Tensor as_words(void* data, Index words) { return {data, DType::i64, {words}}; }

void send_to(Communicator& comm, Index peer, const Tensor& data, std::string_view name) {
  comm.run({.name = std::string(name), .sends = {{peer, data}}});
}

void receive_from(Communicator& comm, Index peer, const Tensor& data, std::string_view name) {
  comm.run({.name = std::string(name), .receives = {{peer, data}}});
}

// In a binomial tree, a rank's children are each power of two below this beyond it, and its parent
// is this far before it.
Index reach_of(const Communicator& comm) {
  const Index rank = comm.rank();
  return rank > 0 ? rank & -rank
                  : static_cast<Index>(std::bit_ceil(static_cast<std::size_t>(comm.ranks())));
}

void broadcast(Communicator& comm, const Tensor& data, std::string_view name) {
  const Index reach = reach_of(comm);
  if (!comm.is_rank0()) receive_from(comm, comm.rank() - reach, data, name);
  for (Index step = reach / 2; step > 0; step /= 2) {
    if (comm.rank() + step < comm.ranks()) send_to(comm, comm.rank() + step, data, name);
  }
}

// Texts end to end, each padded to whole words.
struct PackedTexts {
  explicit PackedTexts(const std::vector<double>& sizes) : lengths(sizes.begin(), sizes.end()) {
    for (const Index length : lengths) starts.push_back(starts.back() + ceil_div(length, 8));
  }

  Tensor all() { return as_words(words.data(), std::ssize(words)); }

  std::vector<std::string> texts() const {
    std::vector<std::string> each;
    each.reserve(lengths.size());
    for (std::size_t i = 0; i < lengths.size(); ++i) {
      each.emplace_back(reinterpret_cast<const char*>(words.data() + starts[i]), lengths[i]);
    }
    return each;
  }

  std::vector<Index> lengths, starts{0}, words;
};

// Only rank 0 gets the words.
PackedTexts pack_on_rank0(Communicator& comm, std::string text, std::string_view name) {
  PackedTexts packed(all_gather_values(comm, static_cast<double>(text.size()), name));
  text.resize(round_up(std::ssize(text), 8));
  Exchange exchange{.name = std::string(name),
                    .sends = {{0, as_words(text.data(), std::ssize(text) / 8)}}};
  if (comm.is_rank0()) packed.words.resize(packed.starts.back());
  for (Index rank = 0; comm.is_rank0() && rank < comm.ranks(); ++rank) {
    const Index first = packed.starts[rank];
    exchange.receives.push_back(
        {rank, packed.all().slice(0, first, packed.starts[rank + 1] - first)});
  }
  comm.run(exchange);
  return packed;
}

}  // namespace

void all_reduce_sum(Communicator& comm, std::span<double> values, std::string_view name) {
  const Index reach = reach_of(comm);
  const Tensor own = as_words(values.data(), std::ssize(values));
  std::vector<double> theirs;
  for (Index step = 1; step < reach && comm.rank() + step < comm.ranks(); step *= 2) {
    theirs.resize(values.size());
    receive_from(comm, comm.rank() + step, as_words(theirs.data(), std::ssize(theirs)), name);
    std::ranges::transform(values, theirs, values.begin(), std::plus{});
  }
  if (!comm.is_rank0()) send_to(comm, comm.rank() - reach, own, name);
  broadcast(comm, own, name);
}

bool any_over_ranks(Communicator& comm, bool holds, std::string_view name) {
  double count = holds ? 1 : 0;
  all_reduce_sum(comm, {&count, 1}, name);
  return count > 0;
}

std::vector<double> all_gather_values(Communicator& comm, double value, std::string_view name) {
  std::vector<double> values(comm.ranks());
  values[comm.rank()] = value;
  all_reduce_sum(comm, values, name);
  return values;
}

std::vector<std::string> all_gather_values(Communicator& comm, const std::string& text,
                                           std::string_view name) {
  PackedTexts packed = pack_on_rank0(comm, text, name);
  packed.words.resize(packed.starts.back());
  broadcast(comm, packed.all(), name);
  return packed.texts();
}

std::string text_of_rank0(Communicator& comm, const std::string& text, std::string_view name) {
  return all_gather_values(comm, comm.is_rank0() ? text : "", name).front();
}

std::vector<std::string> gather_to_rank0(Communicator& comm, std::string text,
                                         std::string_view name) {
  const PackedTexts packed = pack_on_rank0(comm, std::move(text), name);
  return comm.is_rank0() ? packed.texts() : std::vector<std::string>();
}

void share_failure_of(Communicator& comm, std::string_view name, FunctionRef<void()> work) {
  constexpr char kBadInput = 'i', kOther = 'o';
  std::exception_ptr own_error;
  std::string report;  // The kind, then the message.
  try {
    work();
  } catch (const std::exception& error) {
    own_error = std::current_exception();
    report = dynamic_cast<const InputError*>(&error) != nullptr ? kBadInput : kOther;
    report += error.what();
  }
  if (!any_over_ranks(comm, own_error != nullptr, name)) return;

  const std::vector<std::string> reports = all_gather_values(comm, report, name);
  const auto first = std::ranges::find_if_not(reports, &std::string::empty);
  const Index rank = first - reports.begin();
  comm.shared_error = (rank == 0 ? "" : fmt::format("rank {}: ", rank)) + first->substr(1);
  if (rank == 0 && report == *first) std::rethrow_exception(own_error);
  if (first->front() == kBadInput) throw InputError(comm.shared_error);
  throw std::runtime_error(comm.shared_error);
}

bool is_shared_failure(const Communicator& comm) {
  try {
    throw;
  } catch (const std::exception& error) {
    return comm.ranks() == 1 || comm.shared_error == error.what();
  } catch (...) {
    return comm.ranks() == 1;
  }
}

void on_rank0(Communicator& comm, std::string_view name, FunctionRef<void()> work) {
  collectively(comm, name, [&] {
    if (comm.is_rank0()) work();
  });
}

}  // namespace turnout
