"""A run that blows up stops and keeps its last good state. A spike, or harder data, does not."""

import json
import shutil

import numpy as np
import pytest
from support import metrics, refusal, results, train, turnout, write_shard


def checkpoints_in(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


@pytest.mark.parametrize(("more_steps", "ranks"), [(200, 1), (200, 2), (1, 1)])
def test_a_finite_blow_up_replaces_nothing_good(settings, more_steps, ranks):
    settings |= {"steps": 30, "save_every": 1, "keep_checkpoints": 1}
    settings |= {"optimizer.schedule": "constant", "microbatch": 2, "mesh.data": ranks}
    train(settings, ranks)
    good = results(settings["out"])
    longer = settings | {"steps": 30 + more_steps}
    said = turnout("train", longer | {"optimizer.lr": 3}, status=1, ranks=ranks).stderr
    assert "has diverged" in said
    assert "to resume from step 31" in said
    assert len(metrics(settings["out"])) < 50
    assert results(settings["out"])[1] == good[1]
    lines = train(settings | {"steps": 33}, ranks)
    assert lines[-1]["loss"] < lines[0]["loss"]


def test_a_spike_that_passes_does_not_stop_the_run(settings):
    """One step at a far higher rate throws the weights off."""
    settings |= {"steps": 300, "keep_checkpoints": 1, "optimizer.schedule": "constant"}
    settings |= {"optimizer.lr": 0.02, "optimizer.warmup": 0}
    train(settings | {"steps": 60})
    before = (settings["out"] / "model/model.safetensors").read_bytes()
    spike = settings | {"optimizer.lr": 1, "time_limit": 0.001}
    assert "in a spike" in turnout("train", spike, status=75).stdout
    assert checkpoints_in(settings["out"]) == ["step-00000060", "step-00000061"]
    assert (settings["out"] / "model/model.safetensors").read_bytes() == before
    losses = [line["loss"] for line in train(settings)]
    assert losses[61] > losses[59] + 2.5
    assert checkpoints_in(settings["out"]) == ["step-00000300"]


def test_a_spike_is_not_taken_for_the_runs_result(settings):
    settings |= {"optimizer.schedule": "constant", "optimizer.warmup": 0}
    train(settings | {"steps": 30})
    spike = settings | {"optimizer.lr": 3}
    turnout("train", spike | {"steps": 99, "time_limit": 0.001}, status=75)

    def scored():
        done = turnout("eval", {"data": settings["data"]}, settings["out"], "--json")
        return json.loads(done.stdout)["model"]

    assert scored().endswith("run/model")
    shutil.rmtree(settings["out"] / "model")
    assert scored().endswith("step-00000030")
    assert "has diverged" in turnout("train", spike | {"steps": 31}, status=1).stderr


def test_a_run_that_keeps_blowing_up_is_stopped(settings):
    """Now and then a batch is within the limit."""
    train(settings | {"steps": 600, "optimizer.lr": 0.01})
    good = results(settings["out"])[1]
    settings |= {"steps": 1500, "optimizer.lr": 1, "optimizer.schedule": "constant"}
    assert "has diverged" in turnout("train", settings, status=1).stderr
    assert results(settings["out"])[1] == good


@pytest.mark.parametrize("ramp", [1, 20, 60, 200])
def test_harder_data_is_no_divergence(tmp_path, settings, ramp):
    """The loss rises by more than the limit for good, as the tokens turn from a cycle to noise."""
    draw, places = np.random.default_rng(0), np.arange(450 * 4 * 32 + 1)
    is_noise = draw.random(len(places)) < (places / (4 * 32) - 100) / ramp
    tokens = np.where(is_noise, draw.integers(7, 256, len(places)), places % 7)
    settings |= {"data": write_shard(tmp_path / "a.bin", tokens), "steps": 450, "shuffle": "false"}
    losses = [line["loss"] for line in train(settings)]
    assert min(losses[300:]) > losses[99] + 4


def test_a_finished_run_refuses_another_rate(settings):
    train(settings)
    record = (settings["out"] / "run.json").read_text()
    assert "choose another out" in refusal("train", settings | {"optimizer.lr": 0.5})
    assert (settings["out"] / "run.json").read_text() == record
    turnout("train", settings | {"save_dtype": "f32"})
    assert json.loads((settings["out"] / "model/config.json").read_text())["dtype"] == "float32"


def test_an_extended_run_warms_up_again_whenever_it_is_stopped(tmp_path, settings):
    settings |= {"optimizer.lr": 0.01, "optimizer.warmup": 2}
    broken = settings | {"out": tmp_path / "broken"}
    train(settings)
    train(broken)
    rates = [line["lr"] / 0.01 for line in train(settings | {"steps": 16})]
    assert rates[8:] == rates[:8]
    assert (rates[8], max(rates[8:]), rates[-1]) == pytest.approx((0.5, 1, 0.02))
    for _ in range(3):
        turnout("train", broken | {"steps": 16, "time_limit": 0.001}, status=75)
    train(broken | {"steps": 16})
    assert results(broken["out"]) == results(settings["out"])
