"""The planner fills in what the settings leave open of the layout."""

import itertools
import json
import os
import re
import subprocess

import pytest
from support import LARGE, MPI_ENVIRONMENT, command, metrics, results, train, turnout, write_config

AXES = ("stage", "data", "fsdp", "expert")
FREE = {"router.aux_weight": 0}


def plan(settings, flags=""):
    settings = {"threads": 1} | settings
    return json.loads(turnout("plan", settings, "--json", *flags.split()).stdout)


def peak(planned):
    return max(rank["peak_bytes"] for rank in planned["ranks"])


def recorded(settings):
    values = json.loads((settings["out"] / "run.json").read_text())["settings"]
    return {k: v for k, v in values.items() if k.startswith(("mesh.", "pipeline.", "microbatch"))}


def losses(lines):
    return [line[key] for line in lines for key in ("loss", "aux_loss", "grad_norm")]


@pytest.fixture
def settings(settings):
    exact = {"precision": "f32", "optimizer.schedule": "constant", "optimizer.warmup": 0}
    return settings | exact | {"steps": 2, "threads": 1}


@pytest.fixture
def large(tmp_path):
    model = write_config(tmp_path / "config.json", **LARGE | {"num_hidden_layers": 12})
    return {"model": model, "seq_len": 4096, "batch": 128, "hardware": "h100"}


def test_any_ranks_train_and_score_as_one_process_with_no_other_flag(settings, tmp_path):
    settings |= {"val_fraction": 0.02, "save_dtype": "f32"}
    want = train(settings)
    assert want[0]["aux_loss"] > 0
    for ranks in (2, 3):
        settings["out"] = tmp_path / str(ranks)
        said = turnout("train", settings, ranks=ranks)
        assert "keeps one process's objective" in said.stdout
        assert "warning" not in said.stdout + said.stderr
        got = metrics(settings["out"])
        assert losses(got) == pytest.approx(losses(want), rel=1e-5)
        assert min(got[-1]["rank_bytes_sent"]) > 0
    scored = turnout("eval", settings, "--json", ranks=3)
    assert "layout: " in scored.stderr
    assert json.loads(scored.stdout)["loss"] == pytest.approx(want[-1]["val_loss"], rel=1e-5)


def test_ranks_with_other_threads_follow_the_first(settings):
    settings |= FREE | {"model": "tiny", "steps": 1}
    del settings["threads"]
    # The link at which the two would disagree depends on the instruction set.
    for gbits in (20, 10, 5, 2):
        settings["link"] = f"{gbits}Gbit"
        own = [plan(settings | {"ranks": 2, "threads": n})["mesh"] for n in (1, 16)]
        if own[0] != own[1]:
            break
    assert own[0] != own[1]
    first, second = (command("train", settings | {"threads": n}) for n in (1, 16))
    launch = ["mpirun", "--oversubscribe", "-np", "1", *first, ":", "-np", "1", *second]
    subprocess.run(launch, env=os.environ | MPI_ENVIRONMENT, check=True, timeout=120)
    assert {axis: int(recorded(settings)[f"mesh.{axis}"]) for axis in own[0]} == own[0]


@pytest.mark.parametrize("ranks", [3, 5, 6, 7, 12])
def test_odd_numbers_of_ranks_are_occupied_and_the_batch_stays(ranks):
    got = plan({"model": "small", "ranks": ranks} | FREE)
    mesh = got["mesh"]
    assert len(got["ranks"]) == ranks
    assert min(rank["parameters"] for rank in got["ranks"]) > 0
    sequences = got["microbatch"] * got["microbatches"] * ranks / mesh["stage"] / mesh["context"]
    assert (sequences, got["warnings"]) == (8, [])


@pytest.mark.parametrize(
    ("router", "depends"),
    [
        ({}, True),
        (FREE, False),
        (FREE | {"router.z_weight": 0.1}, False),
        (FREE | {"router.capacity_factor": 1}, True),
        (FREE | {"router.eval_capacity_factor": 1}, True),
        ({"router.balance_loss": "sequence"}, False),
        ({"router.balance_loss": "batch"}, False),
        ({"router.balance_loss": "sequence", "dpo.beta": 0.1, "seq_len": 16}, True),
    ],
    ids=str,
)
def test_a_change_of_objective_is_said(router, depends):
    got = plan({"mesh.data": 2, "mesh.context": 1} | router)
    assert got["microbatch"] == 4
    assert any("different objective" in warning for warning in got["warnings"]) == depends


