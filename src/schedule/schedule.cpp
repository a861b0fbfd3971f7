#include "schedule/schedule.h"

#include <algorithm>

#include "schedule/fsdp_actions.h"

namespace turnout {
namespace {

// Micro-batches go through one chunk in groups. A last group that is short must still fill the
// pipeline, so where that fails for the smallest size, a larger one is taken.
Index group_size(const Pipeline& pipeline, Index microbatches) {
  Index size = std::min(pipeline.stages, microbatches);
  while (microbatches % size != 0 && microbatches % size < pipeline.stages) ++size;
  return size;
}

struct Turn {
  Index microbatch, chunk;
};

// Megatron's interleaved order: each group of micro-batches goes through every chunk in turn.
std::vector<Turn> forward_order(Index chunks, Index microbatches, Index group) {
  std::vector<Turn> order;
  for (Index first = 0; first < microbatches; first += group) {
    for (Index chunk = 0; chunk < chunks; ++chunk) {
      for (Index i = first; i < std::min(first + group, microbatches); ++i) {
        order.push_back({i, chunk});
      }
    }
  }
  return order;
}

void append(Schedule& schedule, std::span<const Action> actions, Index microbatch) {
  for (const Action& action : actions) schedule.emplace_back(action).microbatch = microbatch;
}

// A chunk's actions, in the pieces that a schedule places. `late` has the weight gradients that a
// zero-bubble schedule takes out of the backward pass.
struct ChunkActions {
  Schedule forward, backward, late{};

  ChunkActions(const ModelGraph& graph, Index part)
      : forward(graph.forward_actions(part)), backward(graph.backward_actions(part)) {
    const auto is_weights = [](const Action& a) { return a.phase == Phase::backward_weights; };
    if (graph.pipeline.zero_bubble) {
      std::ranges::copy_if(backward, std::back_inserter(late), is_weights);
      std::erase_if(backward, is_weights);
    }
    for (std::size_t i = 1; graph.pipeline.delay_wgrad && i < backward.size(); ++i) {
      if (is_weights(backward[i - 1]) && graph.starts_transfer(backward[i])) {
        std::swap(backward[i - 1], backward[i]);
      }
    }
  }
};

// Takes actions up to the start of an exchange of tokens, and any weight gradients after it.
std::span<const Action> take_until_exchange(const ModelGraph& graph,
                                            std::span<const Action>& rest) {
  const auto starts_exchange = [&](const Action& action) {
    // An all-to-all of counts, or of recomputed rows, is followed at once by another one.
    return (graph.starts_transfer(action) || graph.feeds_host(action)) &&
           action.phase != Phase::recompute && !action.node.type->sends_only_counts;
  };
  auto end = std::ranges::find_if(rest, starts_exchange);
  if (end != rest.end()) ++end;
  while (end != rest.end() && end->phase == Phase::backward_weights) ++end;
  const std::span<const Action> taken(rest.begin(), end);
  rest = {end, rest.end()};
  return taken;
}

// Each pass computes during the other's all-to-all. For a layer of each, that is Megatron-LM's
// order: combine back, attention and dispatch, experts back, experts, attention back, combine.
//
// With experts on the host, a turn is a layer's experts and then all that the GPU does up to the
// next layer's. The host only queues that, so it computes the other pass's experts meanwhile.
void append_pair(Schedule& schedule, const ModelGraph& graph, std::span<const Action> forward,
                 Index forward_microbatch, std::span<const Action> backward,
                 Index backward_microbatch) {
  while (!forward.empty() || !backward.empty()) {
    append(schedule, take_until_exchange(graph, backward), backward_microbatch);
    append(schedule, take_until_exchange(graph, forward), forward_microbatch);
  }
}

}  // namespace

// A pair ends only when both its passes do, so each stage must run further ahead of the next, and
// one more so that the last does not pair a pass with itself.
Index warm_up_passes(const Pipeline& pipeline, Index stage, Index microbatches) {
  const Index later_stages = pipeline.stages - stage - 1;
  if (pipeline.chunks == 1 && !pipeline.overlap) return std::min(microbatches, later_stages);
  const Index earlier_chunks = (pipeline.chunks - 1) * group_size(pipeline, microbatches);
  return std::min(microbatches * pipeline.chunks,
                  2 * later_stages + earlier_chunks + (pipeline.overlap ? 1 : 0));
}

Schedule forward_schedule(const ModelGraph& graph, Index stage, Index microbatches) {
  ModelGraph trunk = graph;
  trunk.mtp_nodes.clear();
  const Pipeline& pipeline = graph.pipeline;
  Schedule schedule;
  for (const Turn turn : forward_order(pipeline.chunks, microbatches, pipeline.stages)) {
    append(schedule, trunk.forward_actions(pipeline.part_at(stage, turn.chunk)), turn.microbatch);
  }
  return with_fsdp_actions(schedule, graph);
}

Schedule training_schedule(const ModelGraph& graph, Index stage, Index microbatches) {
  const Pipeline& pipeline = graph.pipeline;
  std::vector<ChunkActions> chunks;
  chunks.reserve(pipeline.chunks);
  for (Index chunk = 0; chunk < pipeline.chunks; ++chunk) {
    chunks.emplace_back(graph, pipeline.part_at(stage, chunk));
  }
  const std::vector<Turn> order =
      forward_order(pipeline.chunks, microbatches, group_size(pipeline, microbatches));
  const Index passes = std::ssize(order);
  const Index warm_up = warm_up_passes(pipeline, stage, microbatches);

  Schedule schedule;
  for (Index i = 0; i < warm_up; ++i) {
    append(schedule, chunks[order[i].chunk].forward, order[i].microbatch);
  }
  for (Index i = 0; i < passes; ++i) {
    const Schedule& backward = chunks[pipeline.chunks - 1 - order[i].chunk].backward;
    if (i + warm_up >= passes) {
      append(schedule, backward, order[i].microbatch);
    } else if (const Turn next = order[i + warm_up]; pipeline.overlap) {
      append_pair(schedule, graph, chunks[next.chunk].forward, next.microbatch, backward,
                  order[i].microbatch);
    } else {
      append(schedule, chunks[next.chunk].forward, next.microbatch);
      append(schedule, backward, order[i].microbatch);
    }
    // ZB-H1: a stage keeps as many weight gradients in hand as there are stages before it.
    if (i >= stage) append(schedule, chunks[0].late, i - stage);
  }
  for (Index i = std::max<Index>(passes - stage, 0); i < passes; ++i) {
    append(schedule, chunks[0].late, i);
  }
  return with_fsdp_actions(schedule, graph);
}

}  // namespace turnout
