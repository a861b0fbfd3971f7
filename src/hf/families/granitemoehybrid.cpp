// Granite 4: Mamba-2 with a few attention layers, Granite's multipliers, and a shared MLP.

#include "hf/config/family_keys.h"
#include "model/limits.h"

namespace turnout::families {
namespace {

Mamba2Spec read_granite_mamba(ConfigReader& keys, const ModelSpec& model) {
  const Index width = keys.count("mamba_expand", 1, 64) * model.hidden;
  if (keys.is_none("mamba_d_head") || keys.take("mamba_d_head") == "auto")
    keys.set("mamba_d_head", width / keys.count("mamba_n_heads"));
  Mamba2Spec mamba{.shape = read_recurrence_shape(keys, {.heads = "mamba_n_heads",
                                                         .key_heads = "mamba_n_groups",
                                                         .key_dim = "mamba_d_state",
                                                         .value_dim = "mamba_d_head",
                                                         .taps = "mamba_d_conv"}),
                   .norm_epsilon = model.norm_epsilon,
                   .convolution_bias = keys.flag("mamba_conv_bias"),
                   .projection_bias = keys.flag("mamba_proj_bias")};
  keys.check(mamba.shape.value_width() == width, "mamba_d_head",
             "times mamba_n_heads it must be mamba_expand times hidden_size");
  read_step_limits(keys, mamba);
  keys.ignore({"mamba_chunk_size", "init_method", "time_step_min", "time_step_max"});
  return mamba;
}

}  // namespace

Family granitemoehybrid() {
  constexpr std::string_view kDefaults = R"({
    "max_position_embeddings": 2048, "eos_token_id": 2, "intermediate_size": 11008,
    "shared_intermediate_size": 1024, "num_local_experts": 8, "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.001, "embedding_multiplier": 1, "logits_scaling": 1,
    "residual_multiplier": 1, "attention_multiplier": 1, "mamba_n_heads": 128,
    "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2,
    "mamba_conv_bias": true})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    ModelSpec& spec = config.spec;
    keys.require_value("normalization_function", "rmsnorm");
    const bool has_rope = keys.take("position_embedding_type") == "rope";
    const GqaSpec gqa =
        read_granite_attention(keys, spec, {has_rope ? RopeUse::Kind::whole : RopeUse::Kind::none});
    const Mamba2Spec mamba = read_granite_mamba(keys, spec);
    const auto types = read_layer_types(keys, spec, {kLinearAttention, kFullAttention},
                                        [](Index) { return kLinearAttention; });
    set_hybrid_mixers(spec, types, gqa, mamba, "mamba");

    spec.feed_forward = {.dense_name = "shared_mlp",
                         .moe_name = "block_sparse_moe",
                         .input_names = {"input_linear"},
                         .output_name = "output_linear"};
    spec.dense_width = keys.count("shared_intermediate_size", 1, kWidestMlp);
    if (keys.count("num_local_experts", 0) == 0)
      return keys.ignore({"num_experts_per_tok", "router_aux_loss_coef"});
    read_experts(keys, config, {.count = "num_local_experts", .count_alias = "num_experts"});
    config.family_router.settings.shared_width = spec.dense_width;
    spec.moe.router_name = "router";
    spec.moe.shared_expert_name = "";
  };
  return {
      .name = "granitemoehybrid",
      .architecture = "GraniteMoeHybridForCausalLM",
      .defaults = kDefaults,
      .read = read,
      .published = granitemoe().published,
      .server_limit = ServerLimit{Server::llama_cpp,
                                  {"q_proj", "k_proj"},
                                  "llama.cpp's converter silently misorders under transformers 5"}};
}

}  // namespace turnout::families