@pytest.mark.parametrize("loss", ["sequence", "batch"])
def test_a_loss_that_is_said_not_to_follow_the_microbatch_does_not(settings, tmp_path, loss):
    settings |= {"router.balance_loss": loss, "router.aux_weight": 0.5, "router.z_weight": 0.1}
    whole, split = (train(settings | {"microbatch": n, "out": tmp_path / str(n)}) for n in (4, 1))
    assert losses(split) == pytest.approx(losses(whole), rel=1e-5)


@pytest.mark.parametrize(
    "given",
    [{"stage": 4}, {"data": 2}, {"fsdp": 8}, {"expert": 1, "context": 4}, {"data": 1, "stage": 1}],
    ids=str,
)
def test_what_is_given_is_kept(given):
    mesh = {f"mesh.{axis}": size for axis, size in given.items()}
    got = plan({"model": "small", "ranks": 8, "batch": 32, "microbatch": 2} | mesh)
    assert (got["mesh"] | given, got["microbatch"]) == (got["mesh"], 2)


def test_context_ranks_may_be_counted_apart_from_data_ranks():
    others = {"mesh.stage": 1, "mesh.fsdp": 1, "mesh.expert": 1, "microbatch": 1}
    for ranks, microbatches in ((2, 8), (4, 4)):
        got = plan(others | {"mesh.data": 2, "mesh.context": 2, "ranks": ranks})
        assert (got["mesh"]["data"], got["microbatches"]) == (ranks, microbatches)
        assert got["stages"][0]["context_bytes"] > 0


@pytest.mark.parametrize("more", [{}, {"link": "1Gbit"}, {"memory_limit": "640MiB"}], ids=str)
def test_no_mesh_that_fits_simulates_much_faster_than_the_chosen_one(more):
    settings = {"model": "small", "ranks": 4, "batch": 16, "seq_len": 256} | FREE | more
    chosen = plan(settings)
    assert chosen["warnings"] == []
    for sizes in itertools.product((1, 2, 4), repeat=4):
        if sizes[0] * sizes[1] * sizes[2] * sizes[3] == 4:
            other = plan(settings | {f"mesh.{a}": n for a, n in zip(AXES, sizes, strict=True)})
            if not any("this needs" in warning for warning in other["warnings"]):
                assert chosen["step_s"] < 1.05 * other["step_s"]


def test_tokens_stay_within_a_node_if_the_network_is_slow(large):
    settings = large | {"ranks": 16, "ranks_per_node": 4}
    slow, fast = (plan(settings | {"link": link}) for link in ("20Gbit", "400GB"))
    assert slow["mesh"]["stage"] == 4
    assert fast["mesh"]["stage"] < 4
    assert slow["step_s"] > fast["step_s"]


def test_each_layout_that_is_listed_fits_and_is_given_by_its_flags(large):
    settings = large | {"ranks": 8, "tokens": 1e11, "expert_copies": 0}
    got = plan(settings)
    assert len({each["flags"] for each in got["layouts"]}) > 2
    assert got["tokens_per_s"] == pytest.approx(128 * 4096 / got["step_s"])
    assert got["days"] == pytest.approx(1e11 / got["tokens_per_s"] / 86400)
    for listed in got["layouts"]:
        again = plan(settings, listed["flags"])
        assert (again["step_s"], peak(again)) == (listed["step_s"], listed["peak_bytes"])
        assert peak(again) < 80 << 30
    assert plan(large | {"ranks": 8, "steps": 86400})["days"] == pytest.approx(got["step_s"])


def test_a_faster_layout_that_only_just_fits_is_passed_over_and_named(large):
    write_config(large["model"], **LARGE | {"num_hidden_layers": 2})
    settings = large | {"mesh.expert": 2, "microbatch": 16, "node_link": "200GB"}
    settings |= {"overlap": "false", "remat.layers": "false", "remat.save_factor": 2}
    fastest = plan(settings | {"expert_copies": 0})
    settings["memory_limit"] = peak(fastest)
    chosen = plan(settings)
    assert (fastest["mesh"]["context"], chosen["mesh"]["context"]) == (1, 2)
    said = turnout("plan", settings).stdout
    [speed_up] = re.findall(r"--mesh.context=1 may be (\S+) times as fast", said)
    assert float(speed_up) == pytest.approx(chosen["step_s"] / fastest["step_s"], abs=0.005)
    listed = re.findall(r"^(chosen)? +\d.* --mesh.context=(\d)$", said, re.M)
    assert listed == [("", "1"), ("chosen", "2")]


