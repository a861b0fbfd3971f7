"""A run that blows up stops and keeps its last good state. A spike, or harder data, does not."""

import json

import numpy as np
import pytest
from support import metrics, refusal, results, train, turnout, write_shard


def checkpoints_in(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


@pytest.mark.parametrize(("more_steps", "ranks"), [(200, 1), (200, 2), (1, 1)])
def test_a_finite_blow_up_replaces_nothing_good(settings, more_steps, ranks):
    settings |= {"steps": 30, "save_every": 1, "keep_checkpoints": 1}
    settings |= {"optimizer.schedule": "constant", "microbatch": 2}
    train(settings, ranks)
    good = results(settings["out"])
    longer = settings | {"steps": 30 + more_steps}
    said = turnout("train", longer | {"optimizer.lr": 3}, status=1, ranks=ranks).stderr
    assert "has diverged" in said
    assert "to go on from step 31" in said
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


def test_harder_data_is_no_divergence(tmp_path, settings):
    """The loss rises by more than the limit for good, as the tokens turn from a cycle to noise."""
    step = 4 * 32
    cycle, noise = np.arange(60 * step) % 7, np.random.default_rng(0).integers(7, 256, 130 * step)
    data = write_shard(tmp_path / "a.bin", [*cycle, *noise, 0])
    settings |= {"data": data, "steps": 190, "shuffle": "false", "optimizer.warmup": 0}
    losses = [line["loss"] for line in train(settings)]
    assert min(losses[60:]) > losses[59] + 2.5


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
