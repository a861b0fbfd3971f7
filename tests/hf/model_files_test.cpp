#include <cstring>

#include "backend/factory.h"
#include "hf/source.h"
#include "model/model.h"
#include "nn/initialization.h"
#include "support/reference.h"
#include "support/scratch.h"
#include "support/thread_ranks.h"

namespace turnout::testing {
namespace {

HfConfig config_with(const std::string& keys) {
  return HfConfig::parse(small_config(keys), "config.json");
}

TEST(Config, BothGenerationsOfTransformersAgree) {
  EXPECT_EQ(config_with(R"("rope_theta": 1e6, "rope_scaling": null, "sliding_window": 4096,
                           "use_sliding_window": false, "torch_dtype": "bfloat16")")
                .signature(),
            config_with(R"("rope_parameters": {"rope_theta": 1000000, "rope_type": "default"},
                           "num_local_experts": 3, "transformers_version": "5.17.0")")
                .signature());
  EXPECT_NE(config_with(R"("rope_theta": 1e6)").signature(), config_with("").signature());
}

TEST(Config, WhatIsNotImplementedIsRefusedByName) {
  for (const auto& [keys, words] : std::vector<std::pair<const char*, const char*>>{
           {R"("qkv_bias": true)", "qkv_bias is true"},
           {R"("attention_dropout": 0.1)", "attention_dropout"},
           {R"("clip_qkv": 8)", "clip_qkv"},
           {R"("layer_types": ["sliding_attention", "full_attention"])", "layer_types"},
           {R"("hidden_act": "gelu")", "hidden_act"},
           {R"("is_causal": false)", "is_causal"},
           {R"("use_rope": false)", "use_rope"},
           {R"("rope_scaling": {"type": "dynamic", "factor": 4})", "rope_scaling.type"},
           {R"("rope_scaling": {"type": "yarn"})", "rope_scaling.factor is missing"},
           {R"("rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {})",
            "keep one"},
           {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
           {R"("shared_expert_intermediate_size": 8)", "shared_expert_intermediate_size"},
           {R"("norm_topk_probs": false)", "did you mean norm_topk_prob?"},
           {R"("norm_topk_prob": "false")", "true or false"},
           {R"("num_local_experts": 4)", "must equal num_local_experts"},
           {R"("decoder_sparse_step": 0)", "decoder_sparse_step is 0"},
           {R"("rms_norm_eps": -1)", "rms_norm_eps"},
           {R"("rms_norm_eps": NaN)", "rms_norm_eps is NaN;"},
           {R"("eos_token_id": [1, -Infinity])", "eos_token_id is [1,-Infinity];"},
           {R"("pad_token_id": 256)", "pad_token_id"},
           {R"("hidden_size": 8)", "appears twice"},
           {R"("cut": )", "not valid JSON"}}) {
    EXPECT_TRUE(refuses([&, keys = keys] { config_with(keys); }, words));
  }
  EXPECT_TRUE(refuses([] { HfConfig::parse(R"({"model_type": "gpt2"})", "c"); }, "gpt2"));
}

struct Weights {
  Weights(const std::string& json, int seed, const Layout& layout = {}, Index rank = 0)
      : config(HfConfig::parse(json, "")), model(parameters, config.spec) {
    parameters.place(layout, rank);
    parameters.allocate(context.backend(), arena, DType::f32, false);
    for (const Parameter& parameter : parameters.all())
      initialize(context, parameter, rank, seed, 1);
  }

  void write(Communicator& comm, const Path& folder, StoredType dtype, WeightForm form,
             Index shard_bytes = kShardBytes) const {
    const FileStyle style{.is_fused = form == WeightForm::checkpoint};
    write_tensor_files(comm, folder, kWeightsStem,
                       exported_tensors(parameters, config, style, StoredType::f32), dtype,
                       shard_bytes);
  }

  void load(const Path& folder, int threads = 2) const {
    StoredWeights(folder, config).load(cpu_context(threads), parameters, [](const Parameter&) {
      return true;
    });
  }

