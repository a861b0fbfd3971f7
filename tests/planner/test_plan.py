"""`turnout plan`, and what it and `train` refuse."""

import json
import re
import xml.etree.ElementTree as ET

import pytest
from support import refusal, settings_in, train, turnout, write_config

GIANT = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 64,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "intermediate_size": 18432,
    "mlp_only_layers": [0, 1, 2],
    "max_position_embeddings": 4096,
}


def plan(settings, *words):
    return json.loads(turnout("plan", settings, "--json", *words).stdout)


def test_a_partial_table_is_kept_and_what_it_leaves_is_costed(tmp_path):
    write_config(tmp_path / "config.json")
    (tmp_path / "run.toml").write_text(
        "[mesh]\nfsdp = 2\nexpert = 2\n[sharding]\n"
        '"*.experts.gate_up_proj" = ["expert", [], "fsdp"]'
    )
    settings = {"model": tmp_path, "microbatch": 1, "data": "not-here/*.bin"}
    for fill, left_out in {
        "replicate": ([[], [], []], "filled"),
        "default": ([["expert"], ["fsdp"], []], "default"),
    }.items():
        got = plan(settings | {"sharding_fill": fill}, tmp_path / "run.toml")
        tensors = {t["name"]: (t["spec"], t["origin"]) for t in got["tensors"]}
        experts = "model.layers.1.mlp.experts."
        assert tensors[experts + "gate_up_proj"] == ([["expert"], [], ["fsdp"]], "given")
        assert tensors[experts + "down_proj"] == left_out
        assert len(got["ranks"]) == 4
        assert any("lm_head.weight (54.0 KiB)" in w for w in got["warnings"]) == (fill != "default")
    text = turnout("plan", settings, tmp_path / "run.toml").stdout
    assert re.search(
        r"\{0-1\}.mlp.experts.gate_up_proj +\[5, 40, 36\] +\[expert, \[\], fsdp\] +given", text
    )


def test_a_giant_is_planned_on_two_thousand_ranks(tmp_path):
    settings = {"model": write_config(tmp_path / "config.json", **GIANT), "batch": 8192}
    settings |= {"mesh.stage": 16, "mesh.expert": 64, "microbatch": 1, "seq_len": 4096}
    got = plan(settings, "--ranks=2048")
    assert 6.5e11 < got["parameters"] < 6.8e11
    assert sum(got["layers"]) == 61
    # Between them, the ranks have each master weight and its two moments once.
    routers_and_norms = sum(
        t["shape"][0] * t["shape"][-1] ** (len(t["shape"]) - 1)
        for t in got["tensors"]
        if "norm" in t["name"] or "gate.weight" in t["name"]
    )
    optimizer = sum(rank["optimizer_bytes"] for rank in got["ranks"])
    assert optimizer == 12 * got["parameters"] - 4 * routers_and_norms
    assert got["ranks"][1000]["peak_bytes"] < got["ranks"][1000]["worst_case_bytes"]
    slower = plan(settings, "--ranks=2048", "--link=10Mbit")
    assert slower["step_s"] > slower["stages"][1]["sent_bytes"] * 8 / 10e6 > got["step_s"]


def test_overlap_is_on_where_it_helps_and_fits():
    settings = {"model": "small", "mesh.expert": 2, "microbatch": 1}
    paired, plain = plan(settings), plan(settings | {"overlap": "false"})
    assert paired["overlap"]
    assert paired["step_s"] < plain["step_s"]
    assert not plan(settings | {"memory_limit": plain["ranks"][0]["worst_case_bytes"]})["overlap"]
    assert not plan(settings | {"microbatch": 4})["overlap"]
    assert not plan({"mesh.data": 2, "microbatch": 1})["overlap"]


def test_the_schedule_is_drawn(tmp_path):
    mesh = {"mesh.stage": 4, "mesh.data": 2, "mesh.fsdp": 2, "mesh.context": 1}
    turnout("plan", mesh | {"batch": 32, "microbatch": 1, "svg": tmp_path / "a.svg"})
    labels = {text.text for text in ET.parse(tmp_path / "a.svg").findall("{*}text")}
    assert {"stage 3", "7", "weight gradient"} <= labels


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("sharding.lm_head=[fsdp]", "matches no parameter"),
        ("sharding=fsdp", "a table"),
        ("mtp.depth=4 seq_len=4", "below seq_len"),
        ("mesh.data=100000 mesh.fsdp=100000", "above the limit"),
        ("ranks=2 mesh.data=1000000 mesh.fsdp=1000000 mesh.expert=1000000", "above the limit"),
        ("trace=run.toml", "ends in .json"),
        ("link=5", "100Gbit"),
        ("svg=run.toml", "ends in .svg"),
        ("mesh.stage=2 pipeline.layers=3;1", "whole numbers"),
    ],
)
def test_bad_values_are_refused(flags, words):
    assert words in refusal("plan", settings_in(flags))


