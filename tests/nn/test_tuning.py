"""LoRA beside PEFT, freezing, and merging."""

import copy
import json
import shutil

import peft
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
from safetensors.torch import load_file
from support import ROOT, metrics, refusal, train, turnout, write_shard


def with_adapter(base, adapter):
    model = peft.PeftModel.from_pretrained(load_model(base), adapter, is_trainable=True)
    stored = load_file(adapter / "adapter_model.safetensors")
    assert peft.get_peft_model_state_dict(model).keys() == stored.keys()
    return model, stored


@pytest.fixture
def lora(tmp_path):
    """The settings of a short run on Qwen2-MoE."""
    make_model("qwen2_moe", tmp_path / "base")
    data = write_shard(tmp_path / "a.bin", torch.randint(300, (1000,)))
    return {
        "model": tmp_path / "base",
        "data": data,
        "out": tmp_path / "run",
        "seq_len": 10,
        "lora.rank": 2,
        "optimizer.lr": 0.01,
    }


CASES = [
    *((family, {}, {}, 1) for family in FAMILIES if family not in ("qwen2", "qwen3")),
    (
        "qwen2_moe",
        {"lora.targets": "k_proj,router,shared_expert.up_proj,experts.down_proj"},
        {"remat.save_factor": 0.5},
        1,
    ),
    (
        "granitemoe",
        {"lora.targets": "q_proj,v_proj,router,gate_up_proj"},
        {"mesh.stage": 2, "mesh.data": 2},
        4,
    ),
    ("gpt_oss", {}, {"mesh.expert": 2, "remat.layers": "true"}, 2),
    ("deepseek_v3", {}, {"mesh.fsdp": 2, "remat.layers": "true"}, 2),
    ("mixtral", {"lora.targets": "w1,w2,w3"}, {"mesh.stage": 2, "mesh.expert": 2}, 4),
    (
        "qwen2_moe",
        {},
        {
            "mesh.expert": 2,
            "sharding.*_proj": "[expert, [], []]",
            "remat.layers": "true",
            "dispatcher": "all_gather",
        },
        2,
    ),
]


@pytest.mark.parametrize(("family", "targets", "layout", "ranks"), CASES, ids=str)
def test_an_adapter_trains_and_merges_as_in_peft(tmp_path, family, targets, layout, ranks):
    base, first = tmp_path / "base", tmp_path / "first"
    plain = logits_of(make_model(family, base))
    # A first run makes both factors nonzero.
    data = write_shard(tmp_path / "a.bin", torch.randint(300, (100,)))
    lines = train(
        EXACT
        | {
            "model": base,
            "data": data,
            "out": first,
            "lora.rank": 3,
            "lora.alpha": 5,
            "optimizer.eps": 1e-8,
        }
        | targets
    )
    model, start = with_adapter(base, first / "adapter")
    assert all(tensor.abs().max() > 0 for tensor in start.values())
    assert (logits_of(model) - plain).abs().max() > 0.1
    assert lines[0]["rank_params"] == [
        sum(
            tensor.numel()
            for tensor in [
                *model.parameters(),
                *(b for n, b in model.named_buffers() if n.endswith(("bias", "layer_scalar"))),
            ]
        )
    ]

    train_both(
        model, {"model": first / "adapter", "out": tmp_path / "run"} | layout, tmp_path, ranks
    )
    trained, stored = with_adapter(base, tmp_path / "run" / "adapter")
    assert_same_updates(stored, peft.get_peft_model_state_dict(model), start)
    assert not (tmp_path / "run" / "model").exists()
    turnout("export", {}, tmp_path / "run")
    torch.testing.assert_close(
        logits_of(load_model(tmp_path / "run" / "merged")), logits_of(trained), atol=1e-4, rtol=0
    )


def test_a_deep_models_adapter_loads_in_peft(tmp_path, lora):
    """PEFT shortens a long list of targets, and then reads short names in its own way."""
    make_model("qwen2_moe", lora["model"], num_hidden_layers=5, mlp_only_layers=[0])
    train(lora | {"steps": 2, "save_dtype": "f32"})
    turnout("export", {"out": tmp_path / "merged"}, lora["out"] / "adapter")
    model, _ = with_adapter(lora["model"], lora["out"] / "adapter")
    torch.testing.assert_close(
        logits_of(load_model(tmp_path / "merged")), logits_of(model), atol=1e-4, rtol=0
    )


