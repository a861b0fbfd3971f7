#include "schedule/fsdp_actions.h"

#include <array>
#include <map>
#include <optional>

namespace turnout {
namespace {

// Actions, by the index of the one that they go before.
using Insertions = std::multimap<Index, Action>;

void add_gathers(const Schedule& passes, const ModelGraph& graph, Insertions& insertions) {
  std::array<std::optional<NodeId>, kLanes> holds;
  std::array<Index, kLanes> free_from{};
  for (Index i = 0; i < std::ssize(passes); ++i) {
    const NodeId site = passes[i].site;
    if (!reads_weights(passes[i]) || !graph.gathered.contains(site)) continue;
    const int lane = lane_of(site.node);
    if (holds[lane] != site) insertions.emplace(free_from[lane], Action{Phase::gather, site});
    holds[lane] = site;
    free_from[lane] = i + 1;
  }
}

// A split weight's last gradient is still on its way when the action ends. It is left to travel
// until its lane is needed again.
void add_reductions(const Schedule& passes, const ModelGraph& graph, Insertions& insertions) {
  std::set<NodeId> left = graph.reduced;
  std::array<Index, kLanes> next_write;
  next_write.fill(std::ssize(passes));
  std::vector<std::pair<Index, NodeId>> backwards;
  for (Index i = std::ssize(passes) - 1; i >= 0; --i) {
    const NodeId site = passes[i].site;
    if (!writes_gradients(passes[i])) continue;
    Index& next = next_write[lane_of(site.node)];
    if (left.erase(site) > 0) {
      backwards.emplace_back(graph.gathered.contains(site) ? next : i + 1, site);
    }
    next = i;
  }
  for (auto each = backwards.rbegin(); each != backwards.rend(); ++each) {
    insertions.emplace(each->first, Action{Phase::reduce, each->second});
  }
}

}  // namespace

Schedule with_fsdp_actions(const Schedule& passes, const ModelGraph& graph) {
  Insertions insertions;
  add_gathers(passes, graph, insertions);
  add_reductions(passes, graph, insertions);
  Schedule schedule;
  auto next = insertions.begin();
  for (Index i = 0; i < std::ssize(passes); ++i) {
    const bool goes_first = graph.starts_transfer(passes[i]) && !reads_weights(passes[i]);
    for (; !goes_first && next != insertions.end() && next->first <= i; ++next) {
      schedule.push_back(next->second);
    }
    schedule.push_back(passes[i]);
  }
  for (; next != insertions.end(); ++next) schedule.push_back(next->second);
  return schedule;
}

}  // namespace turnout
