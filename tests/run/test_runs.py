"""A run gives the same numbers however it is run, and survives being stopped."""

import json
import shutil
import signal
import statistics

import pytest
from support import ROOT, metrics, refusal, results, start, train, turnout


def test_threads_change_no_bit(settings, tmp_path):
    settings |= {"model": "tiny", "steps": 3, "val_fraction": 0.1}
    for threads in (1, 2, 3):
        train(settings | {"threads": threads, "out": tmp_path / str(threads)})
    assert results(tmp_path / "1") == results(tmp_path / "2") == results(tmp_path / "3")


def test_bf16_follows_f32_as_the_loss_falls(settings, tmp_path):
    settings |= {"steps": 150, "batch": 16, "optimizer.lr": 3e-3}
    bf16, f32 = (
        [line["loss"] for line in train(settings | {"precision": name, "out": tmp_path / name})]
        for name in ("bf16", "f32")
    )
    assert bf16 != f32
    assert bf16 == pytest.approx(f32, rel=0.02)
    assert statistics.mean(bf16[-10:]) < 0.5 * bf16[0]


def test_accumulation_changes_only_rounding(settings, tmp_path):
    settings |= {"precision": "f32", "router.aux_weight": 0, "steps": 3}
    whole, split = (
        train(settings | {"microbatch": size, "out": tmp_path / str(size)}) for size in (4, 1)
    )
    for key in ("loss", "grad_norm"):
        assert [m[key] for m in split] == pytest.approx([m[key] for m in whole], rel=1e-5)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_signal_saves_and_stops(settings, name):
    process = start(settings | {"steps": 10**9}, until_step=3)
    process.send_signal(getattr(signal, name))
    assert process.wait(timeout=60) == 75
    taken = len(metrics(settings["out"]))
    assert (settings["out"] / "checkpoints" / f"step-{taken:08}").is_dir()
    assert [m["step"] for m in train(settings | {"steps": taken + 2})] == [*range(1, taken + 3)]


def test_time_limit_saves_and_stops(settings):
    turnout("train", settings | {"steps": 10**9, "time_limit": "0.3s"}, status=75)
    [checkpoint] = (settings["out"] / "checkpoints").iterdir()
    assert checkpoint.name == f"step-{len(metrics(settings['out'])):08}"


def test_divergence_reaches_no_checkpoint(settings, tmp_path):
    settings |= {"optimizer.schedule": "constant", "optimizer.warmup": 0, "optimizer.lr": 1e-3}
    train(settings | {"steps": 4})
    failed = turnout("train", settings | {"optimizer.lr": 1e29}, status=1)
    assert "not finite" in failed.stderr
    assert [p.name for p in (settings["out"] / "checkpoints").iterdir()] == ["step-00000004"]
    train(settings)
    train(settings | {"out": tmp_path / "calm"})
    assert results(settings["out"]) == results(tmp_path / "calm")


def test_a_checkpoint_that_diverges_is_named(settings):
    settings |= {"save_every": 1, "optimizer.lr": 1e8, "max_loss_rise": "inf"}
    message = turnout("train", settings, status=1).stderr
    assert str(max((settings["out"] / "checkpoints").iterdir())) in message


def test_the_checkpoints_alone_are_enough(settings, tmp_path):
    train(settings)
    shutil.copytree(settings["out"] / "checkpoints", tmp_path / "elsewhere" / "checkpoints")
    for out in (settings["out"], tmp_path / "elsewhere"):
        train(settings | {"steps": 10, "out": out})
    lines, files = results(settings["out"])
    assert results(tmp_path / "elsewhere") == (lines[8:], files)


def test_files_added_to_the_model_are_kept(settings):
    train(settings)
    (settings["out"] / "model" / "README.md").write_text("card")
    train(settings | {"steps": 9})
    assert (settings["out"] / "model" / "README.md").read_text() == "card"


@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
def test_extending_is_logged_and_decays_again(settings, schedule):
    settings |= {"optimizer.schedule": schedule, "steps": 20}
    train(settings)
    assert "steps changes from 20 to 500" in turnout("train", settings | {"steps": 500}).stdout
    rates = [line["lr"] for line in metrics(settings["out"])]
    assert rates[20:] == sorted(rates[20:], reverse=True)  # The run's warm-up is one step long.
    assert [rates[20], rates[-1]] == pytest.approx([rates[0], rates[19]])
    [change] = json.loads((settings["out"] / "run.json").read_text())["changes"]
    assert change == {"after_step": 20, "setting": "steps", "from": "20", "to": "500"}


def test_moved_inputs_resume_but_changed_ones_do_not(settings, tmp_path):
    train(settings)
    settings["data"] = shutil.copy(settings["data"], tmp_path / "moved.txt")
    settings["model"].unlink()
    assert len(train(settings | {"steps": 9})) == 9
    with settings["data"].open("a") as file:
        file.write("more")
    assert "moved.txt) holds has changed" in refusal("train", settings | {"steps": 10})


def test_from_starts_a_new_run_with_the_weights(settings, tmp_path):
    first = train(settings | {"steps": 60})
    del settings["model"]
    settings |= {"from": settings["out"], "out": tmp_path / "second"}
    second = train(settings)
    assert second[0]["step"] == 1
    assert second[0]["loss"] < 0.8 * first[0]["loss"]
    shutil.rmtree(settings["from"])
    assert len(train(settings | {"steps": 9})) == 9


def test_a_stored_run_of_format_1_resumes(tmp_path):
    fixture = shutil.copytree(ROOT / "tests" / "fixtures" / "run-v1", tmp_path / "fixture")
    turnout("train", {}, "run.toml", cwd=fixture)
    want = json.loads((fixture / "losses.json").read_text())
    assert [line["loss"] for line in metrics(fixture / "out")] == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-00000008/state.json"])
def test_a_later_format_is_refused(settings, name):
    train(settings | {"save_every": 4})
    file = settings["out"] / name
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    assert "upgrade turnout" in refusal("train", settings)
