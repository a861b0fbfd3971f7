#pragma once

#include <fmt/ranges.h>

#include <sstream>

#include "core/random.h"
#include "io/json.h"
#include "support/first_step.h"
#include "support/reference.h"
#include "support/scratch.h"
#include "support/thread_ranks.h"
#include "train/run.h"

// Whole runs of a tiny model, with threads as ranks.

namespace turnout::testing {

// From "a=1 b=2". Later words win.
inline Settings settings_from(const std::string& words) {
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
    for (Index i = 0; i < 300; ++i) tokens[i] = CounterRng(0, 0, "").bits(i) % 23;
    base = fmt::format(
        "model={} data={} val_data={} steps=2 batch=8 microbatch=1 seq_len=5 threads=1 device=cpu "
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
          const auto run = turnout::Run::open(with("bits", more), {}, comm);
          Engine& engine = *run.engine;
          if (network.longest_delay > 0) engine.poison();
          const auto batches = run.sampler.step_batches(1, 1, engine.layout(), comm.rank());
          const Schedule schedule = engine.schedule(Purpose::train, std::ssize(batches));
          const Losses losses = first_step(engine, schedule, batches, run.settings.loss);
          ASSERT_TRUE(std::isfinite(losses.gradient_norm));
          bytes[comm.rank()] = fmt::format("{} {} {}", losses.loss, losses.mtp, losses.auxiliary);
          for (const Parameter& parameter : engine.parameters().all()) {
            if (!parameter.gradient) continue;
            std::vector<std::byte> room;
            const Tensor owned = parameter.on_host(parameter.owned_part(parameter.gradient), room);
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

/// Ranks, and their settings.
inline std::vector<std::pair<Index, std::string>> varied_layouts() {
  return {{2, "mesh.data=2"},
          {4, "mesh.data=2 mesh.fsdp=2"},
          {4, "mesh.expert=4 remat.save_factor=0.5"},
          {4, "mesh.expert=4 dispatcher=all_gather remat.layers=true"},
          {8, "mesh.data=2 mesh.fsdp=2 mesh.expert=2"},
          {4, "mesh.stage=4 pipeline.schedule=1f1b"},
          {3, "mesh.stage=3 pipeline.layers=0,4,0 pipeline.schedule=zero_bubble remat.layers=true"},
          {8, "mesh.stage=2 mesh.expert=2 mesh.fsdp=2 pipeline.chunks=2"},
          {4, "mesh.stage=2 mesh.data=2 pipeline.layers=1,3 overlap=true"},
          {4, "mesh.fsdp=2 mesh.expert=2 sharding.*=[[expert,fsdp]]"},
          {4,
           "mesh.expert=2 sharding.*.gate_up_proj=[expert,[],data] "
           "sharding.*.k_proj.*=[[],expert]"},
          {4, "mesh.expert=2 sharding.*.down_proj=[expert,data] sharding_fill=default"},
          {4, "mesh.context=2 mesh.expert=4 remat.layers=true overlap=true"},
          {8, "mesh.context=2 mesh.stage=2 mesh.fsdp=2 pipeline.chunks=2"}};
}

}  // namespace turnout::testing
