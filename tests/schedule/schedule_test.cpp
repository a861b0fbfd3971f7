#include "schedule/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <numeric>

#include "core/random.h"
#include "nn/embedding.h"
#include "nn/lm_head.h"
#include "nn/mixers/mixer_branch.h"
#include "nn/moe/nodes.h"
#include "nn/mtp_projection.h"
#include "schedule/simulator.h"
#include "schedule/transfer_order.h"

namespace turnout::testing {
namespace {

ModelGraph graph_with(Pipeline pipeline, Index layers_in_part = 1, Index mtp_depth = 0) {
  for (Index part = 1; part < pipeline.parts(); ++part)
    pipeline.cuts.push_back(part * layers_in_part);
  ModelGraph graph{.nodes = {{&kEmbeddingNode}}, .pipeline = pipeline};
  const auto add_block = [](std::vector<NodeId>& nodes, Index layer) {
    for (const NodeType* type :
         {&kMixerNode, &kRouteNode, &kDispatchNode, &kExpertsNode, &kCombineNode})
      nodes.push_back({type, layer});
  };
  const Index layers = pipeline.parts() * layers_in_part;
  for (Index layer = 0; layer < layers; ++layer) {
    add_block(graph.nodes, layer);
    graph.expert_parallel_layers.insert(layer);
  }
  graph.nodes.push_back({&kLmHeadNode});
  for (Index depth = 1; depth <= mtp_depth; ++depth) {
    graph.mtp_nodes.push_back({&kMtpProjectionNode, depth});
    add_block(graph.mtp_nodes, layers + depth - 1);
    graph.mtp_nodes.push_back({&kLmHeadNode, depth});
  }
  return graph;
}

std::vector<Schedule> schedules_of(const ModelGraph& graph, Index microbatches) {
  std::vector<Schedule> all(graph.pipeline.stages);
  for (Index stage = 0; stage < std::ssize(all); ++stage) {
    all[stage] = training_schedule(graph, stage, microbatches);
  }
  return all;
}

// A layer's forward pass, input gradient and weight gradient take 1 each, and transfers are free.
const auto unit_cost = [](Index /*stage*/, const Action& action) {
  return ActionCost{action.node.is(kMixerNode) && action.belongs_to_pass() ? 1.0 : 0.0};
};

double idle_time(const Pipeline& pipeline, Index microbatches) {
  const ModelGraph graph = graph_with(pipeline);
  return simulate(graph, schedules_of(graph, microbatches), microbatches, unit_cost).idle_seconds();
}

Index live_on_first_stage(const Pipeline& pipeline, Index microbatches) {
  return count_live(training_schedule(graph_with(pipeline), 0, microbatches), pipeline.chunks)
      .in_flight;
}

// Whether the stages finish if each send and receive blocks its stage until the other end has
// reached its own, which is the worst that NCCL and CUDA can do.
bool finishes_when_blocking(const std::vector<TransferSteps>& stages) {
  std::vector<std::deque<TransferStep>> posts(stages.size());
  for (std::size_t stage = 0; stage < stages.size(); ++stage) {
    for (const auto& steps : stages[stage]) {
      std::ranges::copy_if(steps, std::back_inserter(posts[stage]),
                           [](const auto& step) { return step.kind != TransferStep::Kind::wait; });
    }
  }
  for (bool moved = true; std::exchange(moved, false);) {
    for (auto& one : posts) {
      for (auto& other : posts) {
        if (one.empty() || other.empty() || one[0].kind == other[0].kind) continue;
        if (one[0].transfer != other[0].transfer) continue;
        one.pop_front();
        other.pop_front();
        moved = true;
      }
    }
  }
  return std::ranges::all_of(posts, [](const auto& left) { return left.empty(); });
}

// By kind and transfer, the action that a step comes before.
std::map<std::pair<TransferStep::Kind, StageTransfer>, Index> places_of(const TransferSteps& all) {
  std::map<std::pair<TransferStep::Kind, StageTransfer>, Index> places;
  for (Index i = 0; i < std::ssize(all); ++i) {
    for (const auto& [kind, transfer] : all[i]) {
      const bool is_started = places.contains({TransferStep::Kind::send, transfer}) ||
                              places.contains({TransferStep::Kind::receive, transfer});
      EXPECT_EQ(is_started, kind == TransferStep::Kind::wait);
      places[{kind, transfer}] = i;
    }
  }
  return places;
}

TEST(Schedules, PairedTransfersFinishEvenIfEachBlocks) {
  for (Index i = 0; i < 60; ++i) {
    const auto draw = [&](const char* what, Index count) -> Index {
      return static_cast<Index>(CounterRng(0, i, what).bits(0) % count);
    };
    Pipeline pipeline{.stages = 2 + draw("stages", 4), .chunks = 1 + draw("chunks", 3)};
    pipeline.overlap = draw("overlap", 2) == 1;
    pipeline.zero_bubble = !pipeline.overlap && pipeline.chunks == 1 && draw("bubble", 2) == 1;
    const Index microbatches = pipeline.stages + draw("passes", 7);
    const ModelGraph graph = graph_with(pipeline, 1 + draw("layers", 2));
    std::vector<Schedule> schedules = schedules_of(graph, microbatches);
    for (Index stage = 0; i % 3 == 0 && stage < pipeline.stages; ++stage) {
      schedules[stage] = forward_schedule(graph, stage, microbatches);
    }
    std::vector<TransferSteps> eager, paired;
    for (Index stage = 0; stage < pipeline.stages; ++stage) {
      eager.push_back(eager_transfers(schedules[stage], pipeline, stage, microbatches));
      paired.push_back(paired_transfers(schedules, pipeline, stage, microbatches));
      const auto late = places_of(paired.back());
      for (const auto& [step, place] : places_of(eager.back())) {
        EXPECT_TRUE(step.first == TransferStep::Kind::wait ? late.at(step) == place
                                                           : late.at(step) >= place);
      }
    }
    EXPECT_TRUE(finishes_when_blocking(paired)) << i;
    EXPECT_TRUE(i % 3 == 0 || !finishes_when_blocking(eager)) << i;
  }
}

TEST(Schedules, BubblesAndLivePassesAreThePublishedOnes) {
  for (const Index p : {1, 2, 3, 4, 8, 16}) {
    const Index m = 4 * p;
    EXPECT_EQ(idle_time({.stages = p}, m), (p - 1) * 3);
    EXPECT_EQ(live_on_first_stage({.stages = p}, m), p);
    EXPECT_EQ(idle_time({.stages = p, .zero_bubble = true}, m), p - 1);
    EXPECT_EQ(live_on_first_stage({.stages = p, .zero_bubble = true}, m), p);
    EXPECT_EQ(idle_time({.stages = p, .overlap = true}, m), (p - 1) * 3);
    EXPECT_EQ(live_on_first_stage({.stages = p, .overlap = true}, m), 2 * p);
    for (Index v = 2; v <= (p == 1 ? 0 : p == 4 ? 4 : 2); ++v) {  // Times and passes are a chunk's.
      for (const bool overlap : {false, true}) {
        const Pipeline interleaved{.stages = p, .chunks = v, .overlap = overlap};
        EXPECT_EQ(idle_time(interleaved, 2 * p), (p - 1) * 3);
        EXPECT_EQ(live_on_first_stage(interleaved, m), v * p + p - 1 + overlap);
      }
    }
  }
}

TEST(Schedules, WarmUpsAreMegatrons) {
  for (const Index stage : {0, 1, 2, 3}) {
    EXPECT_EQ(warm_up_passes({.stages = 4, .chunks = 2, .overlap = true}, stage, 8),
              11 - 2 * stage);
  }
}

TEST(Schedules, APairTakesTurnsAtEachExchangeAndTokensGoBeforeGradients) {
  ModelGraph graph = graph_with({.overlap = true, .delay_wgrad = true}, 3);

  graph.replicated = {{&kMixerNode, 1}, {&kExpertsNode, 1}};
  std::string text;
  for (const Action& action : training_schedule(graph, 0, 2)) text += name_of(action) + ", ";
  EXPECT_NE(text.find("backward combine 1, weight gradient mixer 2, forward combine 0, "
                      "forward mixer 1, forward route 1, forward dispatch 1, "
                      "backward experts 1, backward dispatch 1, weight gradient experts 1, "
                      "forward experts 1, backward route 1, weight gradient route 1, "
                      "backward mixer 1, backward combine 0,"),
            std::string::npos);
  EXPECT_NE(text.find("backward dispatch 1, weight gradient experts 1, reduce-scatter experts 1, "
                      "backward route 1"),
            std::string::npos);
  EXPECT_NE(text.find("backward combine 0, weight gradient mixer 1, reduce-scatter mixer 1"),
            std::string::npos);
}

// With its micro-batches. The first is the largest.
std::pair<ModelGraph, Index> random_case(int seed) {
  const CounterRng random(seed, 0, "");
  Index draws = 0;
  const auto below = [&](Index limit) { return static_cast<Index>(random.bits(draws++) % limit); };
  const bool is_largest = seed == 0;
  const Index stages = is_largest ? 16 : 1 + below(seed % 6 == 0 ? 16 : 5);
  const Index chunks = is_largest ? 4 : stages == 1 ? 1 : 1 + below(4);
  const Index fewest = chunks > 1 ? stages : 1;
  const Index microbatches = is_largest ? 64 : fewest + below(seed % 10 == 0 ? 65 - fewest : 9);
  const bool zero_bubble = chunks == 1 && below(2) == 0;
  ModelGraph graph = graph_with(
      {stages, chunks, {}, zero_bubble, !zero_bubble && below(2) == 0, below(2) == 0}, 1, seed % 3);
  graph.remat.layers = below(3) == 0;
  for (Index layer = 0; layer < graph.pipeline.parts(); ++layer) {
    if (below(3) == 0) graph.expert_parallel_layers.erase(layer);
    if (below(2) > 0) graph.sharded.insert({&kExpertsNode, layer});
    graph.replicated.insert({&kExpertsNode, layer});
  }
  return {graph, microbatches};
}

TEST(Schedules, NoneStallsOrMissesAnAction) {
  for (int seed = 0; seed < 60; ++seed) {
    const auto [graph, microbatches] = random_case(seed);
    const Pipeline& pipeline = graph.pipeline;
    const CounterRng random(seed, 0, "costs");
    Index draws = 0;
    const auto schedules = schedules_of(graph, microbatches);
    const Simulation simulation = simulate(
        graph, schedules, microbatches,
        [&](Index, const Action&) { return ActionCost{random.uniform(draws++), 0.5, 0.1}; });
    EXPECT_GT(simulation.seconds, 0) << seed;
    for (Index stage = 0; stage < pipeline.stages; ++stage) {
      const Index most = pipeline.zero_bubble ? pipeline.stages
                                              : warm_up_passes(pipeline, stage, microbatches) + 1;
      EXPECT_LE(count_live(schedules[stage], pipeline.chunks).in_flight, most) << seed;
      EXPECT_EQ(std::ranges::count(schedules[stage], Phase::reduce_scatter, &Action::phase),
                pipeline.chunks);
    }
  }
}

TEST(Simulator, RejectsWhatCannotRun) {
  const ModelGraph graph = graph_with({.stages = 2});
  const auto fault_after =
      [&](const std::function<void(std::vector<Schedule>&)>& change) -> std::string {
    auto schedules = schedules_of(graph, 3);
    change(schedules);
    try {
      simulate(graph, schedules, 3, unit_cost);
    } catch (const std::logic_error& error) {
      return error.what();
    }
    return "";
  };
  EXPECT_EQ(fault_after([](auto&) {}), "");
  for (const auto& [fault, words] : std::vector<std::pair<std::string, const char*>>{
           {fault_after([](auto& all) { all[0].pop_back(); }), "lacks 'weight gradient embed'"},
           {fault_after([](auto& all) { all[0].push_back(all[0][1]); }),
            "repeats 'forward mixer 0'"},
           {fault_after([](auto& all) { std::swap(all[0].end()[-1], all[0].end()[-2]); }),
            "misplaces"},
           {fault_after([](auto& all) { std::ranges::stable_sort(all[1], {}, &Action::phase); }),
            "waits for ever"}}) {
    EXPECT_NE(fault.find(words), std::string::npos) << fault;
  }
}

TEST(Pipeline, NoOtherCutsHaveACheaperCostliestPart) {
  for (int seed = 0; seed < 50; ++seed) {
    const CounterRng random(seed, 0, "");
    std::vector<double> costs(3 + seed % 6);
    for (Index i = 0; i < std::ssize(costs); ++i)
      costs[i] = static_cast<double>(1 + random.bits(i) % 9);
    const double head = seed % 20;
    const auto costliest = [&](Index first, Index second) {
      const auto at = costs.begin();
      return std::max({std::accumulate(at, at + first, 2.0),
                       std::accumulate(at + first, at + second, 0.0),
                       std::accumulate(at + second, costs.end(), head)});
    };
    const std::vector<Index> cuts = balanced_cuts(costs, 2, head, 3);
    for (Index first = 1; first < std::ssize(costs); ++first) {
      for (Index second = first + 1; second <= std::ssize(costs); ++second) {
        EXPECT_LE(costliest(cuts[0], cuts[1]), costliest(first, second));
      }
    }
  }
  EXPECT_EQ(balanced_cuts(std::vector<double>(8, 1), 0, 0, 4), (std::vector<Index>{2, 4, 6}));
  // A head that costs 6 layers leaves its stage only 2 of the 10.
  const std::vector<Index> cuts = balanced_cuts(std::vector<double>(10, 1), 0, 6, 2, 2);
  EXPECT_EQ(cuts[1] - cuts[0] + 10 - cuts[2], 2);
}

}  // namespace
}  // namespace turnout::testing
