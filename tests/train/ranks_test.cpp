// Threads stand in for ranks here. tests/program/test_ranks.py runs the same code on MPI.

#include <fmt/ranges.h>

#include <numeric>
#include <sstream>

#include "comm/collectives.h"
#include "core/random.h"
#include "io/json.h"
#include "ops/vocabulary.h"
#include "support/reference.h"
#include "support/scratch.h"
#include "support/thread_ranks.h"
#include "train/objective.h"
#include "train/planning/forecast.h"
#include "train/run.h"

namespace turnout::testing {
namespace {

// From "a=1 b=2". Later words win.
Settings settings_from(const std::string& words) {
  Settings settings;
  std::istringstream stream(words);
  for (std::string word; stream >> word;) {
    const std::string name = word.substr(0, word.find('='));
    settings.erase(name);
    settings.emplace(name, word.substr(name.size() + 1));
  }
  return settings;
}

class Ranks : public ScratchTest {
 protected:
  // Four layers, the first dense, with tied embeddings, and sizes that nothing divides.
  Ranks() {
    Json config = Json::parse(small_config());
    config.update({{"num_hidden_layers", 4}, {"num_experts", 5}, {"vocab_size", 23}});
    std::vector<std::uint16_t> tokens(300);
    for (Index i = 0; i < 300; ++i) tokens[i] = RandomStream(0, 0, "").bits(i) % 23;
    base = fmt::format(
        "model={} data={} val_data={} steps=2 batch=8 microbatch=1 seq_len=5 threads=1 "
        "precision=f32 "
        "save_dtype=f32 optimizer.eps=0.1 optimizer.lr=0.01 optimizer.clip=0.5 "
        "router.aux_weight=0.1 "
        "router.z_weight=0.01 comm.timeout=120 ",
        write("config.json", config.dump()).string(), write("a.bin", shard_of(tokens)).string(),
        write("b.bin", shard_of(std::vector(tokens.begin(), tokens.begin() + 13))).string());
  }

  Settings with(const std::string& out, const std::string& more) const {
    return settings_from(fmt::format("{} out={} {}", base, (folder / out).string(), more));
  }

  void train_on(Index ranks, const std::string& out, const std::string& more,
                const Network& network = {}) const {
    on_thread_ranks(ranks, [&](Communicator& comm) { train(with(out, more), {}, comm); }, network);
  }

  std::vector<Json> metrics(const std::string& out) const {
    std::vector<Json> lines;
    std::istringstream text(read(folder / out / "metrics.jsonl"));
    for (std::string line; std::getline(text, line);) lines.push_back(Json::parse(line));
    return lines;
  }

  std::map<std::string, Array> saved(const std::string& out, const char* stem) const {
    const Checkpoints all(folder / out / "checkpoints");
    const SafetensorsReader file(all.folder_of(all.last_step()) /
                                 fmt::format("{}.safetensors", stem));
    std::map<std::string, Array> tensors;
    for (const auto& [name, entry] : file.entries()) {
      std::vector<float> values(entry.bytes / 4);
      file.read(name, 0, values);
      tensors.emplace(name, Tensor(values.data(), DType::f32, {std::ssize(values)}));
    }
    return tensors;
  }

  // Adam's first moments are sums of raw gradients, so a wrong scale in any tensor shows.
  void expect_same_run(const std::string& out, const std::string& other) const {
    for (const char* stem : {"model", "optimizer"}) {
      const auto got = saved(out, stem);
      for (const auto& [name, want] : saved(other, stem)) {
        ASSERT_TRUE(close(got.at(name), want, 2e-4)) << name;
      }
    }
    const auto got = metrics(out), want = metrics(other);
    ASSERT_EQ(got.size(), want.size());
    for (std::size_t step = 0; step < want.size(); ++step) {
      for (const char* key : {"loss", "mtp_loss", "aux_loss", "z_loss", "grad_norm", "val_loss"}) {
        EXPECT_NEAR(got[step].value(key, 0.0), want[step].value(key, 0.0),
                    1e-5 * want[step].value(key, 0.0))
            << key;
      }
      for (const char* key : {"expert_load", "dropped_routes"})
        EXPECT_EQ(got[step][key], want[step][key]);
    }
  }

