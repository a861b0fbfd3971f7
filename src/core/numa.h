#pragma once

#include <bitset>
#include <span>
#include <string>
#include <vector>

#include "core/topology.h"

// Places threads and memory on NUMA nodes, always within the calling thread's affinity mask.
// OpenMP's binding variables turn the first off, and a memory policy, as from numactl, the second.
// Placement changes only speed, so a call that the system refuses is no error.

namespace turnout {

/// From now on, asks the OpenMP runtime of `library` about places. A question would start our own
/// beside it, which LLVM's may refuse by aborting.
void query_openmp_of(const char* library);

/// Whether OMP_NUM_THREADS is set. Refuses a value that is no count, from which LLVM's OpenMP would
/// take an arbitrary number of threads, so it must come before any call of OpenMP.
bool is_thread_count_given();

/// The CPUs of OpenMP's places if the user has chosen any, or else those of this thread's mask.
CpuSet usable_cpus();
/// The number of threads that gives each usable core one, and leaves no place of OpenMP's empty.
/// SMT siblings share their core's multipliers and caches, which one thread's GEMM already fills.
int usable_cores();

/// An affinity mask as Linux takes it, for as many CPUs as it can be built for.
using CpuMask = std::bitset<8192>;

/// Keeps this thread on some CPUs while it lives. Threads that it starts meanwhile inherit them.
class CpuBinding {
 public:
  explicit CpuBinding(const CpuSet& cpus);
  CpuBinding(const CpuBinding&) = delete;
  CpuBinding& operator=(const CpuBinding&) = delete;
  ~CpuBinding();

  /// Lifts this thread's binding, if it has one, to start a process that works for all the ranks.
  static CpuBinding lifted();

 private:
  explicit CpuBinding(const CpuMask& mask);

  CpuMask before_;
  const CpuBinding* outer_;
};

/// Where the workers of a team run. Each keeps to a node, within which Linux gives it an idle core.
class TeamBinding {
 public:
  /// For a team that this thread is about to start. It holds until this thread's next call.
  static const TeamBinding& of_caller(int workers);

  /// Moves this thread to its node, if it is not there yet. Worker 0, the caller, is left free, so
  /// that the threads and processes that it starts inherit its whole mask.
  void join(int worker) const;

 private:
  CpuMask caller_;
  std::vector<CpuMask> workers_;
  Index serial_ = 0;  // Tells a worker that it has already joined this very binding.
};

/// Deals pages that are not yet written to the usable CPUs' nodes in turn, since any worker may
/// take any task. With one node it does nothing, and Linux takes that node's memory first. Either
/// way a full node overflows into the others. A huge page is dealt whole.
void interleave_pages(std::span<std::byte> pages);

/// The same for the pages of files that this thread reads while it lives. The page cache follows
/// the policy of the reading thread, and not of the mapping; pages already in it stay where they
/// are.
class InterleavedReads {
 public:
  InterleavedReads();
  InterleavedReads(const InterleavedReads&) = delete;
  InterleavedReads& operator=(const InterleavedReads&) = delete;
  ~InterleavedReads();

 private:
  bool is_in_force_;
};

/// For `turnout info`: the usable cores and nodes, and what is done with a team and its memory.
std::string describe_cores();
std::string describe_placement(int workers);

}  // namespace turnout
