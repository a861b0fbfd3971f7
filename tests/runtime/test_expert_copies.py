"""Copies of busy experts change where routes are computed, and nothing else."""

import functools
import json

import pytest
import torch
from families import EXACT, SEQ_LEN, make_model
from quantizing import quantize_folder
from safetensors.torch import load_file
from support import CONFIG, results, settings_in, train, turnout, write_config, write_shard

STEPS, BATCH = 4, 8
EAGER = {"expert_copies": 2, "expert_copy_cost": 0}
LORA = {"lora.rank": 3, "lora.dropout": 0.2}
# Each is a family, changes to its config, and settings.
RUNS = {
    "whole": ("qwen3_moe", {"num_experts": 7}, {"mtp.depth": 1}),
    "capped": ("gpt_oss", {}, {"router.capacity_factor": 1.5}),
    "latent": ("nemotron_h", {"moe_latent_size": 12}, {"router.force": "collapse"}),
    "4bit": (
        "qwen3_moe",
        {"hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 6},
        LORA | {"quantize": "4bit"},
    ),
    # The last of four ranks has one expert and many copies, some of which change their slots.
    "many": (
        "qwen3_moe",
        {"num_experts": 13, "num_experts_per_tok": 9, "num_hidden_layers": 4},
        LORA,
    ),
    "mxfp4": ("gpt_oss", {"hidden_size": 64, "intermediate_size": 32}, LORA),
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Gives a run's settings, once one rank has trained it."""

    @functools.cache
    def trained(name):
        folder = tmp_path_factory.mktemp(name)
        family, changes, settings = RUNS[name]
        torch.manual_seed(0)
        make_model(family, model := folder / "model", **changes)
        if name == "mxfp4":
            quantize_folder(model, model := folder / "quantized", name)
        # Each step has three kinds of token, so its routing is skewed, and unlike the last step's.
        tokens = torch.arange(STEPS * BATCH * SEQ_LEN + 1) // (BATCH * SEQ_LEN)
        data = write_shard(folder / "a.bin", tokens + torch.randint(3, tokens.shape))
        settings = EXACT | settings | {"model": model, "data": data, "out": folder / "one"}
        settings |= {"steps": STEPS, "batch": BATCH, "threads": 1, "device": "cpu"}
        return settings, train(settings)

    return trained


def moments(out):
    return load_file(out / "checkpoints" / f"step-{STEPS:08}" / "optimizer.safetensors")


def peak(settings):
    return json.loads(turnout("plan", settings, "--json").stdout)["ranks"][0]["peak_bytes"]


def steps_with_copies(lines):
    return [line["step"] for line in lines if any(line["expert_copies"])]


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("whole", 2, "mesh.expert=2 remat.layers=true"),
        ("whole", 4, "mesh.expert=2 mesh.stage=2 pipeline.schedule=zero_bubble"),
        ("whole", 1, "mesh.expert=2 mesh.fsdp=2 device=emulator"),
        ("whole", 4, "mesh.expert=4 mesh.context=2"),
        ("capped", 4, "mesh.expert=2 mesh.data=2"),
        ("latent", 4, "mesh.expert=4 expert_copies=1"),  # One rank lends more than it has slots.
        ("4bit", 1, "mesh.expert=2 device=emulator remat.layers=true"),
        ("4bit", 4, "mesh.expert=2 mesh.fsdp=2"),
        ("many", 4, "mesh.expert=4 expert_copies=4"),
        ("mxfp4", 2, "mesh.expert=2 expert_copies=1"),
        ("mxfp4", 1, "mesh.expert=2 device=emulator experts_device=cpu"),
    ],
)
def test_they_train_what_one_rank_does(tmp_path, reference, name, ranks, layout):
    settings, want = reference(name)
    got = train(settings | EAGER | settings_in(layout) | {"out": tmp_path}, ranks)
    assert len(steps_with_copies(got)) >= 2
    for line, wanted in zip(got, want, strict=True):
        for key in ("loss", "grad_norm", "dropped_routes"):
            assert line[key] == pytest.approx(wanted[key], rel=2e-5)
    # Adam's first moments are sums of raw gradients, so a lost or doubled term shows.
    first = moments(tmp_path)
    for key, tensor in moments(settings["out"]).items():
        assert (first[key] - tensor).norm() <= 2e-4 * tensor.norm() + 1e-9, key


