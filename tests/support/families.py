"""Small random models of every family, and training them in PyTorch."""

import copy

import pytest
import torch
import transformers
from support import train, write_shard

STEPS, BATCH, SEQ_LEN = 2, 2, 21
COMMON = {
    "vocab_size": 300,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
LATENT = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 10,
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 5,
    "v_head_dim": 7,
}
DELTA_NET = {
    "head_dim": 16,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"],
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
FAMILIES = {
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 10,
        "head_dim": 8,
    },
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 10,
        "shared_expert_intermediate_size": 14,
    },
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {
        "num_local_experts": 4,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.3,
        "logits_scaling": 2.0,
        "rms_norm_eps": 0.05,
    },
    "deepseek_v3": LATENT | {"n_group": 3, "topk_group": 2, "first_k_dense_replace": 1},
    "deepseek_v2": LATENT
    | {"first_k_dense_replace": 1, "routed_scaling_factor": 1.5, "qk_nope_head_dim": 6},
    "glm4_moe_lite": LATENT,
    "glm4_moe": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 10,
        "head_dim": 8,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 8,
        "sliding_window": 5,
        "max_position_embeddings": 131072,
    },
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 14},
    "qwen3_next": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 14},
    "qwen3_5_text": DELTA_NET,
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 10,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "sliding_window": 5,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 3.0,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "lfm2_moe": EXPERTS | {"num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {
        "num_local_experts": 4,
        "shared_intermediate_size": 14,
        "mamba_n_heads": 4,
        "mamba_d_state": 5,
        "mamba_chunk_size": 8,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.2,
        "layer_types": ["mamba", "attention"],
    },
    "nemotron_h": {
        "head_dim": 8,
        "mamba_num_heads": 4,
        "mamba_head_dim": 6,
        "ssm_state_size": 5,
        "n_groups": 2,
        "chunk_size": 8,
        "moe_intermediate_size": 10,
        "moe_shared_expert_intermediate_size": 14,
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "ME*-",
        "time_step_min": 1e-9,  # transformers floors each step at this, which the models do not.
        "time_step_floor": 0.01,
    },
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
}
# With so large an epsilon an update is nearly linear in its gradient, so a wrong scale shows.
EXACT = {
    "steps": STEPS,
    "batch": BATCH,
    "microbatch": 1,
    "seq_len": SEQ_LEN,
    "shuffle": "false",
    "val_fraction": 0,
    "precision": "f32",
    "save_dtype": "f32",
    "optimizer.schedule": "constant",
    "optimizer.lr": 0.05,
    "optimizer.eps": 0.1,
    "optimizer.weight_decay": 0,
    "optimizer.clip": 0,
    "router.aux_weight": 0,
}


def randomize_vectors(model):
    """Gains of 1 and biases of 0 would hide mistakes, and so would a state that decays at once."""
    for name, tensor in model.state_dict().items():
        if name.endswith("gate_up_proj_bias"):
            tensor.normal_(std=4)  # Some reach the clamp.
        elif name.endswith("A_log"):
            tensor.uniform_(-3, 0)
        elif tensor.dim() == 1 or name.endswith("bias"):
            tensor.add_(0.2 * torch.randn_like(tensor))


def make_model(family, folder=None, **changes):
    keys = copy.deepcopy(COMMON | FAMILIES[family] | changes)
    config = transformers.AutoConfig.for_model(family, **keys)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    randomize_vectors(model)
    if folder:
        model.save_pretrained(folder)
    return model


def load_model(folder, dtype=torch.float32):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def logits_of(model):
    with torch.no_grad():
        return model(torch.arange(7, 290, 9)[None], use_cache=False).logits


def train_both(model, settings, folder, ranks=1):
    """Trains `model` in place, and turnout on the same tokens. Losses and norms must agree."""
    tokens = torch.randint(300, (STEPS * BATCH * SEQ_LEN + 1,))
    got = train(EXACT | {"data": write_shard(folder / "tokens.bin", tokens)} | settings, ranks)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=0.05, betas=(0.9, 0.99), eps=0.1)
    for line, batch in zip(got, tokens.unfold(0, SEQ_LEN + 1, SEQ_LEN).split(BATCH), strict=True):
        logits = model(batch[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in trained])
        assert [line["loss"], line["grad_norm"]] == pytest.approx(
            [loss.item(), norm.item()], rel=2e-5
        )
        optimizer.step()
        optimizer.zero_grad()


def assert_same_updates(got, want, start):
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert (got[name] - tensor).norm() <= 2e-3 * (tensor - start[name]).norm() + 1e-6, name