  // Each rank's gradients after two passes over a step, with all freed memory poisoned.
  std::vector<std::string> gradient_bytes(Index ranks, const std::string& more,
                                          const Network& network) const {
    std::vector<std::string> bytes(ranks);
    on_thread_ranks(
        ranks,
        [&](Communicator& comm) {
          const auto run = turnout::Run::open(with("bits", more), [](std::string_view) {}, comm);
          Engine& engine = *run.engine;
          if (network.longest_delay > 0) engine.poison();
          const auto batches = run.data.step_batches(1, 1, engine.layout(), comm.rank());
          const Schedule schedule = engine.schedule(Purpose::train, std::ssize(batches));
          const Losses losses = compute_gradients(engine, schedule, batches, run.options, 1);
          ASSERT_TRUE(std::isfinite(losses.gradient_norm));
          bytes[comm.rank()] =
              fmt::format("{} {} {}", losses.cross_entropy, losses.mtp, losses.balance);
          for (const Parameter& parameter : engine.parameters().all()) {
            if (!parameter.gradient) continue;
            const Tensor owned = parameter.owned_part(parameter.gradient);
            bytes[comm.rank()].append(owned.data<char>(), owned.bytes());
          }
        },
        network);
    return bytes;
  }

  std::string base;
};

constexpr const char* kElaborate =
    "mtp.depth=2 router.score=sigmoid router.noise=gaussian router.jitter=0.1 "
    "router.bias_rate=0.01 "
    "router.capacity_factor=0.9 router.drop_policy=random router.balance_loss=batch "
    "router.shared_width=3 router.residual=true ";

TEST_F(Ranks, EveryLayoutTrainsWhatOneRankDoes) {
  train_on(1, "one", kElaborate);
  for (int i = 0;
       const auto& [ranks, layout] : std::vector<std::pair<Index, std::string>>{
           {2, ""},
           {4, "mesh.fsdp=2"},
           {4, "mesh.expert=4 remat.save_factor=0.5"},
           {4, "mesh.expert=4 dispatcher=all_gather remat.layers=true"},
           {8, "mesh.fsdp=2 mesh.expert=2"},
           {4, "mesh.stage=4"},
           {3,
            "mesh.stage=3 pipeline.layers=0,4,0 pipeline.schedule=zero_bubble remat.layers=true"},
           {8, "mesh.stage=2 mesh.expert=2 mesh.fsdp=2 pipeline.chunks=2"},
           {4, "mesh.stage=2 pipeline.layers=1,3 overlap=true"},
           {4, "mesh.fsdp=2 mesh.expert=2 sharding.*=[[expert,fsdp]]"},
           {4,
            "mesh.expert=2 sharding.*.gate_up_proj=[expert,[],data] "
            "sharding.*.k_proj.*=[[],expert]"},
           {4, "mesh.expert=2 sharding.*.down_proj=[expert,data] sharding_fill=default"}}) {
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

TEST_F(Ranks, AResumeChangesNoBit) {
  const std::string run =
      kElaborate + std::string("precision=bf16 optimizer.schedule=constant mesh.expert=2 ");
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
           {4, "precision=bf16 mesh.stage=2 mesh.expert=2 "}}) {
    const std::string run = kElaborate + layout;
    const auto want = gradient_bytes(ranks, run + "overlap=false", {});
    for (const char* change : {"overlap=true", "overlap=true delay_wgrad=false remat.save_factor=0",
                               "overlap=true dispatcher=all_gather remat.layers=true"}) {
      EXPECT_TRUE(gradient_bytes(ranks, run + change, {3e-4}) == want) << layout << change;
    }
  }
  const std::string staged = kElaborate + std::string("mesh.stage=2 mesh.expert=2 ");
  EXPECT_TRUE(gradient_bytes(4, staged + "pipeline.schedule=zero_bubble", {3e-4}) ==
              gradient_bytes(4, staged, {}));
}

TEST_F(Ranks, IdleExpertsHoldNobodyUpAndGetNoGradient) {
  train_on(4, "run", "mesh.expert=2 steps=3 router.force=collapse");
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
          with("unequal", fmt::format("batch=4 seq_len=17 mesh.expert={} {}", ranks, more));
      const auto run = turnout::Run::open(settings, [](std::string_view) {}, comm);
      Engine& engine = *run.engine;
      const Index count = 4 / ranks;
      const auto own = std::span(all).subspan(comm.rank() * count, count);
      const Losses losses =
          compute_gradients(engine, engine.schedule(Purpose::train, count), own, run.options, 1);
      double scored = 0;
      engine.execute(engine.schedule(Purpose::score, count), own, Purpose::score, {},
                     [&](const PassState& state) {
                       const Array each = state.heads.at(0).token_losses;
                       for (const double loss : each.values()) scored += loss;
                     });
      sum_over_ranks(comm, {&scored, 1}, "");
      EXPECT_EQ(losses.targets, 34);
      EXPECT_EQ(losses.loads[0].dropped > 0, !more.empty());
      if (comm.leads())
        numbers = {losses.cross_entropy, losses.balance, losses.gradient_norm, scored};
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
      "steps=1 seq_len=15 batch=16 router.force=balance mesh.stage=2 mesh.expert=2 mesh.fsdp=2";
  on_thread_ranks(16, [&](Communicator& comm) {
    const auto run = turnout::Run::open(with("run", more), [](std::string_view) {}, comm);
    Engine& engine = *run.engine;
    const auto plan = plan_run(run.options, run.source.config, Purpose::train, run.resources);
    const auto batches = run.data.step_batches(1, 1, engine.layout(), comm.rank());
    const Index before = comm.bytes_sent();
    engine.execute(engine.schedule(Purpose::train, 2), batches, Purpose::train, {{{1}}},
                   [](const PassState&) {});
    engine.update({.epsilon = 1});
    const Index sent = comm.bytes_sent() - before;
    engine.execute(engine.schedule(Purpose::score, 2), batches, Purpose::score, {},
                   [](const PassState&) {});
    const RankMemory& memory = plan->ranks()[comm.rank()];
    EXPECT_EQ(memory.parameters, engine.parameters().stored_count());
    if (comm.rank() % 8 != 0) return;
    EXPECT_EQ(forecast(*plan).traffic[comm.rank() / 8].total(), sent);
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
  const Options options = parse_options(with("run", run));
  const auto plan = plan_run(options, ModelSource::open(options.model).config, Purpose::train, {4});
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
    const auto run = turnout::Run::open(with("run", "mesh.fsdp=2"), [](std::string_view) {}, comm);
    const auto save = [&] {
      return write_tensor_files(comm, folder, "shard", run.engine->optimizer().moments(),
                                DType::f32, 5000);
    };
    const auto [name, writer] = *std::next(save().begin());
    ASSERT_EQ(writer, 1);
    on_leader(comm, "", [&] {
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
      train(with("run", comm.leads() ? "" : change), {}, comm);
    };
    EXPECT_TRUE(refuses([&] { on_thread_ranks(2, disagree); },
                        change.substr(0, change.find('=')) + " is not the same"));
  }
  EXPECT_FALSE(std::filesystem::exists(folder / "run"));
  const std::string run = "mtp.depth=1 sharding.*.eh_proj.*=[data] ";
  train_on(2, "run", run);
  on_thread_ranks(2, [&](Communicator& comm) {
    EXPECT_EQ(evaluate(with("run", run), {}, comm).tokens, 12);
    EXPECT_TRUE(
        refuses([&] { evaluate(with("run", comm.leads() ? "" : "val_data=" + other), {}, comm); },
                "data is not the same"));
  });
}

}  // namespace
}  // namespace turnout::testing
