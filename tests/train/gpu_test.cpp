// Whole runs on the emulator. tests/planner/test_devices.py has MPI, chats and the messages.

#include "comm/collectives.h"
#include "planner/search.h"
#include "support/emulated_runs.h"

namespace turnout::testing {
namespace {

class GpuRuns : public EmulatedRuns {
 protected:
  // As one process with no launcher. Returns what it said.
  std::string train_alone(const std::string& out, const std::string& more) const {
    std::string said;
    train(with(out, more), {.on_message = [&](std::string_view line) { (said += line) += '\n'; }});
    return said;
  }

  std::string checkpoint_bytes(const std::string& out) const {
    const Checkpoints all(folder / out / "checkpoints");
    const Path last = all.folder_of(all.last_step());
    return read(last / "model.safetensors") + read(last / "optimizer.safetensors");
  }

  const std::string on_gpu = kElaborate + std::string("device=emulator ");
};

TEST_F(GpuRuns, EveryLayoutTrainsWhatTheCpuDoes) { expect_every_layout_trains_as_the_cpu(on_gpu); }

TEST_F(GpuRuns, WhenQueuedWorkRunsChangesNoBit) {
  for (const auto& [ranks, layout] : std::vector<std::pair<Index, std::string>>{
           {4, "precision=bf16 mesh.expert=2 mesh.fsdp=2 overlap=true remat.layers=true"},
           {4, "mesh.stage=2 mesh.expert=2 pipeline.chunks=2 overlap=true"},
           {3, "mesh.stage=3 pipeline.schedule=zero_bubble"}}) {
    emulate("order=early");
    const auto want = gradient_bytes(ranks, on_gpu + layout, {});
    for (const char* order : {"order=late,reversed=1", "order=shuffled,seed=1"}) {
      emulate(order);
      EXPECT_TRUE(gradient_bytes(ranks, on_gpu + layout, {1e-5}) == want) << layout << order;
    }
  }
}

TEST_F(GpuRuns, AStepWaitsOnceAndAllocatesNothing) {
  std::vector<emulator::Statistics> steps;
  train(with("run", on_gpu + "precision=bf16 steps=4 eval_every=0"),
        {.on_step = [&](const StepReport&) { steps.push_back(emulator::take_statistics()); },
         .on_message = [](std::string_view) { emulator::take_statistics(); }});
  ASSERT_EQ(steps.size(), 4);
  for (const emulator::Statistics& step : steps) EXPECT_EQ(step.allocations, 0);
  for (int step = 0; step < 3; ++step) EXPECT_EQ(steps[step].waits, 1);  // The last validates.
}

TEST_F(GpuRuns, RanksAllocateNothingOnceTheyHaveStarted) {
  train(with("run", on_gpu + "mesh.stage=2 mesh.expert=2 mesh.fsdp=2 router.force=collapse"),
        {.on_message = [](std::string_view) { emulator::take_statistics(); }});
  EXPECT_EQ(emulator::take_statistics().allocations, 0);
}

TEST_F(GpuRuns, AResumeChangesNoBit) {
  const std::string run = on_gpu + "precision=bf16 optimizer.schedule=constant mesh.expert=2 ";
  train_alone("whole", run);
  train_alone("resumed", run + "steps=1");
  train_alone("resumed", run);
  EXPECT_TRUE(checkpoint_bytes("resumed") == checkpoint_bytes("whole"));
}

TEST_F(GpuRuns, CheckpointsMoveBetweenDevices) {
  const std::string run = kElaborate + std::string("optimizer.schedule=constant ");
  train_alone("cpu", run + "steps=3");
  train_alone("moved", run + "steps=1 device=emulator mesh.fsdp=2");
  EXPECT_NE(train_alone("moved", run + "steps=2").find("device changes from emulator to cpu"),
            std::string::npos);
  train_alone("moved", run + "steps=3 device=emulator");
  expect_same_run("moved", "cpu");
}

TEST_F(GpuRuns, RanksThatShareOneGpuGiveTheSameBits) {
  const std::string run = on_gpu + "mesh.stage=2 mesh.expert=2 overlap=true ";
  train_alone("apart", run);
  train_alone("sharing", run + "device=emulator:3");
  EXPECT_TRUE(checkpoint_bytes("sharing") == checkpoint_bytes("apart"));
}

TEST_F(GpuRuns, RoutingPastTheRoomStopsAllAndLosesNothing) {
  const std::string run = "device=emulator mesh.expert=4 seq_len=16 router.force=collapse ";
  Index usual = 0, worst = 0;
  on_thread_ranks(4, [&](Communicator& comm) {
    const auto opened = turnout::Run::open(with("sized", run + "overlap=false"), {}, comm);
    const auto plan =
        plan_run(opened.settings.planner, opened.source.config.spec, opened.resources);
    if (comm.is_rank0())
      std::tie(usual, worst) = std::pair(plan->fullest().peak(), plan->worst_case_bytes());
  });
  const std::string limited =
      fmt::format("{} overlap=false memory_limit={} ", run, (usual + worst) / 2);
  train_alone("even", limited + "router.force=balance");
  train_alone("run", run + "steps=1");
  EXPECT_TRUE(
      refuses([&] { train_alone("run", limited); }, "after step 1, routing needs at least"));
  EXPECT_EQ(metrics("run").size(), 1);
}

TEST_F(GpuRuns, ARankThatHangsEndsTheOthersWaitOnTheGpu) {
  const auto stall = [&](Communicator& comm) {
    const auto run = turnout::Run::open(with("run", "device=emulator mesh.fsdp=2"), {}, comm);
    if (comm.rank() == 1) return void(any_over_ranks(comm, false, "never reached"));
    comm.set_timeout(0.05);
    run.engine->update({.epsilon = 1});
    const auto batches = run.sampler.step_batches(1, 1, run.engine->layout(), 0);
    run.engine->execute(run.engine->schedule(Purpose::score, 1), {batches.data(), 1},
                        Purpose::score, {}, [](const PassOutputs&) {});
    run.engine->readback().finish();
    comm.check();
  };
  try {
    on_thread_ranks(2, stall);
    ADD_FAILURE();
  } catch (const std::runtime_error& error) {
    const std::string message = error.what();
    EXPECT_TRUE(message.find("timed out on the GPU") != std::string::npos ||
                message.find("aborted") != std::string::npos)
        << message;
  }
}

}  // namespace
}  // namespace turnout::testing
