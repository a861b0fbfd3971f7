"""Published low-bit files train as their dequantised values do, or are refused by name."""

import json
import os
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers
from families import EXACT, load_model, logits_of, make_model
from quantizing import CONFIGS, INT4, is_usually_quantized, quantize_folder
from safetensors.torch import load, load_file, save_file
from support import (
    change_json,
    loss_of,
    refusal,
    results,
    running,
    train,
    turnout,
    write_shard,
)

# Only MXFP4 needs whole blocks.
MODELS = {
    "mxfp4": ("gpt_oss", {"hidden_size": 64, "intermediate_size": 32}),
    "fp8": ("deepseek_v3", {"hidden_size": 44, "moe_intermediate_size": 35}),
    "int4": ("qwen3_moe", {"hidden_size": 44, "moe_intermediate_size": 35}),
}
DOWN = "model.layers.1.mlp.experts.0.down_proj.weight"


def make_pair(folder, kind, **options):
    family, sizes = MODELS[kind]
    make_model(family, folder / "plain", **sizes)
    return quantize_folder(folder / "plain", folder / "quantized", kind, **options)


@pytest.fixture
def run(tmp_path):
    data = write_shard(tmp_path / "tokens.bin", torch.randint(300, (400,)))
    return EXACT | {"data": data, "lora.rank": 3, "model": tmp_path / "quantized"}


def assert_same_as_plain(run, folder, ranks=1):
    """Under one layout the two agree exactly. Returns what the quantised run printed."""
    train(run | {"model": folder / "plain", "out": folder / "want"}, ranks)
    said = turnout("train", run | {"out": folder / "got"}, ranks=ranks)
    (got, got_files), (want, want_files) = results(folder / "got"), results(folder / "want")
    for line, wanted in zip(got, want, strict=True):
        assert sum(line.pop("rank_bytes_sent")) <= sum(wanted.pop("rank_bytes_sent"))
        assert line == wanted
    for file, wanted in zip(got_files[:2], want_files[:2], strict=True):
        torch.testing.assert_close(load(file), load(wanted), atol=0, rtol=0)
    return said.stdout + said.stderr


def edit_tensors(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("kind", "layout", "ranks"),
    [
        ("fp8", {}, 1),
        ("mxfp4", {"precision": "bf16", "remat.layers": "true"}, 1),
        ("int4", {"precision": "bf16", "mesh.expert": 2}, 2),
        ("fp8", {"mesh.fsdp": 3, "batch": 3}, 3),
        ("mxfp4", {"mesh.fsdp": 2, "mesh.stage": 2}, 4),
        ("int4", {"mesh.fsdp": 2, "sharding.*.experts.*_proj": "[[],[],fsdp]"}, 2),
        ("fp8", {"device": "emulator", "mesh.fsdp": 2, "sharding.*_proj.weight": "[[],fsdp]"}, 1),
        ("mxfp4", {"device": "emulator", "precision": "bf16"}, 1),
        ("int4", {"device": "emulator", "experts_device": "cpu"}, 1),
    ],
    ids=str,
)
def test_lora_trains_through_them(tmp_path, run, kind, layout, ranks):
    make_pair(tmp_path, kind)
    said = assert_same_as_plain(run | layout, tmp_path, ranks)
    assert f"% of the parameters in {kind}" in said.lower()


@pytest.mark.parametrize(
    ("kind", "scale_type"),
    [("fp8", torch.bfloat16), ("fp8", torch.float8_e8m0fnu), ("int4", torch.float16)],
    ids=str,
)
def test_scales_of_every_type_are_exact(tmp_path, run, kind, scale_type):
    make_pair(tmp_path, kind, scale_type=scale_type)
    assert_same_as_plain(run, tmp_path)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_fused_stacks_are_held_as_they_are_stored(tmp_path, run, is_transposed):
    model = make_model("qwen3_moe", hidden_size=44, moe_intermediate_size=35)
    model.save_pretrained(tmp_path / "plain", save_original_format=False)
    if is_transposed:
        edit_tensors(
            tmp_path / "plain",
            lambda all: all.update({k: v.mT.contiguous() for k, v in all.items() if v.dim() == 3}),
        )
    quantize_folder(tmp_path / "plain", tmp_path / "quantized", "fp8")
    assert "quantised:" in assert_same_as_plain(run, tmp_path)


def test_what_is_only_partly_quantised_is_dequantised(tmp_path, run):
    def is_chosen(kind, name):
        is_left_out = "k_proj" in name or "0.mlp.experts.2." in name
        return (is_usually_quantized(kind, name) or name == "lm_head.weight") and not is_left_out

    make_pair(tmp_path, "int4", is_chosen=is_chosen)
    assert_same_as_plain(run, tmp_path)


