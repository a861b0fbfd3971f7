"""Every family, as it is published, beside transformers."""

import copy
import json

import pytest
import torch
from families import (
    EXACT,
    FAMILIES,
    assert_same_updates,
    load_model,
    logits_of,
    make_model,
    train_both,
)
from safetensors.torch import load_file, save_file
from support import loss_of, refusal, train, turnout, write_shard
from turnout._helper.prepared_file import PreparedWriter

YARN = {
    "rope_type": "yarn",
    "rope_theta": 50.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
STAGES_AND_EXPERTS = {"mesh.stage": 2, "mesh.expert": 2, "remat.layers": "true"}
VARIANTS = [
    ("qwen3_moe", {"attention_bias": True, "rope_parameters": YARN, **WINDOW}),
    (
        "qwen2_moe",
        {"norm_topk_prob": True, "num_hidden_layers": 3, "mlp_only_layers": [1], **WINDOW},
    ),
    ("mixtral", {"sliding_window": 4, "head_dim": 10}),
    ("olmoe", {"norm_topk_prob": True, "pad_token_id": 1, "num_key_value_heads": None}),
    (
        "deepseek_v3",
        {
            "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0, "beta_fast": 2.0},
            "attention_bias": True,
            "n_shared_experts": 2,
        },
    ),
    (
        "deepseek_v3",
        {
            "q_lora_rank": None,
            "rope_interleave": False,
            "norm_topk_prob": False,
            "n_group": 1,
            "topk_group": 1,
        },
    ),
    ("olmoe", {"clip_qkv": 0.9}),
    (
        "deepseek_v2",
        {
            "topk_method": "group_limited_greedy",
            "n_group": 3,
            "topk_group": 1,
            "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
        },
    ),
    ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}),
    ("qwen3_next", {"attention_bias": True, "mlp_only_layers": [0], "rope_parameters": YARN}),
    ("gemma4_text", {"enable_moe_block": False, "attention_k_eq_v": False}),
    ("lfm2_moe", {"conv_bias": True, "use_expert_bias": False, "layer_types": ["conv", "conv"]}),
    (
        "granitemoehybrid",
        {
            "num_local_experts": 0,
            "position_embedding_type": "rope",
            "mamba_n_groups": 2,
            "mamba_proj_bias": True,
            "time_step_limit": (0.9, 1.5),
        },
    ),
    (
        "nemotron_h",
        {
            "moe_latent_size": 9,
            "time_step_min": 0.02,
            "time_step_limit": (0.02, float("inf")),
            "use_conv_bias": False,
        },
    ),
    ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    (
        "qwen2",
        {
            "max_window_layers": 1,
            "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 90.0},
            **WINDOW,
        },
    ),
    (
        "qwen3",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": YARN | {"truncate": False, "attention_factor": 1.3},
            **WINDOW,
        },
    ),
]


def names_in(folder):
    return {name for file in folder.glob("*.safetensors") for name in load_file(file)}