  HfConfig config;
  Context context = cpu_context(1);
  Arena arena;
  Parameters parameters;
  Model model;
};

using WeightFiles = ScratchTest;

TEST_F(WeightFiles, WhatAnyRanksWriteInAnyFormOthersLoad) {
  const Layout writing{.mesh = {{2, 1, 1, 2}}, .pipeline = {2, 1, {1}}};
  const Layout reading{{{1, 2, 3, 1}}, {{{"*proj", parse_spec("[data, [], fsdp]", "")}}, true}};
  for (const auto form : {WeightForm::checkpoint, WeightForm::exported}) {
    for (const Index shard_bytes : {500, 1 << 30}) {
      std::filesystem::remove_all(folder);
      std::filesystem::create_directories(folder);
      on_thread_ranks(4, [&](Communicator& comm) {
        Weights(small_config(), 1, writing, comm.rank())
            .write(comm, folder, StoredType::f32, form, shard_bytes);
      });
      EXPECT_EQ(std::filesystem::exists(folder / "model.safetensors"), shard_bytes > 500);
      for (Index rank = 0; rank < 6; ++rank) {
        const Weights want(small_config(), 1, reading, rank), got(small_config(), 2, reading, rank);
        got.load(folder);
        for (std::size_t i = 0; i < want.parameters.all().size(); ++i) {
          EXPECT_EQ(Array(got.parameters.all()[i].master).values(),
                    Array(want.parameters.all()[i].master).values());
        }
      }
    }
  }
}

// The embedding takes three tasks, and the two ranks' shares meet within the second.
TEST_F(WeightFiles, AnyNumberOfThreadsLoadsTheSameAndNamesTheFirstBadTensor) {
  Json config = Json::parse(small_config());
  config["vocab_size"] = 180'001;
  const std::string json = config.dump();
  const Layout halves{{{1, 1, 2, 1}}};
  Communicator alone;
  Weights(json, 1).write(alone, folder, StoredType::f32, WeightForm::exported);
  for (const auto& [rank, threads] : {std::pair(0, 1), {1, 3}}) {
    const Weights want(json, 1, halves, rank), got(json, 2, halves, rank);
    got.load(folder, threads);
    for (std::size_t i = 0; i < want.parameters.all().size(); ++i) {
      const Tensor& master = want.parameters.all()[i].master;
      EXPECT_EQ(std::memcmp(got.parameters.all()[i].master.data(), master.data(), master.bytes()),
                0);
    }
  }

  const Path path = folder / "model.safetensors";
  std::string bytes = read(path);
  const SafetensorsReader file(path);
  for (const auto& [name, entry] : file.entries())
    bytes.replace(entry.offset + entry.bytes - 4, 4, 4, '\xff');
  write_file(path, bytes);
  EXPECT_TRUE(refuses([&] { Weights(json, 2).load(folder, 3); }, "embed_tokens.weight holds NaN"));
}

TEST_F(WeightFiles, WeightsOfAnotherModelAreRefused) {
  const auto changed = [](const std::string& from, const std::string& to) {
    std::string json = small_config();
    return json.replace(json.find(from), from.size(), to);
  };
  const auto loading = [&](const std::string& stored, const std::string& wanted) {
    return [=, this] {
      Communicator alone;
      Weights(stored, 1).write(alone, folder, StoredType::bf16, WeightForm::exported);
      write_file(folder / "config.json", wanted);
      ModelSource::open_folder(folder).check(Weights(wanted, 1).parameters);
    };
  };
  const std::string untied = changed("true", "false");
  const std::string deeper = changed("layers\": 2", "layers\": 3");
  EXPECT_TRUE(refuses(loading(small_config(), untied), "lm_head.weight is missing"));
  EXPECT_TRUE(refuses(loading(untied, small_config()), "lm_head.weight differs"));
  EXPECT_TRUE(refuses(loading(deeper, small_config()), "no place for the tensor model.layers.2."));
  EXPECT_TRUE(refuses(loading(changed("size\": 5", "size\": 6"), small_config()),
                      "experts.0.gate_proj.weight has shape [6, 12]"));
}

TEST_F(WeightFiles, AStoredStyleIsRead) {
  const Path fixtures = TURNOUT_FIXTURES;
  std::filesystem::copy(fixtures / "run-v1/out/checkpoints/step-00000001", folder);
  std::filesystem::copy(fixtures / "style-v1" / kStyleFile, folder);
  const FileStyle stored = ModelSource::open_folder(folder).style;
  EXPECT_TRUE(stored.is_fused && stored.repeats_tied_head && stored.type == StoredType::bf16);
}

using Tokenizers = ScratchTest;

TEST_F(Tokenizers, AnEndTokenJoinsThoseThatTransformersWouldUse) {
  const auto with_token = [&](Index token) {
    TokenizerFiles files(folder);
    files.add_end_token(token, {{"eos_token_id", 2}, {"pad_token_id", 0}, {"vocab_size", 9}});
    files.write(folder);
    const Path file = folder / "generation_config.json";
    return std::filesystem::exists(file) ? read(file) : "";
  };
  EXPECT_EQ(with_token(2), "");
  EXPECT_EQ(Json::parse(with_token(5)), Json::parse(R"({"eos_token_id":[2,5],"pad_token_id":0})"));
  write("generation_config.json", R"({"eos_token_id": 3, "top_k": 4})");
  EXPECT_EQ(with_token(3), R"({"eos_token_id": 3, "top_k": 4})");
  EXPECT_EQ(Json::parse(with_token(5)), Json::parse(R"({"eos_token_id": [3, 5], "top_k": 4})"));
}

}  // namespace
}  // namespace turnout::testing