def test_a_faster_microbatch_that_changes_the_objective_is_named():
    settings = {"model": "small", "ranks": 4, "hardware": "h100", "node_link": "10Gbit"}
    said = turnout("plan", settings).stdout
    [(flag, speed_up)] = re.findall(r"(--microbatch=\d+) would be about (\S+) times", said)
    forecast = plan(settings)["step_s"] / plan(settings, flag)["step_s"]
    assert float(speed_up) == pytest.approx(forecast, rel=0.05)


def test_named_hardware_has_its_speed_and_memory(large):
    tuning = large | {"lora.rank": 8, "seq_len": 8192}
    card, h100, b200 = (plan(tuning | {"hardware": n}) for n in ("rtx4090", "h100", "b200"))
    assert card["tokens_per_s"] < h100["tokens_per_s"] < b200["tokens_per_s"]
    assert peak(card) < 24 << 30 < peak(h100)
    assert card["device"] == "cuda"


def test_gflops_scales_all_that_a_rank_computes():
    slow, fast = (plan({"mesh.expert": 2, "microbatch": 4, "gflops": n}) for n in (1, 10))
    assert slow["stages"][0]["compute_s"] == pytest.approx(10 * fast["stages"][0]["compute_s"])


def test_one_process_recomputes_to_fit_before_it_changes_the_objective(settings, tmp_path):
    settings |= {"model": "tiny", "batch": 8, "steps": 1}
    usual, least = (peak(plan(settings | {"remat.layers": on})) for on in ("false", "true"))
    assert "chose" not in turnout("train", settings).stdout
    tight = settings | {"memory_limit": (usual + 2 * least) // 3, "out": tmp_path / "tight"}
    assert "chose --microbatch=8 --remat.layers=true: to fit" in turnout("train", tight).stdout
    assert results(tight["out"])[1] == results(settings["out"])[1]
    smaller = plan(tight | {"remat.layers": "false"})
    assert smaller["microbatch"] < 8
    assert "different objective" in smaller["warnings"][0]


def test_a_resume_keeps_its_layout_until_the_ranks_change(settings, tmp_path):
    settings |= FREE | {"steps": 3, "eval_every": 1}
    settings["model"] = write_config(tmp_path / "deep.json", num_hidden_layers=6)
    staged = {"mesh.stage": 2, "pipeline.chunks": 3, "microbatch": 1}
    whole = settings | staged | {"out": tmp_path / "whole"}
    train(whole, ranks=2)
    train(settings | staged | {"steps": 1}, ranks=2)
    said = turnout("train", settings, ranks=2).stdout
    assert "as the run had before" in said
    assert recorded(settings) == recorded(whole)
    assert results(settings["out"])[1] == results(whole["out"])[1]

    said = turnout("train", settings | {"steps": 4}).stdout
    assert "mesh.stage changes from 2 to 1" in said
    assert recorded(settings)["microbatch"] == "1"


def test_a_resume_keeps_given_cuts_and_costs_and_is_not_told_to_change_its_batch(settings):
    given = {"mesh.stage": 2, "pipeline.layers": "0,2", "dispatcher": "all_gather"}
    given |= {"expert_copies": 1, "expert_copy_cost": 0}
    train(settings | given | {"steps": 1}, ranks=2)
    assert "changes from" not in turnout("train", settings | {"steps": 1}, ranks=2).stdout
    refused = turnout("train", settings | {"mesh.data": 3, "mesh.context": 1}, ranks=3, status=2)
    assert "try its own layout, on 2 ranks" in refused.stderr


def test_a_dense_model_that_does_not_fit_gets_a_remedy_without_experts(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 256}
    (dense := tmp_path / "dense.json").write_text(json.dumps({"model_type": "llama"} | sizes))
    settings = {"model": dense, "microbatch": 1, "seq_len": 8, "threads": 1}
    whole = peak(plan(settings))
    remedy = plan(settings | {"memory_limit": whole - (1 << 20)})["warnings"][-1]
    assert "it would fit with" in remedy
    remedy = plan(settings | {"memory_limit": "1MiB"})["warnings"][-1]
    assert "this needs" in remedy
    assert "mesh.expert" not in remedy
