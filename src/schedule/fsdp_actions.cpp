#include "schedule/fsdp_actions.h"

#include <array>
#include <map>
#include <optional>

namespace turnout {
namespace {

// Actions, by the index of the one that they go before.
using Insertions = std::multimap<Index, Action>;

void add_gathers(const Schedule& passes, const ModelGraph& graph, Insertions& insertions) {
  std::array<std::optional<NodeId>, kFsdpBuffers> holds;
  std::array<Index, kFsdpBuffers> free_from{};
  for (Index i = 0; i < std::ssize(passes); ++i) {
    const NodeId node = passes[i].node;
    if (!passes[i].reads_weights() || !graph.sharded.contains(node)) continue;
    const int buffer = node.type->fsdp_buffer;
    if (holds[buffer] != node)
      insertions.emplace(free_from[buffer], Action{Phase::all_gather, node});
    holds[buffer] = node;
    free_from[buffer] = i + 1;
  }
}

// A sharded weight's last gradient is still in flight when the action ends, so its sum over the
// replicas waits until that buffer is needed again.
void add_reductions(const Schedule& passes, const ModelGraph& graph, Insertions& insertions) {
  std::set<NodeId> left = graph.replicated;
  std::array<Index, kFsdpBuffers> next_write;
  next_write.fill(std::ssize(passes));
  std::vector<std::pair<Index, NodeId>> backwards;
  for (Index i = std::ssize(passes) - 1; i >= 0; --i) {
    const NodeId node = passes[i].node;
    if (!passes[i].writes_gradients()) continue;
    Index& next = next_write[node.type->fsdp_buffer];
    if (left.erase(node) > 0) {
      backwards.emplace_back(graph.sharded.contains(node) ? next : i + 1, node);
    }
    next = i;
  }
  for (auto each = backwards.rbegin(); each != backwards.rend(); ++each) {
    insertions.emplace(each->first, Action{Phase::reduce_scatter, each->second});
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
    const bool goes_first = graph.starts_transfer(passes[i]) && !passes[i].reads_weights();
    for (; !goes_first && next != insertions.end() && next->first <= i; ++next) {
      schedule.push_back(next->second);
    }
    schedule.push_back(passes[i]);
  }
  for (; next != insertions.end(); ++next) schedule.push_back(next->second);
  return schedule;
}

}  // namespace turnout
