"""Small random models of every family, and training them in PyTorch."""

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
    "deepseek_v3": {
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 10,
        "n_group": 3,
        "topk_group": 2,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 12,
        "kv_lora_rank": 10,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 5,
        "v_head_dim": 7,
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


def make_model(family, folder=None, **changes):
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor.add_(0.2 * torch.randn_like(tensor))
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
