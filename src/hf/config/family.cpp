#include "hf/config/family.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <ranges>

namespace turnout {
namespace {

constexpr std::string_view kCommonKeys = R"({
  "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000,
  "num_key_value_heads": null, "max_position_embeddings": 32768, "initializer_range": 0.02,
  "rms_norm_eps": 1e-6, "rope_theta": 10000.0, "pad_token_id": null, "eos_token_id": null})";

constexpr std::array<Family, 9> kFamilies{{
    {.name = "qwen3_moe",
     .architecture = "Qwen3MoeForCausalLM",
     .keys = R"({
       "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "attention_bias": false,
       "num_key_value_heads": 4, "intermediate_size": 6144, "moe_intermediate_size": 768,
       "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false,
       "router_aux_loss_coef": 0.001, "decoder_sparse_step": 1, "use_sliding_window": false,
       "sliding_window": 4096})",
     .head_norm = Family::HeadNorm::each_head},
    {.name = "qwen2_moe",
     .architecture = "Qwen2MoeForCausalLM",
     .keys = R"({
       "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "qkv_bias": true,
       "num_attention_heads": 16, "num_key_value_heads": 16, "intermediate_size": 5632,
       "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632, "num_experts": 60,
       "num_experts_per_tok": 4, "norm_topk_prob": false, "router_aux_loss_coef": 0.001,
       "decoder_sparse_step": 1, "use_sliding_window": false, "sliding_window": 4096,
       "max_window_layers": 28})",
     .windows = Family::Windows::early_even_layers,
     .shared = "shared_expert."},
    {.name = "mixtral",
     .architecture = "MixtralForCausalLM",
     .keys = R"({
       "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
       "rope_theta": 1e6, "eos_token_id": 2, "intermediate_size": 14336, "num_local_experts": 8,
       "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001, "sliding_window": null})",
     .files = Family::Files::mixtral},
    {.name = "olmoe",
     .architecture = "OlmoeForCausalLM",
     .keys = R"({
       "vocab_size": 50304, "hidden_size": 2048, "num_hidden_layers": 16, "attention_bias": false,
       "num_attention_heads": 16, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
       "pad_token_id": 1, "eos_token_id": 50279, "intermediate_size": 2048, "num_experts": 64,
       "num_experts_per_tok": 8, "norm_topk_prob": false, "router_aux_loss_coef": 0.01})",
     .head_norm = Family::HeadNorm::all_heads},
    {.name = "granitemoe",
     .architecture = "GraniteMoeForCausalLM",
     .keys = R"({
       "max_position_embeddings": 2048, "eos_token_id": 2, "attention_bias": false,
       "intermediate_size": 11008, "num_local_experts": 8, "num_experts_per_tok": 2,
       "router_aux_loss_coef": 0.001, "embedding_multiplier": 1, "logits_scaling": 1,
       "residual_multiplier": 1, "attention_multiplier": 1})",
     .files = Family::Files::granite,
     .mlp = "block_sparse_moe.",
     .router = "router"},
    {.name = "deepseek_v3", .architecture = "DeepseekV3ForCausalLM", .keys = R"({
       "vocab_size": 129280, "hidden_size": 7168, "num_hidden_layers": 61, "attention_bias": false,
       "num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 4096,
       "eos_token_id": 1, "intermediate_size": 18432, "moe_intermediate_size": 2048,
       "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8,
       "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": true,
       "first_k_dense_replace": 3, "q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128,
       "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "rope_interleave": true})"},
    {.name = "llama", .architecture = "LlamaForCausalLM", .keys = R"({
       "max_position_embeddings": 2048, "eos_token_id": 2, "attention_bias": false,
       "intermediate_size": 11008})"},
    {.name = "qwen2",
     .architecture = "Qwen2ForCausalLM",
     .keys = R"({
       "vocab_size": 151936, "num_key_value_heads": 32, "intermediate_size": 22016,
       "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28})",
     .windows = Family::Windows::late_layers},
    {.name = "qwen3",
     .architecture = "Qwen3ForCausalLM",
     .keys = R"({
       "vocab_size": 151936, "num_key_value_heads": 32, "head_dim": 128, "attention_bias": false,
       "intermediate_size": 22016, "use_sliding_window": false, "sliding_window": 4096,
       "max_window_layers": 28})",
     .head_norm = Family::HeadNorm::each_head,
     .windows = Family::Windows::late_layers},
}};

}  // namespace

const Family* Family::find(std::string_view name) {
  const auto* found = std::ranges::find(kFamilies, name, &Family::name);
  return found == kFamilies.end() ? nullptr : found;
}

std::string Family::all_names() {
  return fmt::format("{}", fmt::join(kFamilies | std::views::transform(&Family::name), ", "));
}

Json Family::defaults() const {
  Json all = Json::parse(kCommonKeys);
  all.update(Json::parse(keys));
  return all;
}

}  // namespace turnout