@pytest.mark.parametrize(
    ("family", "changes"),
    [*((name, {}) for name in FAMILIES), *VARIANTS],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else value,
)
def test_it_trains_exports_and_generates_as_transformers_does(tmp_path, family, changes):
    model = make_model(family, tmp_path / "start", **changes)
    start = copy.deepcopy(model.state_dict())
    train_both(model, {"model": tmp_path / "start", "out": tmp_path / "run"}, tmp_path)
    trained = load_model(tmp_path / "run" / "model")
    assert_same_updates(trained.state_dict(), model.state_dict(), start)
    torch.testing.assert_close(logits_of(trained), logits_of(model), atol=1e-3, rtol=0)
    assert names_in(tmp_path / "run" / "model") == names_in(tmp_path / "start")

    greedy = {"prompt_ids": "5,6,7", "tokens": 9, "temperature": 0, "precision": "f32"}
    ids = torch.tensor(
        [int(word) for word in turnout("generate", greedy, tmp_path / "run").stdout.split()]
    )
    assert (
        trained(ids[None], use_cache=False).logits[0, 2:-1].argmax(-1).tolist() == ids[3:].tolist()
    )


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        *((name, {}, STAGES_AND_EXPERTS) for name in ("deepseek_v3", "granitemoe", "qwen2_moe")),
        *((name, {}, STAGES_AND_EXPERTS) for name in ("gemma4_text", "gpt_oss")),
        ("qwen3_next", {}, {"mesh.stage": 2, "mesh.fsdp": 2, "pipeline.schedule": "zero_bubble"}),
        ("nemotron_h", {"moe_latent_size": 9}, STAGES_AND_EXPERTS),
    ],
    ids=str,
)
def test_it_trains_alike_on_ranks(tmp_path, family, changes, layout):
    model = make_model(family, tmp_path / "start", **changes)
    train_both(
        model, {"model": tmp_path / "start", "out": tmp_path / "run"} | layout, tmp_path, ranks=4
    )


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "granitemoehybrid", "lfm2_moe"])
def test_packed_documents_have_the_loss_and_gradient_that_they_have_alone(tmp_path, family):
    """transformers' CPU path leaks between documents, so it takes them one at a time."""
    model = make_model(family, tmp_path / "start", max_position_embeddings=256)
    documents = [torch.randint(300, (length,)) for length in (3, 140, 2, 65, 9)]
    with (tmp_path / "a.tokens").open("wb") as file:
        writer = PreparedWriter(file)
        for document in documents:
            writer.add(document.tolist())
        writer.finish(True, {})
    given = {"model": tmp_path / "start", "data": tmp_path / "a.tokens", "out": tmp_path / "run"}
    [line] = train(EXACT | given | {"steps": 1, "batch": 1, "seq_len": 256})
    logits = torch.cat([model(ids[None, :-1], use_cache=False).logits[0] for ids in documents])
    loss = torch.nn.functional.cross_entropy(logits, torch.cat([ids[1:] for ids in documents]))
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert [line["loss"], line["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=2e-5)


@pytest.mark.parametrize(
    ("family", "width"), [("mixtral", 24), ("mixtral", 12), ("granitemoe", 20)]
)
def test_every_way_of_storing_experts_is_read_and_its_names_are_kept(tmp_path, family, width):
    model = make_model(family, intermediate_size=width).half()
    data = write_shard(tmp_path / "a.bin", torch.randint(300, (200,)))
    model.save_pretrained(tmp_path / "sharded", max_shard_size=5000)
    for name in ("fused", "transposed"):
        model.save_pretrained(tmp_path / name, save_original_format=False)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, tmp_path / "fused" / "model.safetensors")
    tensors = {
        name: tensor.mT.contiguous() if tensor.dim() == 3 else tensor
        for name, tensor in tensors.items()
    }
    save_file(
        tensors | {"model.rotary_emb.inv_freq": torch.ones(3)},
        tmp_path / "transposed" / "model.safetensors",
    )
    assert len({loss_of(tmp_path / name, data) for name in ("sharded", "fused", "transposed")}) == 1

    for name in ("sharded", "fused"):
        for steps in (1, 2):  # A resume has only the checkpoint to go by.
            train(
                {
                    "model": tmp_path / name,
                    "data": data,
                    "out": tmp_path / f"{name}-run",
                    "steps": steps,
                    "seq_len": 8,
                }
            )
        assert names_in(tmp_path / f"{name}-run" / "model") == names_in(tmp_path / name)


def test_a_config_in_the_old_style_means_the_same(tmp_path):
    make_model(
        "deepseek_v3", tmp_path, rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    )
    data = write_shard(tmp_path / "a.bin", torch.randint(300, (60,)))
    before, config = loss_of(tmp_path, data), json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    rope["type"] = rope.pop("rope_type")
    config |= {
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": rope,
        "torch_dtype": config.pop("dtype"),
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "ep_size": 1,
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert loss_of(tmp_path, data) == before
    for key, value in [
        ("scoring_func", "softmax"),
        ("n_group", 4),
        ("num_key_value_heads", 2),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
        assert f"{key} is" in refusal("eval", {"data": data}, tmp_path)


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("mixtral", "normalize=false"),
        ("deepseek_v3", "scale=1"),
        ("gemma4_text", "scale=2"),
        ("nemotron_h", "scale=2"),
        ("gpt_oss", "scale=2"),
        ("lfm2_moe", "scale=2"),
    ],
)
def test_a_router_that_the_family_cannot_express_loads_only_here(tmp_path, family, setting):
    model = make_model(family, tmp_path / "start")
    data = write_shard(tmp_path / "a.bin", torch.randint(300, (200,)))
    settings = {
        "model": tmp_path / "start",
        "data": data,
        "val_data": data,
        "out": tmp_path / "run",
        "steps": 1,
        "seq_len": 8,
        "precision": "f32",
        "save_dtype": "f32",
    }
    assert "cannot express" in turnout("train", settings, f"--router.{setting}").stderr
    logged = json.loads((tmp_path / "run" / "metrics.jsonl").read_text())["val_loss"]
    assert loss_of(tmp_path / "run", data) == pytest.approx(logged, rel=1e-6)
    with pytest.raises(Exception, match="only turnout"):
        type(model).from_pretrained(tmp_path / "run" / "model")


@pytest.mark.parametrize(
    ("family", "changes", "every", "becomes"),
    [
        ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}, 1, "mixtral"),
        ("llama", {"head_dim": 10}, 2, "qwen2_moe"),
        ("qwen2", {"max_window_layers": 1, **WINDOW}, 1, "qwen2_moe"),
        ("qwen3", {"attention_bias": True}, 2, "qwen3_moe"),
    ],
)
def test_an_upcycled_model_has_the_dense_ones_logits(tmp_path, family, changes, every, becomes):
    dense = make_model(family, tmp_path / "dense", **changes)
    turnout(
        "upcycle",
        {"out": tmp_path / "moe", "experts": 5, "top_k": 3, "every": every},
        tmp_path / "dense",
    )
    sparse = load_model(tmp_path / "moe")
    assert sparse.config.model_type == becomes
    assert [hasattr(layer.mlp, "experts") for layer in sparse.model.layers] == [every == 1, True]
    assert sparse.model.layers[1].mlp.gate.weight.std() > 0.01
    torch.testing.assert_close(logits_of(sparse), logits_of(dense), atol=2e-5, rtol=0)
    assert "already an MoE" in refusal("upcycle", {"out": tmp_path / "again"}, tmp_path / "moe")
    assert "not an empty folder" in refusal(
        "upcycle", {"out": tmp_path / "moe"}, tmp_path / "dense"
    )


def test_what_the_sparse_family_cannot_express_is_not_upcycled(tmp_path):
    make_model("llama", tmp_path / "dense", attention_bias=True)
    assert "attention biases" in refusal("upcycle", {"out": tmp_path / "moe"}, tmp_path / "dense")
    assert not (tmp_path / "moe").exists()
