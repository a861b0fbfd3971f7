#include "core/topology.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "core/error.h"

namespace turnout {
namespace {

std::vector<int> distinct(const std::vector<Cpu>& cpus, int Cpu::* field) {
  std::set<int> values;
  for (const Cpu& cpu : cpus) values.insert(cpu.*field);
  return {values.begin(), values.end()};
}

}  // namespace

CpuSet::CpuSet(std::vector<Cpu> cpus) : cpus_(std::move(cpus)) {
  expect(!cpus_.empty());
  std::ranges::sort(cpus_);
  for (Index cpu = 0; cpu < std::ssize(cpus_); ++cpu) {
    if (cpu == 0 || cpus_[cpu].core != cpus_[cpu - 1].core) cores_.push_back(cpu);
  }
}

std::vector<int> CpuSet::ids() const { return distinct(cpus_, &Cpu::id); }

std::vector<int> CpuSet::nodes() const { return distinct(cpus_, &Cpu::node); }

CpuSet CpuSet::for_rank(Index rank, Index ranks) const {
  const Index first = rank * core_count() / ranks, end = (rank + 1) * core_count() / ranks;
  if (ranks > 1 && core_count() < 2 * ranks) return node_of_core(first);
  return CpuSet({cpus_.begin() + cores_[first],
                 end < core_count() ? cpus_.begin() + cores_[end] : cpus_.end()});
}

CpuSet CpuSet::for_worker(int worker, int workers) const {
  const bool is_even = workers % std::ssize(nodes()) == 0 || 2 * workers > core_count();
  return is_even ? node_of_core(Index{worker} * core_count() / workers) : *this;
}

CpuSet CpuSet::node_of_core(Index core) const {
  const auto node = std::ranges::equal_range(cpus_, cpus_[cores_[core]].node, {}, &Cpu::node);
  return CpuSet({node.begin(), node.end()});
}

}  // namespace turnout
