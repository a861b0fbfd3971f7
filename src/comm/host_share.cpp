#include "comm/host_share.h"

#include <algorithm>
#include <climits>
#include <cstdlib>

#include "core/system.h"

namespace turnout {
namespace {

Index ranks_alike(Communicator& comm, const std::string& trait) {
  return std::ranges::count(all_gather_values(comm, trait, "comparing hosts"), trait);
}

}  // namespace

HostShare share_of_host(Communicator& comm, int threads) {
  const Index neighbours = ranks_alike(comm, host_name());
  const Index on_same_cores = ranks_alike(comm, host_name() + " " + allowed_cores());
  const auto memory = static_cast<double>(Index{usable_memory_bytes() / neighbours});
  const bool is_told = std::getenv("OMP_NUM_THREADS") != nullptr;
  // A quota covers all the ranks of a machine, even where each is bound to cores of its own.
  const Index cores = std::min(threads / on_same_cores, within_core_quota(INT_MAX) / neighbours);
  return {is_told ? threads : static_cast<int>(std::max<Index>(cores, 1)),
          static_cast<Index>(std::ranges::min(all_gather_values(comm, memory, "comparing hosts")))};
}

}  // namespace turnout