@pytest.mark.parametrize("kind", MODELS)
def test_whole_training_scoring_and_generating_start_from_their_values(tmp_path, run, kind):
    quantized, plain = make_pair(tmp_path, kind), tmp_path / "plain"
    assert loss_of(quantized, run["data"]) == loss_of(plain, run["data"])
    sample = {"prompt_ids": "5,8", "tokens": 8}
    assert turnout("generate", sample, quantized).stdout == (
        turnout("generate", sample, plain).stdout
    )
    whole = run | {"lora.rank": 0}
    train(whole | {"out": tmp_path / "got", "steps": 1})
    assert "quantised" not in assert_same_as_plain(whole, tmp_path)
    assert "quantization_config" not in (tmp_path / "got/model/config.json").read_text()
    assert logits_of(load_model(tmp_path / "got/model")).equal(
        logits_of(load_model(tmp_path / "want/model"))
    )


@pytest.mark.parametrize("kind", MODELS)
def test_the_adapter_loads_in_peft_and_merges_into_bf16(tmp_path, run, kind):
    make_pair(tmp_path, kind)
    train(run | {"out": tmp_path / "run", "steps": 1})
    train(run | {"out": tmp_path / "run"})
    adapted = peft.PeftModel.from_pretrained(
        load_model(tmp_path / "plain"), tmp_path / "run/adapter"
    )
    turnout("export", {"out": tmp_path / "exact", "save_dtype": "f32"}, tmp_path / "run")
    got = logits_of(load_model(tmp_path / "exact"))
    torch.testing.assert_close(got, logits_of(adapted), atol=1e-4, rtol=0)

    turnout("export", {}, tmp_path / "run")
    config = json.loads((tmp_path / "run/merged/config.json").read_text())
    assert (config["dtype"], config.get("quantization_config")) == ("bfloat16", None)
    merged = load_file(tmp_path / "run/merged/model.safetensors")
    for name, exact in load_file(tmp_path / "exact/model.safetensors").items():
        assert merged[name].equal(exact.bfloat16() if is_usually_quantized(kind, name) else exact)


@pytest.mark.parametrize(
    ("kind", "family", "config"),
    [("mxfp4", "gpt_oss", "Mxfp4Config"), ("fp8", "qwen3_moe", "FineGrainedFP8Config")],
)
def test_peft_loads_the_adapter_on_the_original_files(tmp_path, run, kind, family, config):
    sizes = {"moe_intermediate_size": 32} if family == "qwen3_moe" else {}
    make_model(family, tmp_path / "plain", hidden_size=64, intermediate_size=32, **sizes)
    quantize_folder(tmp_path / "plain", run["model"], kind)
    train(run | {"out": tmp_path / "run"})
    base = transformers.AutoModelForCausalLM.from_pretrained(
        run["model"],
        dtype=torch.float32,
        experts_implementation="eager",
        quantization_config=getattr(transformers, config)(dequantize=True),
    )
    adapted = peft.PeftModel.from_pretrained(base.float(), tmp_path / "run/adapter")
    turnout("export", {"out": tmp_path / "merged", "save_dtype": "f32"}, tmp_path / "run")
    want = logits_of(load_model(tmp_path / "merged"))
    torch.testing.assert_close(logits_of(adapted), want, atol=1e-4, rtol=0)


def test_a_quantised_layer_that_is_only_carried_is_dequantised_in_the_result(tmp_path, run):
    make_model("qwen3_moe", tmp_path / "plain")
    name = "mtp.layers.0.mlp.up_proj.weight"
    edit_tensors(tmp_path / "plain", lambda all: all.update({name: torch.randn(7, 40)}))
    quantize_folder(tmp_path / "plain", tmp_path / "quantized", "fp8")
    for steps in (1, 2):
        train(run | {"lora.rank": 0, "out": tmp_path / "run", "steps": steps})
    got = load_file(tmp_path / "run/model/model.safetensors")
    want = load_file(tmp_path / "plain/model.safetensors")
    assert got.keys() == want.keys()
    assert got[name].equal(want[name].bfloat16())


