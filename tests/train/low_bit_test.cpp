// Quantised experts and moments, and experts on the host, under every layout. tests/hf has the
// published formats.

#include "nn/mixers/mixer_branch.h"
#include "planner/fit.h"
#include "support/emulated_runs.h"

namespace turnout::testing {
namespace {

class LowBitRuns : public EmulatedRuns {
 protected:
  // The settings of a fine-tune of a model that has been trained here.
  std::string tuning(const std::string& more) const {
    if (!std::filesystem::exists(folder / "base")) train_on(1, "base", "steps=1");
    return fmt::format("model={} optimizer.schedule=constant optimizer.warmup=0 {} ",
                       (folder / "base/model").string(), more);
  }

  std::string last_moments(const std::string& out) const {
    const Checkpoints all(folder / out / "checkpoints");
    return read(all.folder_of(all.last_step()) / "optimizer.safetensors");
  }

  const std::string on_host = kElaborate + std::string("device=emulator experts_device=cpu ");
};

TEST_F(LowBitRuns, SlowQuantisedExpertsTrainAlikeUnderEveryLayout) {
  const std::string run = tuning("freeze=experts quantize=4bit");
  train_on(1, "one", run);
  for (int i = 0; const auto& [ranks, layout] : varied_layouts()) {
    SCOPED_TRACE(layout);
    const std::string out = std::to_string(i);
    const std::array devices{"device=cpu ", "device=emulator ",
                             "device=emulator experts_device=cpu "};
    train_on(ranks, out, fmt::format("{} {} {}", run, devices[i++ % 3], layout));
    expect_same_run(out, "one");
  }
}

TEST_F(LowBitRuns, FrozenExpertsAreSavedUnquantisedAndResumeToTheBit) {
  const std::string run = tuning("freeze=experts quantize=4bit precision=bf16");
  train_on(1, "whole", run + "steps=3");
  train_on(1, "resumed", run + "steps=1");
  train_on(1, "resumed", run + "steps=3");
  EXPECT_TRUE(last_moments("resumed") == last_moments("whole"));
  const std::string name = "model.layers.1.mlp.experts.down_proj";
  EXPECT_TRUE(close(saved("resumed", "model").at(name), saved("base", "model").at(name), 0));
}

TEST_F(LowBitRuns, QuantisedMomentsResumeToTheBit) {
  for (const auto& [ranks, layout] : std::vector<std::pair<Index, std::string>>{
           {1, ""}, {4, "mesh.fsdp=2 device=emulator"}, {2, "mesh.expert=2 " + on_host}}) {
    const std::string run = "optimizer.state=8bit optimizer.schedule=constant " + layout;
    const std::string whole = fmt::format("whole{}", ranks), resumed = whole + "again";
    train_on(ranks, whole, run + " steps=3");
    train_on(ranks, resumed, run + " steps=1");
    train_on(ranks, resumed, run + " steps=3");
    EXPECT_TRUE(last_moments(resumed) == last_moments(whole)) << layout;
  }
}

TEST_F(LowBitRuns, QuantisedMomentsLoadExactlyUnderEveryLayout) {
  const std::string run = "optimizer.state=8bit ";
  train_on(1, "run", run);
  const std::string want = last_moments("run");
  for (const auto& [ranks, layout] : varied_layouts()) {
    on_thread_ranks(ranks, [&, words = run + layout](Communicator& comm) {
      const auto opened = turnout::Run::open(with("run", words), {}, comm);
      write_tensor_files(comm, folder, "again", stored_state_of(opened.engine->optimizer()),
                         StoredType::f32);
    });
    EXPECT_TRUE(read(folder / "again.safetensors") == want) << layout;
  }
}

TEST_F(LowBitRuns, TheMomentsTypeMayChangeOnAResume) {
  const std::string run = "optimizer.schedule=constant ";
  train_on(1, "exact", run + "steps=3");
  train_on(1, "changed", run + "steps=1");
  train_on(1, "changed", run + "steps=2 optimizer.state=8bit");
  train_on(1, "changed", run + "steps=3");
  // The first moment has been rounded twice, each time by at most an eighth.
  const std::string name = "model.embed_tokens.weight.exp_avg";
  const Array got = saved("changed", "optimizer").at(name);
  EXPECT_TRUE(close(got, saved("exact", "optimizer").at(name), 0.25));
  EXPECT_FALSE(close(got, saved("exact", "optimizer").at(name), 1e-4));
}

TEST_F(LowBitRuns, SlowExpertsOnTheHostTrainWhatTheCpuDoesUnderEveryLayout) {
  expect_every_layout_trains_as_the_cpu(on_host);
}

TEST_F(LowBitRuns, SlowWhenTheGpuRunsItsQueueChangesNoBitOfTheHostsExperts) {
  for (const char* layout : {"precision=bf16", "remat.layers=true", "overlap=false"}) {
    emulate("order=early");
    const auto want = gradient_bytes(1, on_host + layout, {});
    for (const char* order : {"order=late", "order=shuffled,seed=1"}) {
      emulate(order);
      EXPECT_TRUE(gradient_bytes(1, on_host + layout, {1e-5}) == want) << layout << order;
    }
  }
}

TEST_F(LowBitRuns, ExpertsOnTheHostAllocateNothingOnceTheRunHasStarted) {
  train(with("run", on_host + "mesh.expert=2 mesh.fsdp=2 router.force=collapse"),
        {.on_message = [](std::string_view) { emulator::take_statistics(); }});
  EXPECT_EQ(emulator::take_statistics().allocations, 0);
}

TEST_F(LowBitRuns, TheGpuHasAnotherMicroBatchsAttentionWhileTheHostComputesExperts) {
  Communicator alone;
  const auto run = turnout::Run::open(
      with("run", "device=emulator experts_device=cpu remat.layers=true"), {}, alone);
  const Schedule schedule = run.engine->schedule(Purpose::train, 8);
  // An experts action is covered if another micro-batch's attention was queued after its tokens.
  std::map<Index, bool> has_cover;
  Index covered = 0, all = 0;
  for (const Action& action : schedule) {
    if (action.node.is(kMixerNode)) {
      for (auto& [microbatch, cover] : has_cover) cover |= microbatch != action.microbatch;
    }
    if (action.all_to_all().feeds_experts) has_cover[action.microbatch] = false;
    if (action.node.type->name != "experts" || !action.reads_weights() || action.node.layer == 0)
      continue;
    covered += has_cover[action.microbatch] ? 1 : 0;
    ++all;
  }
  // The first forward pass and the last backward pass have no partner.
  EXPECT_EQ(all, 8 * 2 * 3);
  EXPECT_EQ(covered, 7 * 2 * 3);
}

}  // namespace
}  // namespace turnout::testing
