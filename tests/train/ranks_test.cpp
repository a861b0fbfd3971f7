// Threads stand in for ranks here. tests/comm/test_ranks.py runs the same code on MPI.

#include <fmt/ranges.h>

#include <numeric>

#include "comm/collectives.h"
#include "core/random.h"
#include "io/json.h"
#include "ops/vocabulary.h"
#include "planner/search.h"
#include "support/first_step.h"
#include "support/ranks_test.h"
#include "support/reference.h"
#include "train/evaluate.h"
#include "train/run.h"

namespace turnout::testing {
namespace {

TEST_F(Ranks, EveryLayoutTrainsWhatOneRankDoes) {
  train_on(1, "one", kElaborate);
  for (int i = 0; const auto& [ranks, layout] : varied_layouts()) {
    SCOPED_TRACE(layout);
    const std::string out = std::to_string(i++);
    train_on(ranks, out, kElaborate + layout, {0, i % 2 == 0 ? 1000 : 1 << 30});
    expect_same_run(out, "one");
  }
}

TEST_F(Ranks, ACheckpointResumesUnderAnyLayout) {
  const std::string run = kElaborate + std::string("optimizer.schedule=constant ");
  train_on(1, "one", run + "steps=4");
  train_on(4, "moved", run + "steps=1 mesh.expert=4");
  train_on(1, "moved", run + "steps=2");
  train_on(4, "moved", run + "steps=3 mesh.stage=2 mesh.expert=2");
  train_on(2, "moved", run + "steps=4 mesh.fsdp=2");
  expect_same_run("moved", "one");
}

// Under MPI_THREAD_SERIALIZED a callback may call MPI, so our own thread must keep still.
TEST_F(Ranks, NothingPollsTheTransportDuringACallback) {
  std::atomic<Index> polls = 0;
  Index steps = 0;
  const auto on_step = [&](const StepReport&) {
    const Index before = polls;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    EXPECT_EQ(polls, before);
    ++steps;
  };
  on_thread_ranks(2,
                  [&](Communicator& comm) { train(with("run", ""), {.on_step = on_step}, comm); },
                  {.on_progress = [&](Index rank) { polls += rank == 0 ? 1 : 0; }});
  EXPECT_EQ(steps, 2);
}

TEST_F(Ranks, AResumeChangesNoBit) {
  const std::string run =
      kElaborate +
      std::string("precision=bf16 optimizer.schedule=constant mesh.data=2 mesh.expert=2 ");
  train_on(4, "whole", run);
  train_on(4, "resumed", run + "steps=1");
  train_on(4, "resumed", run, {1e-4});
  for (const char* file : {"model.safetensors", "optimizer.safetensors"}) {
    const Path last = Path("checkpoints/step-00000002") / file;
    EXPECT_TRUE(read(folder / "resumed" / last) == read(folder / "whole" / last)) << file;
  }
}

TEST_F(Ranks, NeitherOrderNorDispatcherNorDelaysChangeABit) {
  for (const auto& [ranks, layout] : std::vector<std::pair<Index, std::string>>{
           {4, "precision=bf16 mesh.expert=2 mesh.fsdp=2 "},
           {4, "mesh.stage=2 mesh.expert=2 pipeline.chunks=2 "},
           {4, "precision=bf16 mesh.context=2 mesh.expert=2 "},
           {4, "precision=bf16 mesh.stage=2 mesh.expert=2 pipeline.chunks=1 "}}) {
    const std::string run = kElaborate + layout + "mesh.context=1 pipeline.schedule=1f1b ";
    const auto want = gradient_bytes(ranks, run + "overlap=false", {});
    for (const char* change : {"overlap=true", "overlap=true delay_wgrad=false remat.save_factor=0",
                               "overlap=true dispatcher=all_gather remat.layers=true"}) {
      EXPECT_TRUE(gradient_bytes(ranks, run + change, {3e-4}) == want) << layout << change;
    }
  }
  const std::string staged =
      kElaborate + std::string("mesh.stage=2 mesh.expert=2 mesh.context=1 pipeline.chunks=1 ");
  EXPECT_TRUE(gradient_bytes(4, staged + "pipeline.schedule=zero_bubble", {3e-4}) ==
              gradient_bytes(4, staged + "pipeline.schedule=1f1b", {}));
}

TEST_F(Ranks, IdleExpertsHoldNobodyUpAndGetNoGradient) {
  train_on(4, "run", "mesh.data=2 mesh.expert=2 steps=3 router.force=collapse");
  const Array moments =
      saved("run", "optimizer").at("model.layers.1.mlp.experts.down_proj.exp_avg");
  const Index each = moments.size(0) / 5;
  for (Index i = 0; i < moments.size(0); ++i) EXPECT_EQ(moments.values()[i] == 0, i >= 2 * each);
}

// A rank that has no sequence is given one token that predicts nothing.
TEST_F(Ranks, UnequalMicroBatchesTrainAndScoreAsOnOneRank) {
  std::vector<TokenBatch> all;
  for (const Index tokens : {17, 16, 1, 0}) {
    std::vector<Index> ids(std::max<Index>(tokens, 1));
    std::iota(ids.begin(), ids.end(), 0);
    all.emplace_back().add_document(ids, tokens > 0 ? 3 : kNoTarget);
  }
  const auto outcome = [&](Index ranks, const std::string& more) {
    std::vector<double> numbers;
    on_thread_ranks(ranks, [&](Communicator& comm) {
      const Settings settings =
          with("unequal",
               fmt::format("batch=4 seq_len=17 mesh.context=1 mesh.expert={} {}", ranks, more));
      const auto run = turnout::Run::open(settings, {}, comm);
      Engine& engine = *run.engine;
      const Index count = 4 / ranks;
      const auto own = std::span(all).subspan(comm.rank() * count, count);
      const Losses losses =
          first_step(engine, engine.schedule(Purpose::train, count), own, run.settings.loss);
      double scored = 0;
      engine.execute(engine.schedule(Purpose::score, count), own, Purpose::score, {},
                     [&](const PassOutputs& outputs) {
                       const Array each = outputs.heads.at(0).token_losses;
                       for (const double loss : each.values()) scored += loss;
                     });
      all_reduce_sum(comm, {&scored, 1}, "");
      EXPECT_EQ(losses.targets, 34);
      EXPECT_EQ(losses.loads[0].dropped > 0, !more.empty());
      if (comm.is_rank0()) numbers = {losses.loss, losses.auxiliary, losses.gradient_norm, scored};
    });
    return numbers;
  };
  for (const char* capacity : {"", "router.capacity_factor=0.5"}) {
    const auto want = outcome(1, capacity), got = outcome(4, capacity);
    for (std::size_t i = 0; i < want.size(); ++i) EXPECT_NEAR(got[i], want[i], 1e-5 * want[i]);
  }
}

TEST_F(Ranks, ThePlanKnowsWhatEachRankStoresAndSends) {
  const std::string more =
      "steps=1 seq_len=15 batch=16 router.force=balance mesh.stage=2 mesh.expert=2 mesh.fsdp=2 "
      "mesh.data=2 mesh.context=1";
  on_thread_ranks(16, [&](Communicator& comm) {
    const auto run = turnout::Run::open(with("run", more), {}, comm);
    Engine& engine = *run.engine;
    const auto plan = plan_run(run.settings.planner, run.source.config.spec, run.resources);
    const auto batches = run.sampler.step_batches(1, 1, engine.layout(), comm.rank());
    const Index before = comm.bytes_sent();
    engine.execute(engine.schedule(Purpose::train, 2), batches, Purpose::train, {{{1}}},
                   [](const PassOutputs&) {});
    engine.update({.epsilon = 1});
    const Index sent = comm.bytes_sent() - before;
    engine.execute(engine.schedule(Purpose::score, 2), batches, Purpose::score, {},
                   [](const PassOutputs&) {});
    const RankMemory& memory = plan->ranks()[comm.rank()];
    EXPECT_EQ(memory.parameters, engine.parameters().stored_count());
    if (comm.rank() % 8 != 0) return;
    EXPECT_EQ(forecast(*plan, {}).traffic[comm.rank() / 8].total(), sent);
    const ArenaSizes used = engine.arena_sizes();
    const LivePasses live = plan->live_passes(comm.rank() / 8);
    EXPECT_EQ(
        memory.peak() - memory.process,
        used.state + used.buffers() + live.in_flight * used.saved + live.working * used.transient);
  });
}

TEST_F(Ranks, RoutingPastTheLimitStopsAllAndLosesNothing) {
  const std::string run = "mesh.expert=4 seq_len=16 overlap=false router.force=collapse ";
  train_on(4, "run", run + "steps=1");
  const GivenSettings given = parse_settings(with("run", run));
  const ResolvedSettings resolved = resolve(given, ModelSource::open(given.model), {});
  const auto plan = plan_run(resolved.planner, resolved.model.spec, {4});
  const Index between = (plan->fullest().peak() + plan->worst_case_bytes()) / 2;
  EXPECT_TRUE(refuses([&] { train_on(4, "run", fmt::format("{} memory_limit={}", run, between)); },
                      "after step 1, routing needs at least"));
  EXPECT_EQ(metrics("run").size(), 1);
  train_on(4, "run", fmt::format("{} memory_limit={}", run, plan->worst_case_bytes() + 5000));
  EXPECT_EQ(metrics("run").back()["dropped_routes"], 0);
}

TEST_F(Ranks, AStopOrAnErrorOnOneRankSavesAllAtOneStep) {
  on_thread_ranks(4, [&](Communicator& comm) {
    const Settings settings = with("run", "steps=9 eval_every=0 mesh.stage=2 mesh.expert=2");
    EXPECT_EQ(train(settings, {.should_stop = [&] { return comm.rank() == 2; }}, comm).step, 1);
    const auto fail = [&] { return comm.rank() == 3 ? throw InputError("no") : false; };
    EXPECT_TRUE(refuses([&] { train(settings, {.should_stop = fail}, comm); }, "rank 3: no"));
  });
  EXPECT_EQ(Checkpoints(folder / "run/checkpoints").last_step(), 2);
}

// Only a checkpoint of many gigabytes has files that other ranks write.
TEST_F(Ranks, AFullDiskOnAnyRankIsEveryRanksError) {
  on_thread_ranks(2, [&](Communicator& comm) {
    const auto run = turnout::Run::open(with("run", "mesh.fsdp=2"), {}, comm);
    const auto save = [&] {
      return write_tensor_files(comm, folder, "shard", stored_state_of(run.engine->optimizer()),
                                StoredType::f32, 5000);
    };
    const auto [name, writer] = *std::next(save().begin());
    ASSERT_EQ(writer.rank, 1);
    on_rank0(comm, "", [&] {
      std::filesystem::remove(folder / name);
      std::filesystem::create_symlink("/dev/full", folder / name);
    });
    try {
      save();
      ADD_FAILURE();
    } catch (const std::runtime_error& error) {
      EXPECT_TRUE(is_shared_failure(comm));
      EXPECT_EQ(error.what(), fmt::format("rank 1: {}: cannot write it: No space left on device",
                                          (folder / name).string()));
    }
  });
}

TEST_F(Ranks, RanksThatDisagreeAreRefused) {
  const std::string other = write("c.bin", shard_of(std::vector<std::uint16_t>(99, 1)));
  for (const std::string& change :
       {std::string("seed=1"), std::string("overlap=true"), "data=" + other}) {
    const auto disagree = [&](Communicator& comm) {
      train(with("run", comm.is_rank0() ? "" : change), {}, comm);
    };
    EXPECT_TRUE(refuses([&] { on_thread_ranks(2, disagree); },
                        change.substr(0, change.find('=')) + " is not the same"));
  }
  EXPECT_FALSE(std::filesystem::exists(folder / "run"));
  const std::string run = "mtp.depth=1 sharding.*.eh_proj.*=[data] ";
  train_on(2, "run", run);
  on_thread_ranks(2, [&](Communicator& comm) {
    EXPECT_EQ(evaluate(with("run", run), {}, comm).tokens, 12);
    EXPECT_TRUE(refuses(
        [&] { evaluate(with("run", comm.is_rank0() ? "" : "val_data=" + other), {}, comm); },
        "data is not the same"));
  });
}

}  // namespace
}  // namespace turnout::testing