def test_a_plan_from_the_config_alone_has_what_the_run_holds(tmp_path, run):
    def is_chosen(kind, name):
        return is_usually_quantized(kind, name) and "self_attn" not in name

    quantized = make_pair(tmp_path, "int4", is_chosen=is_chosen)
    keys = CONFIGS["int4"] | {"ignore": ["lm_head", "re:.*self_attn.*"]}
    change_json(quantized / "config.json", quantization_config=keys, dtype="bfloat16")
    bare = run | {"model": quantized / "config.json"}
    plan = json.loads(turnout("plan", bare, "--json").stdout)
    held = {each["name"].split(".", 3)[-1] for each in plan["tensors"] if each["quantized"]}
    assert held == {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    stored = load_file(quantized / "model.safetensors")
    in_files = sum(each.nbytes for name, each in stored.items() if not name.endswith("_shape"))
    assert plan["ranks"][0]["weights_bytes"] == in_files + plan["ranks"][0]["gradients_bytes"]


def test_codes_are_mapped_and_a_file_that_changes_under_them_is_noticed(tmp_path, run):
    file = make_pair(tmp_path, "mxfp4") / "model.safetensors"
    endless = run | {"out": tmp_path / "run", "steps": 10**6, "optimizer.lr": 1e-6}
    with running(endless) as (process, [pid]):
        assert str(file) in Path(f"/proc/{pid}/maps").read_text()
        os.utime(file)
        process.send_signal(signal.SIGTERM)
        process.communicate()
    [checkpoint] = (tmp_path / "run/checkpoints").iterdir()
    with running(endless, until_step=int(checkpoint.name[5:]) + 300) as (process, _):
        with file.open("r+b") as opened:
            opened.seek(-1, os.SEEK_END)
            opened.write(b"\0")
        process.send_signal(signal.SIGTERM)
        assert "changed while it was in use" in process.communicate()[1]
    assert [*(tmp_path / "run/checkpoints").iterdir()] == [checkpoint]


def with_nan_code(codes):
    codes.view(torch.uint8)[2, 3] = 0xFF
    return codes


@pytest.mark.parametrize(
    ("kind", "name", "edit", "cause"),
    [
        ("fp8", f"{DOWN}_scale_inv", None, "is missing"),
        ("fp8", f"{DOWN}_scale_inv", lambda x: x[1:], "has shape [10, 2]"),
        ("fp8", f"{DOWN}_scale_inv", lambda x: x / 0, "NaN or infinity"),
        ("fp8", f"{DOWN}_scale_inv", lambda x: x.double(), "F64"),
        ("fp8", DOWN, with_nan_code, "holds NaN"),
        ("fp8", DOWN, lambda x: x.to(torch.float8_e5m2), "F8_E5M2"),
        ("int4", f"{DOWN}_scale", None, "is missing"),
        ("int4", f"{DOWN}_shape", None, "is missing"),
        ("int4", f"{DOWN}_shape", lambda x: -x, "no matrix"),
        ("int4", f"{DOWN}_packed", lambda x: x[:, 1:], "has shape [44, 4]"),
        ("mxfp4", "model.layers.0.mlp.experts.down_proj_scales", None, "is missing"),
        ("mxfp4", "model.layers.0.mlp.experts.down_proj_scales", lambda x: x | 255, "NaN"),
        ("mxfp4", "model.layers.0.mlp.experts.down_proj_blocks", lambda x: x[..., :8], "shape"),
    ],
)
def test_a_bad_part_is_refused_by_name(tmp_path, run, kind, name, edit, cause):
    def damage(tensors):
        tensor = tensors.pop(name)
        tensors.update({name: edit(tensor).contiguous()} if edit else {})

    edit_tensors(make_pair(tmp_path, kind), damage)
    line = refusal("train", run | {"out": tmp_path / "run"})
    assert name in line
    assert cause in line


def int4_with(**changes):
    return CONFIGS["int4"] | {"config_groups": {"a": {"weights": INT4 | changes}}}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"quant_method": "awq"}, 'quant_method is "awq"'),
        ({"load_in_4bit": True}, "quant_method is null"),
        (CONFIGS["fp8"] | {"weight_block_size": None}, "weight_block_size is null"),
        (CONFIGS["fp8"] | {"activation_scheme": "static"}, "activation_scheme"),
        (CONFIGS["int4"] | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (int4_with(symmetric=False), "symmetric is false"),
        (int4_with(num_bits=8), "num_bits is 8"),
        (int4_with(actorder="group"), "actorder"),
        (int4_with(group_size=16), "group_size is 16"),
    ],
)
def test_another_format_is_refused_by_name_and_planned_in_bf16(tmp_path, run, keys, cause):
    make_model("qwen3_moe", run["model"])
    change_json(run["model"] / "config.json", quantization_config=keys)
    assert cause in refusal("train", run | {"out": tmp_path / "run"})
    assert "plans a bf16 copy" in turnout("plan", run).stderr
