// Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention with no RoPE, an MLP or an
// MoE. MLPs and experts are squared ReLU with no gate.

#include <fmt/format.h>
#include "hf/config/family_keys.h"
#include "model/limits.h"

namespace turnout::families {
namespace {

// The list or the pattern decides how many layers there are.
std::vector<std::string> read_nemotron_layer_types(ConfigReader& keys, ModelSpec& model) {
  constexpr const char *kList = "layers_block_type", *kPattern = "hybrid_override_pattern";
  constexpr std::string_view kLetters = "M*E-";
  const std::vector<const char*> kinds{kLinearAttention, kFullAttention, "moe", "mlp"};
  const Json pattern = keys.take(kPattern);
  const std::string letters = pattern.is_string() ? pattern.get<std::string>() : "?";
  keys.check(letters.find_first_not_of(kLetters) == std::string::npos, kPattern,
             "each letter must be M, *, E or -");
  const bool is_listed = !keys.is_none(kList);
  const Index layers = is_listed ? std::ssize(keys.take(kList)) : std::ssize(letters);
  keys.check(layers >= 1 && layers <= kMostLayers, is_listed ? kList : kPattern,
             fmt::format("it must give 1 to {} layers", kMostLayers));
  model.layers.resize(layers);
  return read_layer_types(
      keys, model, kinds, [&](Index layer) { return kinds[kLetters.find(letters[layer])]; }, kList);
}

// The step is clamped to time_step_limit, as in vLLM. time_step_min is a bound of the
// initialisation, though transformers 5.17 floors each step at it.
Mamba2Spec read_nemotron_mamba(ConfigReader& keys, const ModelSpec& model) {
  keys.require_value("mamba_hidden_act", "silu");
  keys.ignore({"chunk_size", "expand", "mamba_proj_bias", "mamba_ssm_cache_dtype",
               "use_mamba_kernels", "time_step_min", "time_step_max", "time_step_floor",
               "time_step_rank"});
  const RecurrenceShape shape = read_recurrence_shape(keys, {.heads = "mamba_num_heads",
                                                             .key_heads = "n_groups",
                                                             .key_dim = "ssm_state_size",
                                                             .value_dim = "mamba_head_dim",
                                                             .taps = "conv_kernel"});
  keys.require_value("mamba_num_groups", shape.key_heads);
  keys.require_value("mamba_state_dim", shape.key_dim);
  Mamba2Spec mamba{.shape = shape,
                   .norm_epsilon = model.norm_epsilon,
                   .norm_groups = shape.key_heads,
                   .convolution_bias = keys.flag("use_conv_bias"),
                   .projection_bias = keys.flag("use_bias"),
                   .adapts_output = false};
  read_step_limits(keys, mamba);
  return mamba;
}

}  // namespace

Family nemotron_h() {
  constexpr std::string_view kDefaults = R"({
    "vocab_size": 131072, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 4096, "pad_token_id": 0, "eos_token_id": 2,
    "layer_norm_epsilon": 1e-5, "intermediate_size": 21504, "mamba_num_heads": 128,
    "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4,
    "use_conv_bias": true, "hybrid_override_pattern": "ME*-",
    "n_routed_experts": 8, "n_shared_experts": 1, "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688, "num_experts_per_tok": 2,
    "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": true})";
  const auto read = [](ConfigReader& keys, HfConfig& config) {
    ModelSpec& spec = config.spec;
    const std::vector<std::string> types = read_nemotron_layer_types(keys, spec);
    spec.norm_epsilon = keys.number("layer_norm_epsilon");
    spec.names = {.trunk = spec.names.trunk,
                  .embedding = "embeddings",
                  .final_norm = "norm_f",
                  .mixer_norm = "norm"};
    const GqaSpec gqa = read_gqa(keys, spec, {}, {RopeUse::Kind::none});
    keys.require_value("attention_head_dim", gqa.head_dim);
    keys.require_value("num_query_groups", gqa.kv_heads);
    const Mamba2Spec mamba = read_nemotron_mamba(keys, spec);

    keys.require_value("mlp_hidden_act", "relu2");
    keys.require_value("hidden_dropout", 0);
    spec.feed_forward = {.activation = {Activation::Function::relu_squared, false},
                         .norm_name = "norm",
                         .dense_name = "mixer",
                         .moe_name = "mixer",
                         .input_names = {"up_proj"}};
    read_deepseek_v3_experts(keys, config);
    config.family_router.settings.shared_width =
        keys.count("moe_shared_expert_intermediate_size", 1, kWidestMlp);
    if (!keys.is_none("moe_latent_size"))
      spec.moe.latent_width = keys.count("moe_latent_size", 1, kLargestHidden);
    keys.ignore({"norm_eps", "num_logits_to_keep", "rescale_prenorm_residual", "residual_in_fp32",
                 "moe_shared_expert_overlap", "mtp_hybrid_override_pattern",
                 "mtp_layers_block_type"});

    using enum LayerSpec::FeedForward;
    for (Index index = 0; LayerSpec& layer : spec.layers) {
      const std::string& type = types[index++];
      layer = {.feed_forward = type == "moe"   ? moe
                               : type == "mlp" ? dense
                                               : none,
               .mixer_name = "mixer"};
      if (type == kLinearAttention) layer.mixer = mamba;
      if (type == kFullAttention) layer.mixer = gqa;
    }
  };
  return {.name = "nemotron_h",
          .architecture = "NemotronHForCausalLM",
          .defaults = kDefaults,
          .read = read,
          .published = {.trunk = "backbone."},
          .refusal_key = "mlp_hidden_act",
          .takes_mtp = false,
          .server_limit = ServerLimit{Server::vllm, {"mixer.gate"}, "vLLM silently leaves out"}};
}

}  // namespace turnout::families