@pytest.mark.parametrize(
    ("flags", "nearest"),
    [
        ("ranks=6 mesh.expert=4 microbatch=1", "under 'mpirun -np 4', or batch=12 mesh.expert=3"),
        ("mesh.stage=6", "mesh.stage=5 under 'mpirun -np 5', or mesh.stage=3"),
        ("ranks=3 mesh.stage=2 pipeline.chunks=2", "under 'mpirun -np 2', or "),
        ("mesh.stage=2 pipeline.chunks=3 microbatch=1", "pipeline.chunks=2"),
        ("pipeline.chunks=2", "pipeline.chunks=1"),
        ("mesh.stage=2 pipeline.layers=3,2", "pipeline.layers=auto"),
        ("ranks=2 mesh.data=2 mesh.context=1 microbatch=8", "microbatch=4, or batch=16"),
        ("ranks=7", "batch=14, or under 'mpirun -np 6'"),
        ("ranks=4 mesh.context=3", "under 'mpirun -np 3', or mesh.context=2"),
        ("ranks=8 mesh.context=8", "mesh.context=4"),
        ("ranks=8 mesh.data=2 mesh.context=2 mesh.stage=1 mesh.fsdp=1 mesh.expert=1", "under"),
        ("mesh.stage=2 pipeline.chunks=2 microbatch=8", "microbatch=4, or batch=16"),
        ("overlap=true microbatch=8", "microbatch=4, or batch=16"),
        ("overlap=true pipeline.schedule=zero_bubble", "overlap=false"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_ones_that_do(flags, nearest):
    suggested = refusal("plan", settings_in(flags)).split("; try ")[1]
    assert suggested.startswith(nearest)
    for changes in re.sub(r"under 'mpirun -np (\d+)'", r"ranks=\1", suggested).split(", or "):
        assert plan(settings_in(f"{flags} {changes}"))["step_s"] > 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("ranks=2 sharding.*=[fsdp]", "set mesh.fsdp"),
        ("mesh.stage=2 overlap=true", "no all-to-all to hide"),
        ("pipeline.schedule=zero_bubble", "without mesh.stage"),
        ("mesh.expert=5 batch=5", "leave 1 of those ranks with none"),
    ],
)
def test_a_setting_that_does_nothing_is_warned_of(flags, words):
    [warning] = plan(settings_in(flags + " microbatch=1"))["warnings"]
    assert words in warning


def test_the_bubble_counts_uneven_stages():
    assert plan({"mesh.stage": 3, "pipeline.layers": "4,0,0"})["bubble"] == pytest.approx(2 / 3)


def test_a_trace_replaces_only_a_trace(settings, tmp_path):
    (tmp_path / "folder.json").mkdir()
    for file in (settings["model"], settings["out"] / "run.json", tmp_path / "folder.json"):
        assert refusal("train", settings | {"trace": file}).startswith("turnout: trace: ")
    for steps in (1, 2):
        train(settings | {"trace": tmp_path / "trace.json", "steps": steps})


def test_the_setting_that_is_said_to_fit_does(settings):
    settings |= {
        "model": "tiny",
        "batch": 64,
        "microbatch": 64,
        "steps": 1,
        "memory_limit": "40MiB",
    }
    message = refusal("train", settings)
    assert "for activations" in message
    assert not settings["out"].exists()
    remedy = settings_in(message.split("would fit with ")[1])
    assert len(train(settings | remedy)) == 1


def test_more_ranks_are_suggested_when_nothing_else_fits(tmp_path):
    settings = {"model": write_config(tmp_path / "config.json", **GIANT), "memory_limit": "200GiB"}
    [warning] = plan(settings)["warnings"]
    *words, _, ranks, _ = warning.split("would fit with ")[1].split()
    got = plan(settings | settings_in(" ".join(words)), "--ranks", ranks)
    assert max(rank["peak_bytes"] for rank in got["ranks"]) <= 200 << 30


def test_plan_and_prepare_refuse_a_checkpoint_as_an_adapters_base_as_train_does(settings, tmp_path):
    train(settings | {"steps": 1})
    tuning = {"from": settings["out"], "data": settings["data"], "lora.rank": 4}
    tuning["out"] = tmp_path / "tuned"
    [line] = {refusal(verb, tuning) for verb in ("plan", "prepare", "train")}
    assert "needs a permanent base model" in line


@pytest.mark.parametrize(
    ("flags", "warns"),
    [("batch=8", True), ("max_len=64", True), ("batch=8 max_len=64", False)],
)
def test_a_plan_says_when_the_chats_could_change_it(flags, warns):
    warnings = plan(settings_in(f"model=tiny data=not-here.jsonl {flags}"))["warnings"]
    assert any("data is not read" in warning for warning in warnings) == warns


def test_a_mesh_that_would_overflow_is_refused_with_its_true_size():
    mesh = {f"mesh.{axis}": 65536 for axis in ("stage", "data", "fsdp", "expert")}
    assert f"it has {2**64} ranks" in refusal("plan", mesh, "--ranks=4")
