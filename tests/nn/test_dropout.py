"""LoRA's dropout, beside PyTorch with the same masks, and under every layout."""

import json

import numpy as np
import peft
import pytest
import torch
from chats import chat_of, make_chat_model, write_jsonl
from families import EXACT, assert_same_updates, load_model, make_model, train_both
from safetensors.torch import load_file
from support import loss_of, metrics, results, settings_in, train, turnout, write_shard

RATE, SEED = 0.3, 5
FIRST_OF_FUSED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def mix(key, counters):
    """SplitMix64."""
    x = key + (np.array(counters, np.uint64, ndmin=1) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def kept(step, name, tokens, width):
    key = np.uint64(0)
    for counter in (SEED, step, *f"dropout {name}".encode()):
        key = mix(key, counter)
    draws = mix(key, np.arange(tokens * -(-width // 4))).astype("<u8").view("<u2")
    return torch.from_numpy(draws.reshape(tokens, -1)[:, :width] >= round(RATE * 2**16))


class Dropout(torch.nn.Module):
    """For one parameter, on all of a step's tokens. Each call is the next step."""

    def __init__(self, name):
        super().__init__()
        self.name, self.step = name.removeprefix("base_model.model."), 0

    def forward(self, x):
        self.step += 1
        return x * self.factors(x.shape[:-1].numel(), x.shape[-1]).view_as(x)

    def factors(self, tokens, width):
        return kept(self.step, self.name, tokens, width) / (1 - RATE)


def replace_moe(name, moe):
    """PEFT has no dropout for a router or stacked experts, so this adds its terms apart."""
    stacks = {each.parameter_name: each for each in (moe.experts, moe.experts.base_layer)}
    wrappers = {"gate.weight": moe.gate} | {f"experts.{k}": each for k, each in stacks.items()}
    dropouts = {key: Dropout(f"{name}.{key}") for key in wrappers}

    def project(key, x):
        """x is [tokens, width], or [experts, tokens, width]."""
        dropout, wrapper = dropouts[key], wrappers[key]
        dropout.step += 1
        dropped = x * dropout.factors(*x.shape[-2:])
        return x @ wrapper.get_param().mT + dropped @ wrapper.get_delta_weight("default").mT

    def forward(hidden):
        x = hidden.flatten(0, 1)
        scores = project("gate.weight", x).softmax(-1)
        weights = scores * (scores >= scores.topk(2).values[:, 1:])
        gate, up = project("experts.gate_up_proj", x).chunk(2, -1)
        outputs = project("experts.down_proj", torch.nn.functional.silu(gate) * up)
        shared = moe.shared_expert_gate(x).sigmoid() * moe.shared_expert(x)
        return (torch.einsum("te,eth->th", weights, outputs) + shared).view_as(hidden)

    moe.forward = forward


def add_dropout(model):
    for name, module in list(model.named_modules()):
        if isinstance(module, peft.tuners.lora.Linear):
            parent, _, own = name.rpartition(".")
            module.lora_dropout["default"] = Dropout(
                f"{parent}.{FIRST_OF_FUSED.get(own, own)}.weight"
            )
        elif hasattr(module, "shared_expert"):
            replace_moe(name, module)


def adapter_of(out):
    return load_file(out / "adapter" / "adapter_model.safetensors")


def start_adapter(base, data, out, **settings):
    """A first run, with no dropout, makes both factors nonzero."""
    lora = {"lora.rank": 3, "lora.alpha": 5, "lora.targets": "all-linear,router"}
    given = {"model": base, "data": data, "out": out, "optimizer.eps": 1e-8}
    train(EXACT | lora | given | settings)
    return out / "adapter"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with a dense MLP, routed experts and a gated shared expert, and its adapter."""
    folder = tmp_path_factory.mktemp("dropout")
    torch.manual_seed(0)
    make_model("qwen2_moe", folder / "base", num_hidden_layers=3, mlp_only_layers=[0])
    data = write_shard(folder / "a.bin", torch.randint(300, (400,)))
    start_adapter(folder / "base", data, folder / "first")
    return folder


@pytest.fixture(scope="module")
def dropping(folder):
    return EXACT | {
        "model": folder / "first" / "adapter",
        "data": folder / "a.bin",
        "batch": 4,
        "seed": SEED,
        "lora.dropout": RATE,
        "threads": 1,
    }


@pytest.fixture(scope="module")
def one_rank(folder, dropping):
    train(dropping | {"out": folder / "one"})
    return folder / "one"


def assert_same_run(out, other, start):
    for got, want in zip(metrics(out), metrics(other), strict=True):
        for key in ("loss", "grad_norm"):
            assert got[key] == pytest.approx(want[key], rel=2e-5)
    assert_same_updates(adapter_of(out), adapter_of(other), adapter_of(start))


def test_the_reference_drops_that_share_of_each_row_and_column_independently():
    masks = [kept(step, name, 2000, 1998).double() for step, name in [(1, "a"), (2, "a"), (1, "b")]]
    # A mean of 2,000 draws has a deviation of 0.01, and one of them all 0.00025.
    for axis in (0, 1):
        assert (masks[0].mean(axis) - (1 - RATE)).abs().max() < 0.05
    for other in (*masks[1:], masks[0].roll(1, 0), masks[0].roll(1, 1)):
        assert (masks[0] * other).mean() == pytest.approx((1 - RATE) ** 2, abs=0.002)


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_it_trains_as_pytorch_does_with_the_same_masks(tmp_path, folder, device):
    adapter = folder / "first" / "adapter"
    model = peft.PeftModel.from_pretrained(load_model(folder / "base"), adapter, is_trainable=True)
    start = adapter_of(folder / "first")
    assert all(any(part in name for name in start) for part in ("mlp.gate.", "shared_expert_gate"))
    add_dropout(model)
    settings = {"model": adapter, "out": tmp_path / "run", "device": device}
    train_both(model, settings | {"seed": SEED, "lora.dropout": RATE}, tmp_path)
    assert_same_updates(adapter_of(tmp_path / "run"), peft.get_peft_model_state_dict(model), start)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "microbatch=4"),
        (2, "mesh.fsdp=2 microbatch=2"),
        (2, "mesh.context=2 mesh.expert=2"),
        (2, "mesh.expert=2 dispatcher=all_gather remat.layers=true"),
        (4, "mesh.stage=2 mesh.expert=2 pipeline.schedule=zero_bubble"),
        (1, "device=emulator experts_device=cpu remat.layers=true"),
        (2, "device=emulator experts_device=cpu mesh.expert=2"),
        (2, "device=emulator mesh.expert=2 remat.layers=true"),
    ],
)
def test_no_layout_changes_the_masks(tmp_path, folder, dropping, one_rank, ranks, layout):
    layout = settings_in(layout)
    train(dropping | layout | {"out": tmp_path / "run"}, ranks)
    assert_same_run(tmp_path / "run", one_rank, folder / "first")


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_recomputing_and_resuming_change_no_bit(tmp_path, dropping, precision):
    dropping = dropping | {"precision": precision}
    train(dropping | {"out": tmp_path / "plain"})
    other = dropping | {"out": tmp_path / "other", "threads": 2}
    train(other | {"steps": 1, "remat.layers": "true"})
    train(other | {"remat.save_factor": 0.5, "overlap": "true", "delay_wgrad": "true"})
    (lines, files), (plain_lines, plain_files) = (results(tmp_path / n) for n in ("other", "plain"))
    assert [line["loss"] for line in lines] == [line["loss"] for line in plain_lines]
    assert files == plain_files


def test_a_chats_masks_do_not_depend_on_those_before_it_in_its_microbatch(tmp_path):
    base = make_chat_model(tmp_path / "base")
    chats = [{"messages": chat_of("the " * (i % 5), f"work {i}")} for i in range(16)]
    data = write_jsonl(tmp_path / "a.jsonl", chats)
    settings = EXACT | {"model": base, "data": data, "seq_len": 80, "batch": 4, "steps": 1}
    settings |= {"lora.rank": 3, "lora.dropout": RATE, "lora.new_tokens": "false"}
    apart, together = (
        train(settings | {"microbatch": size, "out": tmp_path / str(size)})[0] for size in (1, 4)
    )
    assert together["grad_norm"] == pytest.approx(apart["grad_norm"], rel=2e-5)


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("gpt_oss", {}, {}),  # Its gate and up are interleaved, and have biases.
        ("nemotron_h", {}, {}),  # Its experts have no gate.
        ("qwen3_moe", {"hidden_size": 64, "moe_intermediate_size": 64}, {"quantize": "4bit"}),
    ],
    ids=["gpt_oss", "nemotron_h", "4bit"],
)
def test_both_back_ends_agree_on_other_experts(tmp_path, folder, family, changes, settings):
    make_model(family, tmp_path / "base", **changes)
    adapter = start_adapter(tmp_path / "base", folder / "a.bin", tmp_path / "first", **settings)
    settings = EXACT | settings | {"model": adapter, "data": folder / "a.bin", "lora.dropout": RATE}
    for device in ("cpu", "emulator"):
        train(settings | {"device": device, "out": tmp_path / device})
    assert_same_run(tmp_path / "emulator", tmp_path / "cpu", tmp_path / "first")


def test_validation_has_no_dropout(tmp_path, dropping):
    data = dropping["data"]
    settings = {key: value for key, value in dropping.items() if key != "val_fraction"}
    lines = train(settings | {"out": tmp_path / "run", "val_data": data})
    assert lines[0]["start_val_loss"] == pytest.approx(loss_of(dropping["model"], data), rel=1e-6)


def test_the_plan_counts_its_memory(dropping):
    def peak(rate):
        settings = dropping | {"lora.dropout": rate, "microbatch": 4}
        return json.loads(turnout("plan", settings, "--json").stdout)["ranks"][0]["peak_bytes"]

    assert peak(RATE) > peak(0)
