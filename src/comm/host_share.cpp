#include "comm/host_share.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <climits>

#include "core/numa.h"
#include "core/system.h"

namespace turnout {
namespace {

struct RanksAlike {
  Index before, count;  // Those of lower rank, and all, with this one.
};

RanksAlike ranks_alike(Communicator& comm, const std::string& trait) {
  const std::vector<std::string> all = all_gather_values(comm, trait, "comparing hosts");
  return {std::count(all.begin(), all.begin() + comm.rank(), trait),
          std::ranges::count(all, trait)};
}

RanksAlike ranks_on(Communicator& comm, const CpuSet& cpus) {
  return ranks_alike(comm, fmt::format("{} {}", host_name(), fmt::join(cpus.ids(), ",")));
}

}  // namespace

HostShare share_of_host(Communicator& comm, int threads) {
  const Index neighbours = ranks_alike(comm, host_name()).count;
  const Index on_same_cores = ranks_on(comm, usable_cpus()).count;
  const auto memory = static_cast<double>(Index{usable_memory_bytes() / neighbours});
  const bool is_told = is_thread_count_given();
  // PyTorch counted its threads before this rank was bound to a part of the machine.
  const Index wanted = neighbours > 1 ? std::min(threads, usable_cores()) : threads;
  // A quota covers all the ranks of a machine, even where each is bound to cores of its own.
  const Index cores = std::min(wanted / on_same_cores, within_core_quota(INT_MAX) / neighbours);
  return {is_told ? threads : static_cast<int>(std::max<Index>(cores, 1)),
          static_cast<Index>(std::ranges::min(all_gather_values(comm, memory, "comparing hosts")))};
}

CpuSet cpus_of_rank(Communicator& comm) {
  const CpuSet cpus = usable_cpus();
  const RanksAlike sharing = ranks_on(comm, cpus);
  return cpus.for_rank(sharing.before, sharing.count);
}

}  // namespace turnout