def test_pefts_own_adapter_is_read_unless_it_is_not_plain(tmp_path, lora):
    config = peft.LoraConfig(
        r=2,
        use_rslora=True,
        init_lora_weights=False,
        target_modules=["v_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = peft.get_peft_model(load_model(lora["model"]), config)
    model.save_pretrained(tmp_path / "theirs")
    turnout("export", {"out": tmp_path / "merged"}, tmp_path / "theirs")
    torch.testing.assert_close(
        logits_of(load_model(tmp_path / "merged")), logits_of(model), atol=1e-4, rtol=0
    )
    file = tmp_path / "theirs" / "adapter_config.json"
    stored = json.loads(file.read_text())
    for key, value in [
        ("use_dora", True),
        ("init_lora_weights", "pissa"),
        ("peft_type", "IA3"),
    ]:
        file.write_text(json.dumps(stored | {key: value}))
        assert f"{key} is" in refusal("eval", {"data": lora["data"]}, tmp_path / "theirs")


def test_by_default_it_takes_an_epoch_holds_some_out_and_spares_the_router(lora):
    del lora["optimizer.lr"]
    said = turnout("train", lora).stdout
    lines = metrics(lora["out"])
    assert len(lines) == 12  # 95 of 99 sequences, 8 at a time
    assert max(line["lr"] for line in lines) == 2e-4
    assert all(
        word in said for word in ("in memory", "disk:", "4 of 99 sequences held out", " left")
    )
    adapted = {
        name.split(".")[-3]
        for name in load_file(lora["out"] / "adapter" / "adapter_model.safetensors")
    }
    assert adapted == {
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
        "gate_proj",
        "up_proj",
        "down_proj",
        "experts",
        "base_layer",
    }
    scored = json.loads(turnout("eval", lora, "--json").stdout)
    assert (scored["loss"], scored["tokens"]) == (
        pytest.approx(lines[-1]["val_loss"], rel=1e-6),
        40,
    )
    before = json.loads(
        turnout(
            "eval",
            {"data": lora["data"], "seq_len": 10, "val_fraction": 0.04},
            lora["model"],
            "--json",
        ).stdout
    )
    assert lines[0]["start_val_loss"] == pytest.approx(before["loss"], rel=1e-6)


def test_frozen_weights_take_two_bytes_each(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "olmoe"}')
    plan = json.loads(turnout("plan", {"model": tmp_path, "lora.rank": 1}, "--json").stdout)
    trained = sum(
        torch.Size(tensor["shape"]).numel() for tensor in plan["tensors"] if tensor["trained"]
    )
    assert 0 < trained < plan["parameters"] / 500
    assert plan["ranks"][0]["peak_bytes"] < 2.2 * plan["parameters"]


def test_a_resume_is_exact_and_needs_the_same_base_wherever_it_is(tmp_path, lora):
    lora |= {"steps": 4, "optimizer.schedule": "constant"}
    train(lora | {"out": tmp_path / "whole"})
    train(lora | {"steps": 2})
    assert "its lora.rank is 2, not 3" in refusal("train", lora | {"lora.rank": 3})
    assert "its lora.rank is 2, not 0" in refusal(
        "train", {key: value for key, value in lora.items() if key != "lora.rank"}
    )
    moved = shutil.move(lora["model"], tmp_path / "moved")
    assert "base model is not at" in refusal("train", lora)
    make_model("qwen2_moe", lora["model"])
    assert "trained on other weights" in refusal("train", lora)
    assert "trained on other weights" in refusal("export", {}, lora["out"])
    train(lora | {"model": moved})
    files = [
        run / "adapter" / "adapter_model.safetensors" for run in (lora["out"], tmp_path / "whole")
    ]
    assert files[0].read_bytes() == files[1].read_bytes()
    turnout("export", {}, lora["out"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lora.targets": "q_porj"}, "'q_porj' matches no matrix"),
        ({"lora.targets": "lm_head"}, "'lm_head' matches no matrix"),
        ({"lora.targets": "up_proj"}, "only half of"),
        ({"freeze": "rooter"}, "'rooter' matches no parameter"),
        ({"freeze": "layers"}, "nothing to train"),
        ({"lora.rank": 0, "lora.alpha": 4}, "lora.rank is not"),
        ({"model": "tiny"}, "no weights to adapt"),
        ({"mtp.depth": 1}, "cannot hold MTP layers"),
        ({"router.bias_rate": 0.1}, "cannot hold the balancing bias"),
        ({"router.normalize": "true"}, "cannot hold a change of router"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused(lora, changes, words):
    assert words in refusal("train", lora | changes)
    assert not lora["out"].exists()


@pytest.mark.parametrize("layout", [{}, {"mesh.stage": 2, "mesh.fsdp": 2}], ids=str)
def test_frozen_parameters_stay_and_the_others_train_as_in_pytorch(tmp_path, layout):
    model = make_model("granitemoe", tmp_path / "start", attention_bias=True)
    start = copy.deepcopy(model.state_dict())
    frozen = (
        "router",
        "embed_tokens",
        "q_proj",
        "layers.1.block_sparse_moe.experts.down_proj",
        "input_layernorm",
    )
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not any(part in name for part in frozen)
    settings = {"model": tmp_path / "start", "out": tmp_path / "run", "freeze": ",".join(frozen)}
    train_both(model, settings | layout, tmp_path, ranks=4 if layout else 1)
    assert_same_updates(
        load_model(tmp_path / "run" / "model").state_dict(), model.state_dict(), start
    )


def test_frozen_bf16_weights_are_saved_unchanged(tmp_path, lora):
    make_model("qwen2_moe").bfloat16().save_pretrained(lora["model"])
    for steps in (1, 2):
        train(
            lora
            | {
                "lora.rank": 0,
                "freeze": "experts",
                "steps": steps,
                "microbatch": 4,
                "mesh.data": steps,
            },
            ranks=steps,
        )
    before, after = (
        load_file(folder / "model.safetensors") for folder in (lora["model"], lora["out"] / "model")
    )
    assert all(torch.equal(before[name], after[name]) == (".experts." in name) for name in before)


def test_a_stored_lora_run_resumes(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "lora-v1", tmp_path / "copy")
    settings = {
        "model": "base",
        "data": "chats.jsonl.tokens",
        "out": "run",
        "lora.rank": 2,
        "seq_len": 64,
        "precision": "f32",
        "steps": 3,
    }
    optimizer = {"optimizer.schedule": "constant", "optimizer.lr": 0.05}
    turnout("train", settings | optimizer, cwd=folder)
    want = json.loads((folder / "third_step.json").read_text())
    assert {key: metrics(folder / "run")[2][key] for key in want} == pytest.approx(want, rel=1e-4)


def test_layers_may_adapt_different_expert_matrices(tmp_path, lora):
    targets = "layers.0.mlp.experts,layers.1.mlp.experts.gate_up_proj"
    train(lora | {"lora.targets": targets, "steps": 2})
    turnout("export", {}, lora["out"])
    model, _ = with_adapter(lora["model"], lora["out"] / "adapter")
    ids = torch.randint(300, (1, 10))
    merged = load_model(lora["out"] / "merged")
    torch.testing.assert_close(merged(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["full", "continued", "respelled"])
def test_eval_with_a_training_commands_flags_scores_its_result(tmp_path, lora, kind, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {key: lora[key] for key in ("model", "data", "seq_len", "optimizer.lr")}
    settings |= {"steps": 2, "precision": "f32", "save_dtype": "f32"} | (
        {"val_fraction": 0.1} if kind == "full" else {"lora.rank": 2}
    )
    if kind == "continued":
        train(settings | {"out": "first"})
        settings["model"] = "first/adapter"
        del settings["lora.rank"]
    turnout("train", settings)
    if kind == "respelled":
        settings["model"] = "./base/"
    result = json.loads(turnout("eval", settings, "--json").stdout)
    assert result["loss"] == pytest.approx(metrics(tmp_path / "runs/a")[-1]["val_loss"], rel=1e-6)
