"""`best/`, and early stopping."""

import json
import shutil

import pytest
from families import make_model
from support import metrics, refusal, results, train, turnout, write_shard


@pytest.fixture
def overfits(settings, tmp_path):
    """Both files have the same few tokens, in opposite orders. So the held-out loss falls while the
    model learns which they are, and rises once it learns their order."""
    return settings | {
        "data": write_shard(tmp_path / "up.bin", list(range(8)) * 50),
        "val_data": write_shard(tmp_path / "down.bin", list(range(8))[::-1] * 8),
        "steps": 16,
        "seq_len": 16,
        "eval_every": 1,
        "optimizer.schedule": "constant",
        "optimizer.warmup": 0,
        "optimizer.lr": 0.02,
        "save_dtype": "f32",
        "threads": 1,
    }


def lowest(out):
    return min(metrics(out), key=lambda line: line["val_loss"])


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def loss_of_best(settings):
    done = turnout("eval", {"data": settings["val_data"]}, settings["out"] / "best", "--json")
    return json.loads(done.stdout)["loss"]


def test_best_has_the_weights_of_the_lowest_validation_loss(overfits, tmp_path):
    said = turnout("train", overfits).stdout
    best = lowest(overfits["out"])
    assert 1 < best["step"] < 12
    assert f"at step {best['step']}, in {overfits['out'] / 'best'}" in said
    assert loss_of_best(overfits) == best["val_loss"]
    train(overfits | {"out": tmp_path / "short", "steps": best["step"]})
    weights = files_of(overfits["out"] / "best")["model.safetensors"]
    assert weights == files_of(tmp_path / "short/model")["model.safetensors"]
    assert not [*overfits["out"].glob("*-kept*")]


@pytest.mark.parametrize("method", [{}, {"lora.rank": 2, "quantize": "4bit"}])
def test_every_command_takes_it_with_the_runs_settings(overfits, tmp_path, method):
    make_model("qwen3_moe", tmp_path / "base")
    train(overfits | method | {"model": tmp_path / "base", "steps": 3})
    best, loss = overfits["out"] / "best", lowest(overfits["out"])["val_loss"]
    assert loss_of_best(overfits) == loss
    turnout("generate", {"tokens": 2}, best, "--prompt_ids", 1)
    turnout("export", {"out": tmp_path / "merged"}, best)
    del overfits["model"]
    [step] = train(overfits | method | {"from": best, "out": tmp_path / "next", "steps": 1})
    assert step["start_val_loss"] == loss


def test_a_run_that_stops_early_is_finished(overfits):
    patient, out = overfits | {"patience": 3}, overfits["out"]
    assert "stopping early" in turnout("train", patient).stdout
    assert len(metrics(out)) == lowest(out)["step"] + 3 < overfits["steps"]
    before = results(out), files_of(out / "best")
    train(patient)
    assert (results(out), files_of(out / "best")) == before
    assert len(train(patient | {"patience": 4})) == lowest(out)["step"] + 4


def test_it_and_patience_outlast_stops_and_lost_checkpoints(overfits, tmp_path):
    overfits |= {"patience": 3, "save_every": 1, "keep_checkpoints": 16, "microbatch": 1}
    out, unbroken = overfits["out"], tmp_path / "unbroken"
    train(overfits | {"out": unbroken})
    # Each attempt takes one step, and leaves its validation to the next.
    while turnout("train", overfits | {"time_limit": 0.001}, status=None).returncode == 75:
        assert len(metrics(out)) <= len(metrics(unbroken))
    assert results(out) == results(unbroken)
    assert files_of(out / "best") == files_of(unbroken / "best")

    # As after a kill, it is ahead of the last checkpoint, and half of its successor lies beside it.
    for folder in [*sorted(out.glob("checkpoints/*"))[1:], out / "model"]:
        shutil.rmtree(folder)
    (out / ".partial-best").mkdir()
    train(overfits | {"steps": lowest(out)["step"] - 1})
    assert files_of(out / "best") == files_of(unbroken / "best")
    assert not (out / ".partial-best").exists()


def test_patience_needs_validation_and_best_is_not_someone_elses(settings):
    assert "the run does not validate" in refusal("train", settings | {"patience": 1})
    (settings["out"] / "best").mkdir(parents=True)
    (settings["out"] / "best/notes.txt").write_text("Mine.")
    assert "is not part of a run" in refusal("train", settings)
