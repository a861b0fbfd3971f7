"""`export --adapter` changes an adapter's form, and not what it does.

tests/slow/test_serving.py gives the same forms to llama.cpp and vLLM themselves.
"""

import json
import shutil

import pytest
import torch
from adapters import STACKS, peft_adapter, weight_changes
from safetensors.torch import load_file, save_file
from support import ROOT, loss_of, refusal, train, turnout, write_shard

WEIGHTS = "adapter_model.safetensors"
ATTENTION = ["q_proj", "v_proj"]
WHOLE = {"target_modules": ATTENTION, "target_parameters": STACKS}


def served_changes(folder):
    """By module, B · A at the one scale that servers apply."""
    config = json.loads((folder / "adapter_config.json").read_text())
    assert not {"rank_pattern", "alpha_pattern"} & config.keys()
    tensors, changes = load_file(folder / WEIGHTS), {}
    for name in [name for name in tensors if name.endswith(".lora_A.weight")]:
        a, b = tensors.pop(name), tensors.pop(name.replace("lora_A", "lora_B"))
        assert a.shape[-2] == config["r"]
        module = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        changes[module] = config["lora_alpha"] / config["r"] * b @ a
    assert not tensors
    return changes


def split(changes, family, parts):
    """`parts` name gate, up and down within a layer. Each {} is an expert, and "" is no module."""
    wanted = {}
    for name, change in changes.items():
        layer = ".".join(name.split(".")[:3])
        if ".experts." not in name:
            wanted[name.removesuffix(".weight")] = change
            continue
        stack = change.mT if family == "gpt_oss" else change
        if name.endswith("down_proj"):
            pieces = {parts[2]: stack}
        elif not parts[0]:
            pieces = {parts[1]: stack}
        else:
            halves = (stack[:, ::2], stack[:, 1::2]) if family == "gpt_oss" else stack.chunk(2, 1)
            pieces = dict(zip(parts, halves, strict=False))
        for part, piece in pieces.items():
            each = enumerate(piece) if "{}" in part else [(None, piece)]
            wanted |= {f"{layer}.{part.format(expert)}": matrix for expert, matrix in each}
    return wanted


def within(stem, *names):
    return [name and f"{stem}.{name}" for name in names]


USUAL, MIXTRALS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
FORMS = {
    ("qwen3_moe", "vllm"): within("mlp.experts.{}", *USUAL),
    ("mixtral", "sglang"): within("block_sparse_moe.experts.{}", *MIXTRALS),
    ("granitemoe", "vllm"): within("block_sparse_moe.experts.{}", *USUAL),
    ("granitemoe", "llama.cpp"): within("block_sparse_moe", "", "input_linear", "output_linear"),
    ("gpt_oss", "vllm"): within("mlp.experts.{}", *MIXTRALS),
    ("gpt_oss", "llama.cpp"): within("block_sparse_moe.experts", *MIXTRALS),
    ("gemma4_text", "vllm"): within("experts.{}", *USUAL),
}


@pytest.fixture
def tokens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Outside a run, an export has its local base at ./base.
    return write_shard(tmp_path / "tokens.bin", torch.randint(300, (200,)))


def export(folder, *words):
    turnout("export", {"out": folder / "served"}, folder / "adapter", "--adapter", *words)
    return folder / "served"


@pytest.mark.parametrize(("family", "server"), FORMS)
def test_each_module_changes_its_weights_as_peft_does(tmp_path, tokens, family, server):
    changes = weight_changes(peft_adapter(tmp_path, family, **WHOLE))
    served = export(tmp_path, "--server", server)
    wanted = split(changes, family, FORMS[family, server])
    torch.testing.assert_close(served_changes(served), wanted)
    assert loss_of(served, tokens) == loss_of(tmp_path / "adapter", tokens)


def test_ranks_and_scales_become_one_and_a_missing_projection_is_zero(tmp_path, tokens):
    options = {
        "target_modules": ATTENTION,
        "target_parameters": ["experts.gate_up_proj", "mlp.gate.weight"],
        "rank_pattern": {"v_proj": 5, r"layers\.1\..*gate_up_proj": 3},
        "alpha_pattern": {"q_proj": 7},
        "use_rslora": True,
    }
    changes = weight_changes(peft_adapter(tmp_path, "mixtral", **options))
    for layer in range(2):
        changes[f"model.layers.{layer}.mlp.experts.down_proj"] = torch.zeros(4, 24, 20)
    wanted = split(changes, "mixtral", FORMS["mixtral", "sglang"])
    wanted = {name.replace(".mlp.", ".block_sparse_moe."): each for name, each in wanted.items()}
    served = export(tmp_path)
    torch.testing.assert_close(served_changes(served), wanted)
    assert loss_of(served, tokens) == pytest.approx(loss_of(tmp_path / "adapter", tokens), rel=1e-6)


def test_a_run_is_exported_beside_its_adapter_and_trains_on_from_there(tmp_path, tokens):
    peft_adapter(tmp_path, "granitemoe", **WHOLE)
    settings = {"data": tokens, "seq_len": 10, "steps": 2, "threads": 1}
    train(settings | {"model": tmp_path / "base", "lora.rank": 2, "out": tmp_path / "run"})
    turnout("export", {}, tmp_path / "run", "--adapter")
    for form in ("adapter", "adapter-vllm"):
        turnout(
            "train", settings | {"model": tmp_path / "run" / form, "out": tmp_path / form / "on"}
        )
    first, second = (
        tmp_path / form / "on/adapter" / WEIGHTS for form in ("adapter", "adapter-vllm")
    )
    assert first.read_bytes() == second.read_bytes()


def test_a_stored_export_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/lora-v1", tmp_path / "copy"))
    (tmp_path / "copy/run/base_folder").write_text("../base")
    folders = [ROOT / "tests/fixtures/served-v3", "run"]
    stored, source = (loss_of(folder, "chats.jsonl.tokens") for folder in folders)
    assert stored == source != loss_of("base", "chats.jsonl.tokens")


def test_what_has_no_served_form_is_refused(tmp_path):
    peft_adapter(tmp_path, target_modules=ATTENTION, trainable_token_indices=[3, 4])
    out = {"out": tmp_path / "served"}
    assert "embed_tokens" in refusal("export", out, tmp_path / "adapter", "--adapter")
    assert "whole model" in refusal("export", out, tmp_path / "base", "--adapter")
    assert "--adapter" in refusal("export", out | {"server": "vllm"}, tmp_path / "adapter")
    peft_adapter(tmp_path / "gemma", "gemma4_text", **WHOLE)
    cause = refusal(
        "export", out | {"server": "llama.cpp"}, tmp_path / "gemma/adapter", "--adapter"
    )
    assert "freeze=experts.down_proj" in cause
    assert not (tmp_path / "served").exists()


def test_a_gate_and_an_up_that_no_longer_share_their_a_are_refused(tmp_path, tokens):
    peft_adapter(tmp_path, **WHOLE)
    tensors = load_file(export(tmp_path) / WEIGHTS)
    changed = "base_model.model.model.layers.1.mlp.experts.2.up_proj.lora_A.weight"
    save_file(tensors | {changed: -tensors[changed]}, tmp_path / "served" / WEIGHTS)
    assert changed in refusal("eval", {"data": tokens}, tmp_path / "served")
