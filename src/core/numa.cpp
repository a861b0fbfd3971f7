#include "core/numa.h"

#include <fmt/ranges.h>
#include <numa.h>
#include <numaif.h>
#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <ranges>
#include <sstream>
#include <utility>

#include "core/error.h"
#include "core/plural.h"
#include "core/system.h"

namespace turnout {
namespace {

using NodeMask = std::bitset<1024>;
// Linux reads one bit fewer than it is told.
constexpr unsigned long kNodeMaskBits = NodeMask().size() + 1;

struct OpenMpQueries {
  int (*procs)();
  int (*places)();
  int (*place_size)(int place);
  void (*place_ids)(int place, int* ids);
};

const OpenMpQueries own_openmp{omp_get_num_procs, omp_get_num_places, omp_get_place_num_procs,
                               omp_get_place_proc_ids};
std::atomic<const OpenMpQueries*> openmp = &own_openmp;

// A job script that passes on an unset variable leaves this one empty, which should mean unset.
constexpr const char* kThreadCount = "OMP_NUM_THREADS";
[[gnu::constructor]] void unset_empty_thread_count() {
  if (const char* value = std::getenv(kThreadCount); value != nullptr && *value == 0)
    unsetenv(kThreadCount);
}

thread_local const CpuBinding* innermost_binding = nullptr;

// The variable by which the user has told OpenMP how to bind threads, or not to. Null if none.
const char* binding_variable() {
  for (const char* name : {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}) {
    if (const char* value = std::getenv(name); value != nullptr && *value != 0) return name;
  }
  return nullptr;
}

const OpenMpQueries& checked_openmp() {
  is_thread_count_given();
  return *openmp;
}

int chosen_places() { return binding_variable() != nullptr ? checked_openmp().places() : 0; }

template <class Mask>
Mask mask_of(const std::vector<int>& members) {
  Mask mask;
  for (const int member : members) mask.set(member);
  return mask;
}

template <class Mask>
std::vector<int> members_of(const Mask& mask) {
  std::vector<int> members;
  for (int member = 0; member < std::ssize(mask); ++member) {
    if (mask[member]) members.push_back(member);
  }
  return members;
}

CpuMask thread_mask() {
  CpuMask mask;
  sched_getaffinity(0, sizeof mask, reinterpret_cast<cpu_set_t*>(&mask));
  return mask;
}

void set_thread_mask(const CpuMask& mask) {
  sched_setaffinity(0, sizeof mask, reinterpret_cast<const cpu_set_t*>(&mask));
}

// libnuma knows nothing of cores. A core is named after its first sibling.
Cpu read_cpu(int id) {
  std::ifstream siblings(
      fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", id));
  int first = 0;
  return {
      .node = std::max(numa_node_of_cpu(id), 0), .core = siblings >> first ? first : id, .id = id};
}

CpuSet cpus_in(const CpuMask& mask) {
  static std::mutex mutex;
  static std::map<int, Cpu> known;
  const std::scoped_lock lock(mutex);
  std::vector<Cpu> cpus;
  for (const int id : members_of(mask)) {
    if (!known.contains(id)) known[id] = read_cpu(id);
    cpus.push_back(known[id]);
  }
  return CpuSet(std::move(cpus));
}

unsigned long* words_of(NodeMask& mask) { return reinterpret_cast<unsigned long*>(&mask); }

// Nothing if the system refuses NUMA's calls, as a container's default seccomp profile may.
std::optional<int> thread_policy() {
  int policy = MPOL_DEFAULT;
  return get_mempolicy(&policy, nullptr, 0, nullptr, 0) == 0 ? std::optional(policy) : std::nullopt;
}

// Empty if memory is to be left alone. A node may have no memory, or none that the cpuset allows.
NodeMask nodes_to_interleave() {
  if (thread_policy() != MPOL_DEFAULT) return {};
  NodeMask nodes;
  get_mempolicy(nullptr, words_of(nodes), kNodeMaskBits, nullptr, MPOL_F_MEMS_ALLOWED);
  nodes &= mask_of<NodeMask>(usable_cpus().nodes());
  return nodes.count() > 1 ? nodes : NodeMask();
}

std::string describe_nodes(const std::vector<int>& nodes) {
  return fmt::format("node{} {}", nodes.size() > 1 ? "s" : "", fmt::join(nodes, ", "));
}

std::string describe_threads(int workers) {
  if (const char* name = binding_variable()) return fmt::format("threads follow {}", name);
  const CpuSet cpus = usable_cpus();
  return cpus.for_worker(0, workers).nodes() == cpus.nodes() ? "threads may use any of these cores"
                                                             : "each thread keeps to one node";
}

std::string describe_memory() {
  if (const NodeMask nodes = nodes_to_interleave(); nodes.any())
    return "memory is interleaved over " + describe_nodes(members_of(nodes));
  const std::optional<int> policy = thread_policy();
  if (!policy) return "the system allows no memory policy";
  return policy == MPOL_DEFAULT ? "memory is local" : "memory follows the policy that was set";
}

}  // namespace

void query_openmp_of(const char* library) {
  const auto find = [&]<class Call>(Call& call, const char* name) {
    call = reinterpret_cast<Call>(find_loaded_symbol(library, name));
    return call != nullptr;
  };
  OpenMpQueries found{};
  if (find(found.procs, "omp_get_num_procs") && find(found.places, "omp_get_num_places") &&
      find(found.place_size, "omp_get_place_num_procs") &&
      find(found.place_ids, "omp_get_place_proc_ids")) {
    static const OpenMpQueries shared = found;
    openmp = &shared;
  }
}

// A list has a count for each level of nesting.
bool is_thread_count_given() {
  const char* value = std::getenv(kThreadCount);
  if (value == nullptr) return false;
  for (const auto part : std::views::split(std::string_view(value), ',')) {
    std::istringstream words(std::string(part.begin(), part.end()));
    int count = 0;
    require(words >> count && (words >> std::ws).eof() && count >= 1 && count <= 4096,
            "{} is '{:.80}'; it must be a number from 1 to 4096", kThreadCount, value);
  }
  return true;
}

// An OpenMP that has places has bound this thread to just the first of them.
CpuSet usable_cpus() {
  CpuMask places;
  for (int place = 0, count = chosen_places(); place < count; ++place) {
    std::vector<int> ids(openmp.load()->place_size(place));
    openmp.load()->place_ids(place, ids.data());
    places |= mask_of<CpuMask>(ids);
  }
  return cpus_in(places.any() ? places : thread_mask());
}

// OpenMP fills SMT siblings' places in turn, so fewer threads than places would leave cores idle.
int usable_cores() { return std::max(usable_cpus().core_count(), chosen_places()); }

CpuBinding::CpuBinding(const CpuSet& cpus) : CpuBinding(mask_of<CpuMask>(cpus.ids())) {}

CpuBinding::CpuBinding(const CpuMask& mask)
    : before_(thread_mask()), outer_(std::exchange(innermost_binding, this)) {
  if (binding_variable() != nullptr) return;
  // LLVM's OpenMP takes the mask of the first thread that calls it for the whole process's, and
  // gives it to each other thread at that one's first call. Both must be over before the binding.
  checked_openmp().procs();
  set_thread_mask(mask);
}

CpuBinding::~CpuBinding() {
  if (binding_variable() == nullptr) set_thread_mask(before_);
  innermost_binding = outer_;
}

CpuBinding CpuBinding::lifted() {
  return CpuBinding(innermost_binding != nullptr ? innermost_binding->before_ : thread_mask());
}

// The mask is read anew for each team, since a CpuBinding or the user may have changed it.
const TeamBinding& TeamBinding::of_caller(int workers) {
  static std::atomic<Index> last_serial = 0;
  thread_local TeamBinding team;
  const CpuMask caller = thread_mask();
  if (caller == team.caller_ && workers == std::ssize(team.workers_)) return team;
  const CpuSet cpus = cpus_in(caller);
  team.caller_ = caller;
  team.workers_.clear();
  for (int worker = 0; worker < workers; ++worker)
    team.workers_.push_back(mask_of<CpuMask>(cpus.for_worker(worker, workers).ids()));
  team.serial_ = ++last_serial;
  return team;
}

void TeamBinding::join(int worker) const {
  thread_local std::pair<Index, int> joined;
  const std::pair wanted(serial_, worker);
  if (worker == 0 || std::exchange(joined, wanted) == wanted) return;
  if (binding_variable() == nullptr) set_thread_mask(workers_[worker]);
}

void interleave_pages(std::span<std::byte> pages) {
  if (NodeMask nodes = nodes_to_interleave(); nodes.any())
    mbind(pages.data(), pages.size(), MPOL_INTERLEAVE, words_of(nodes), kNodeMaskBits, 0);
}

InterleavedReads::InterleavedReads() {
  NodeMask nodes = nodes_to_interleave();
  is_in_force_ = nodes.any() && set_mempolicy(MPOL_INTERLEAVE, words_of(nodes), kNodeMaskBits) == 0;
}

InterleavedReads::~InterleavedReads() {
  if (is_in_force_) set_mempolicy(MPOL_DEFAULT, nullptr, 0);
}

std::string describe_cores() {
  const CpuSet cpus = usable_cpus();
  return fmt::format("{} with {}, on NUMA {}", cpus.core_count(),
                     plural(std::ssize(cpus.ids()), "CPU"), describe_nodes(cpus.nodes()));
}

std::string describe_placement(int workers) {
  return describe_threads(workers) + "; " + describe_memory();
}

}  // namespace turnout
