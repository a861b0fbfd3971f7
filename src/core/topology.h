#pragma once

#include <vector>

#include "core/integers.h"

// Which CPUs a rank or a worker thread should run on. core/numa.h asks the system, and tells it.

namespace turnout {

/// A hardware thread. Those of one core (SMT siblings) have the same `core`, and no others do.
struct Cpu {
  int node, core, id;

  auto operator<=>(const Cpu&) const = default;
};

class CpuSet {
 public:
  explicit CpuSet(std::vector<Cpu> cpus);

  /// Both are in ascending order.
  std::vector<int> ids() const;
  std::vector<int> nodes() const;
  int core_count() const { return static_cast<int>(cores_.size()); }

  /// The part for one of `ranks` that share this set: an equal run of whole cores, taken node by
  /// node. Where that could be a single core, which the rank's background threads would have to
  /// share, it is that core's whole node.
  CpuSet for_rank(Index rank, Index ranks) const;

  /// The node for one of a team's `workers`, which are dealt to nodes in proportion to their cores.
  /// A small team that cannot be dealt evenly gets the whole set: several such runs on one host
  /// would all crowd the same nodes.
  CpuSet for_worker(int worker, int workers) const;

 private:
  CpuSet node_of_core(Index core) const;

  std::vector<Cpu> cpus_;     // By node, and then by core.
  std::vector<Index> cores_;  // Where each core starts in `cpus_`.
};

}  // namespace turnout
