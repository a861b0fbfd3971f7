"""Tiny random transformers models."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
LOCAL = {"num_local_experts": 4}
NARROW = {"num_experts": 4, "moe_intermediate_size": 20}
GROUPED = {"n_routed_experts": 4, "moe_intermediate_size": 20, "n_group": 2, "topk_group": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
FAMILIES = {
    "mixtral": LOCAL,
    "qwen2_moe": NARROW | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": NARROW,
    "olmoe": {"num_experts": 4},
    "granitemoe": LOCAL,
    "phimoe": LOCAL,
    "minimax_m2": LOCAL | {"head_dim": 8},
    "deepseek_v2": GROUPED | LATENT | {"v_head_dim": 8},
    "deepseek_v3": GROUPED | LATENT | {"v_head_dim": 8, "first_k_dense_replace": 1},
    "glm4_moe": GROUPED,
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 20},
    "lfm2_moe": NARROW | {"num_dense_layers": 0, "layer_types": ["conv", "full_attention"]},
    # Biases, transposed and interleaved weights, and a gate of its own, whose clamp is reached.
    "gpt_oss": LOCAL | {"head_dim": 8, "swiglu_limit": 1.0},
    # Squared ReLU without a gate.
    "nemotron_h": GROUPED
    | {
        "layers_block_type": ["attention", "moe"],
        "moe_shared_expert_intermediate_size": 16,
        "head_dim": 8,
    },
    # GELU.
    "gemma4_text": NARROW
    | {
        "enable_moe_block": True,
        "top_k_experts": 2,
        "head_dim": 8,
        "global_head_dim": 8,
        "hidden_size_per_layer_input": 0,
    },
}


def randomised(module):
    """Initial values are too small, and too often zero, to show a mistake."""
    for parameter in module.parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(0, 0.2)
    return module


def tiny_model(family, implementation, dtype=torch.float32, **changes):
    """The same weights for any implementation."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    return randomised(model).to(dtype)


def some_tokens(sequences=3, length=11):
    return torch.randint(3, 64, (sequences, length), generator=torch.Generator().manual_seed(0))


def logits_and_gradients(model):
    torch.manual_seed(0)  # Some routers draw noise.
    model.zero_grad()
    tokens = some_tokens()
    out = model(input_ids=tokens, labels=tokens)
    out.loss.backward()
    return [out.logits, *(p.grad for p in model.parameters() if p.grad is not None)]


def operator_names(function):
    with torch.profiler.profile() as profile:
        function()
    return {event.name for event in profile.events()}
