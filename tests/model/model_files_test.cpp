#include "model/model.h"
#include "model/source.h"
#include "support/reference.h"
#include "support/scratch.h"

namespace turnout::testing {
namespace {

ModelConfig config_with(const std::string& keys) {
  return ModelConfig::parse(small_config(keys), "config.json");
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
           {R"("attention_bias": true)", "attention_bias is true"},
           {R"("attention_dropout": 0.1)", "attention_dropout"},
           {R"("use_sliding_window": true)", "use_sliding_window"},
           {R"("layer_types": ["sliding_attention", "full_attention"])", "layer_types"},
           {R"("hidden_act": "gelu")", "hidden_act"},
           {R"("is_causal": false)", "is_causal"},
           {R"("use_rope": false)", "use_rope"},
           {R"("rope_scaling": {"type": "yarn", "factor": 4})", "rope_scaling.type"},
           {R"("rope_parameters": {"mrope_section": [1, 2]})", "rope_parameters.mrope_section"},
           {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
           {R"("quantization_config": {"bits": 4})", "quantization_config"},
           {R"("shared_expert_intermediate_size": 8)", "shared_expert_intermediate_size"},
           {R"("norm_topk_probs": false)", "did you mean norm_topk_prob?"},
           {R"("norm_topk_prob": "false")", "true or false"},
           {R"("num_local_experts": 4)", "must equal num_local_experts"},
           {R"("decoder_sparse_step": 0)", "decoder_sparse_step is 0"},
           {R"("rms_norm_eps": -1)", "rms_norm_eps"},
           {R"("pad_token_id": 256)", "pad_token_id"},
           {R"("hidden_size": 8)", "appears twice"},
           {R"("cut": )", "not valid JSON"}}) {
    EXPECT_TRUE(refuses([&, keys = keys] { config_with(keys); }, words));
  }
  EXPECT_TRUE(refuses([] { ModelConfig::parse(R"({"model_type": "gpt2"})", "c"); }, "gpt2"));
}

struct Weights {
  Weights(const std::string& json, int seed) : model(parameters, ModelConfig::parse(json, "")) {
    Context context(1);
    parameters.allocate(arena, DType::f32, false);
    parameters.initialize(context, seed, 1);
  }

  Arena arena;
  Parameters parameters;
  Model model;
};

using WeightFiles = ScratchTest;

TEST_F(WeightFiles, EveryLayoutLoadsTheSame) {
  const Weights saved(small_config(), 1);
  for (const auto layout : {ExpertLayout::fused, ExpertLayout::one_by_one}) {
    for (const Index shard_bytes : {2000, 1 << 30}) {
      std::filesystem::remove_all(folder);
      std::filesystem::create_directories(folder);
      write_weights(folder, saved.parameters, DType::f32, layout, shard_bytes);
      EXPECT_EQ(std::filesystem::exists(folder / "model.safetensors"), shard_bytes > 2000);
      const Weights loaded(small_config(), 2);
      StoredWeights(folder).load(loaded.parameters);
      for (std::size_t i = 0; i < saved.parameters.all().size(); ++i) {
        EXPECT_TRUE(close(loaded.parameters.all()[i].master, saved.parameters.all()[i].master, 0));
      }
    }
  }
}

TEST_F(WeightFiles, WeightsOfAnotherModelAreRefused) {
  const auto changed = [](const std::string& from, const std::string& to) {
    std::string json = small_config();
    return json.replace(json.find(from), from.size(), to);
  };
  const auto loading = [&](const std::string& stored, const std::string& wanted) {
    return [=, this] {
      write_weights(folder, Weights(stored, 1).parameters, DType::bf16, ExpertLayout::one_by_one);
      StoredWeights(folder).load(Weights(wanted, 1).parameters);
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

TEST_F(WeightFiles, AnIndexCannotLeaveItsFolder) {
  write("model.safetensors.index.json", R"({"weight_map": {"a": "../other.safetensors"}})");
  EXPECT_TRUE(refuses([&] { StoredWeights{folder}; }, "same folder"));
}

}  // namespace
}  // namespace turnout::testing
