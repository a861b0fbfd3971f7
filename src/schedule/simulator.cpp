#include "schedule/simulator.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>

namespace turnout {
namespace {

[[noreturn]] void reject(Index stage, const Action& action, std::string_view problem) {
  throw std::logic_error(fmt::format("the schedule of stage {} {} '{}' of micro-batch {}, chunk {}",
                                     stage, problem, name_of(action), action.microbatch,
                                     action.chunk));
}

// A pass takes its actions in their order, except that weight gradients may fall behind the others.
void check_pass(const Schedule& wanted, const Schedule& got, Index stage, Index microbatch) {
  std::array<Index, 2> next{};
  const auto advance = [&](bool weights) {
    Index& at = next[weights];
    while (at < std::ssize(wanted) && (wanted[at].phase == Phase::backward_weights) != weights)
      ++at;
    return at;
  };
  for (const Action& action : got) {
    const bool weights = action.phase == Phase::backward_weights;
    const Index at = advance(weights);
    if (at == std::ssize(wanted) || wanted[at].phase != action.phase ||
        wanted[at].node != action.node || (weights && at > advance(false))) {
      reject(stage, action, "misplaces or repeats");
    }
    ++next[weights];
  }
  if (const Index at = std::min(advance(false), advance(true)); at < std::ssize(wanted)) {
    reject(stage, {wanted[at].phase, wanted[at].node, microbatch, wanted[at].chunk}, "lacks");
  }
}

void check_passes(const ModelGraph& graph, const Schedule& schedule, Index stage,
                  Index microbatches) {
  const Index chunks = graph.pipeline.chunks;
  std::vector<Schedule> passes(microbatches * chunks);
  for (const Action& action : schedule) {
    if (!action.belongs_to_pass()) continue;
    if (action.microbatch >= microbatches || action.chunk >= chunks) reject(stage, action, "adds");
    passes[action.chunk * microbatches + action.microbatch].push_back(action);
  }
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    const Index part = graph.pipeline.part_at(stage, chunk);
    Schedule wanted = graph.forward_actions(part);
    std::ranges::copy(graph.backward_actions(part), std::back_inserter(wanted));
    for (Index i = 0; i < microbatches; ++i) {
      check_pass(wanted, passes[chunk * microbatches + i], stage, i);
    }
  }
}

// The times at which a pass's input, its output's gradient and its tokens arrive.
struct PassTimes {
  std::optional<double> input, gradient;
  double tokens = 0;
};

// Activations have a channel of their own. They do not queue behind weights, but share the
// bandwidth with any that are in flight.
struct LinkClock {
  double activations_end = 0, weights_end = 0;

  double end() const { return std::max(activations_end, weights_end); }

  Interval send_activations(double now, double seconds) {
    const double start = std::max(now, activations_end);
    const double shared = std::clamp(weights_end - start, 0.0, seconds);
    if (shared > 0) weights_end += seconds;
    return {start, activations_end = start + seconds + shared};
  }

  Interval send_weights(double now, double seconds) {
    const double start = std::max(now, end());
    return {start, weights_end = start + seconds};
  }
};

struct StageClock {
  std::size_t next = 0;
  double now = 0;
  LinkClock link, node_link;
  // The time at which each FSDP buffer's latest transfer ends.
  std::array<double, kFsdpBuffers> gathered{}, scattered{}, reduced{};
};

class Simulator {
 public:
  Simulator(const ModelGraph& graph, Index microbatches)
      : graph_(graph),
        microbatches_(microbatches),
        passes_(graph.pipeline.parts() * microbatches),
        clocks_(graph.pipeline.stages) {
    result_.stages.resize(clocks_.size());
  }

  Simulation run(const std::vector<Schedule>& schedules,
                 FunctionRef<ActionCost(Index, const Action&)> cost_on_stage) {
    for (bool moved = true; std::exchange(moved, false);) {
      for (Index stage = 0; stage < std::ssize(clocks_); ++stage) {
        for (std::size_t& next = clocks_[stage].next; next < schedules[stage].size(); ++next) {
          const Action& action = schedules[stage][next];
          const std::optional<double> ready = ready_at(stage, action);
          if (!ready) break;
          take(stage, action, *ready, cost_on_stage(stage, action));
          moved = true;
        }
      }
    }
    for (Index stage = 0; stage < std::ssize(clocks_); ++stage) {
      const StageClock& clock = clocks_[stage];
      if (clock.next < schedules[stage].size()) {
        reject(stage, schedules[stage][clock.next], "waits for ever at");
      }
      result_.seconds =
          std::max({result_.seconds, clock.now, clock.link.end(), clock.node_link.end()});
    }
    return std::move(result_);
  }