@pytest.mark.parametrize("name", ["whole", "4bit"])
def test_resuming_scoring_and_the_order_of_work_change_no_bit(tmp_path, reference, name):
    settings = reference(name)[0] | EAGER | settings_in("mesh.expert=2 precision=bf16 eval_every=1")
    settings["val_data"] = settings["data"]
    del settings["val_fraction"]
    assert {3, 4} <= {*steps_with_copies(train(settings | {"out": tmp_path / "plain"}, 2))}
    other = settings | {"out": tmp_path / "other"}
    train(other | settings_in("steps=2 dispatcher=all_gather overlap=false"), 2)
    train(other | settings_in("remat.layers=true"), 2)
    (got, got_files), (want, want_files) = (results(tmp_path / n) for n in ("other", "plain"))
    for key in ("loss", "val_loss", "grad_norm", "expert_copies", "worst_rank_load"):
        assert [line[key] for line in got] == [line[key] for line in want]
    assert got_files == want_files


def test_by_default_a_collapsed_router_is_evened_out_from_the_second_step(settings):
    settings |= settings_in(
        "mesh.expert=4 router.force=collapse steps=2 batch=32 microbatch=4 threads=1"
    )
    first, second = train(settings | {"seq_len": 32}, 4)
    # Five experts lie 2, 2, 1 and 0, and a rank that has none takes no copies.
    assert (first["worst_rank_load"], first["expert_copies"]) == ([4, 4], [0, 0])
    assert second["expert_copies"] == [2, 2]
    assert second["worst_rank_load"] == pytest.approx([4 / 3] * 2, rel=0.02)


def test_a_resume_keeps_its_copies_and_a_slow_link_gets_none(settings, tmp_path):
    settings |= settings_in("mesh.expert=2 router.force=collapse batch=32 microbatch=4 threads=1")
    settings |= settings_in("seq_len=32 steps=3 optimizer.schedule=constant optimizer.warmup=0")
    assert steps_with_copies(train(settings, 2)) == [2, 3]
    slow = {"link": "100Mbit"}
    assert steps_with_copies(train(settings | slow | {"out": tmp_path / "slow"}, 2)) == []
    resumed = settings | {"out": tmp_path / "resumed"}
    train(resumed | {"steps": 1}, 2)
    train(resumed | slow, 2)
    assert results(resumed["out"])[1] == results(settings["out"])[1]


def test_a_resume_with_no_room_for_its_copies_goes_on_and_says_so(settings):
    settings |= settings_in("mesh.expert=2 router.force=balance microbatch=2 remat.layers=true")
    settings["model"] = write_config(settings["model"], num_experts=4, moe_intermediate_size=512)
    train(settings | EAGER | {"steps": 1}, 2)
    peaks = [peak(settings | {"expert_copies": copies}) for copies in (0, 2)]
    said = turnout("train", settings | {"steps": 2, "memory_limit": sum(peaks) // 2}, ranks=2)
    assert "with more memory, expert_copies=2 brings them back" in said.stdout + said.stderr
    assert "expert_copies changes from 2 to 0" in said.stdout


def test_a_frozen_expert_travels_once(settings):
    settings |= EAGER | settings_in("mesh.expert=2 router.force=collapse steps=3 microbatch=2")
    settings |= {"freeze": "experts", "model": write_config(settings["model"], num_experts=4)}
    _, second, third = (line["rank_bytes_sent"] for line in train(settings, 2))
    expert_bytes = 2 * 3 * CONFIG["hidden_size"] * CONFIG["moe_intermediate_size"]
    assert second[0] - third[0] == CONFIG["num_hidden_layers"] * expert_bytes


def test_room_that_is_not_used_changes_no_bit(tmp_path, reference):
    settings = reference("capped")[0] | settings_in("mesh.expert=2 router.force=balance")
    for name, more in (("room", EAGER), ("none", {"expert_copies": 0})):
        train(settings | more | {"out": tmp_path / name}, 2)
    assert results(tmp_path / "room") == results(tmp_path / "none")


def test_the_plan_counts_their_room_only_where_a_step_is_large_enough(settings):
    settings |= settings_in("mesh.expert=2 microbatch=1 seq_len=32")
    assert peak(settings) == peak(settings | {"expert_copies": 0})
    settings["batch"] = 64
    none, two = (peak(settings | {"expert_copies": copies}) for copies in (0, 2))
    assert peak(settings) == two > none