 private:
  PassTimes& pass_of(Index stage, const Action& action, Index parts_on = 0) {
    const Index part = graph_.pipeline.part_at(stage, action.chunk) + parts_on;
    return passes_[part * microbatches_ + action.microbatch];
  }

  std::optional<double> ready_at(Index stage, const Action& action) {
    const StageClock& clock = clocks_[stage];
    const int buffer = action.node.type->fsdp_buffer;
    if (action.phase == Phase::all_gather) return 0;
    if (action.phase == Phase::reduce_scatter)
      return std::max(clock.scattered[buffer], clock.reduced[buffer]);
    const PassTimes& pass = pass_of(stage, action);
    if (action.is(Phase::forward, kPipelineReceive)) return pass.input;
    if (action.is(Phase::backward_input, kPipelineSend)) return pass.gradient;
    // A node with no action for its weight gradients sends them with its input gradient.
    const bool scatters = action.phase == Phase::backward_weights ||
                          (action.writes_gradients() && !action.node.type->defers_weight_gradient);
    return std::max({action.all_to_all().waits ? pass.tokens : 0,
                     action.reads_weights() ? clock.gathered[buffer] : 0,
                     scatters ? clock.scattered[buffer] : 0});
  }

  // Queues a transfer on the stage's links, and returns the time at which it ends.
  double send(Index stage, Interval (LinkClock::*queue)(double, double), double between_nodes,
              double in_node) {
    StageClock& clock = clocks_[stage];
    double end = clock.now;
    for (const auto& [link, seconds] :
         {std::pair(&clock.link, between_nodes), std::pair(&clock.node_link, in_node)}) {
      if (seconds == 0) continue;
      const Interval transfer = (link->*queue)(clock.now, seconds);
      result_.stages[stage].transfers.push_back(transfer);
      end = std::max(end, transfer.end);
    }
    return end;
  }

  void take(Index stage, const Action& action, double ready, const ActionCost& cost) {
    StageClock& clock = clocks_[stage];
    const double start = std::max(clock.now, ready);
    clock.now = start + cost.compute;
    result_.stages[stage].actions.push_back({start, clock.now});
    result_.stages[stage].busy += cost.compute;
    if (graph_.starts_transfer(action)) {
      const double arrival =
          send(stage, &LinkClock::send_activations, cost.activations, cost.activations_in_node);
      if (action.node.is(kPipelineSend)) {
        pass_of(stage, action, 1).input = arrival;
      } else if (action.node.is(kPipelineReceive)) {
        pass_of(stage, action, -1).gradient = arrival;
      } else {
        pass_of(stage, action).tokens = arrival;
      }
    }
    if (cost.weights == 0 && cost.weights_in_node == 0) return;
    auto& buffers = action.phase == Phase::all_gather       ? clock.gathered
                    : action.phase == Phase::reduce_scatter ? clock.reduced
                                                            : clock.scattered;
    buffers[action.node.type->fsdp_buffer] =
        send(stage, &LinkClock::send_weights, cost.weights, cost.weights_in_node);
  }

  const ModelGraph& graph_;
  Index microbatches_;
  std::vector<PassTimes> passes_;
  std::vector<StageClock> clocks_;
  Simulation result_;
};

}  // namespace

double Simulation::idle_seconds() const {
  double busy = 0;
  for (const Stage& stage : stages) busy += stage.busy;
  return seconds - busy / static_cast<double>(stages.size());
}

Simulation simulate(const ModelGraph& graph, const std::vector<Schedule>& schedules,
                    Index microbatches,
                    FunctionRef<ActionCost(Index, const Action&)> cost_on_stage) {
  for (Index stage = 0; stage < std::ssize(schedules); ++stage) {
    check_passes(graph, schedules[stage], stage, microbatches);
  }
  return Simulator(graph, microbatches).run(schedules, cost_on_stage);
}

}  // namespace turnout
