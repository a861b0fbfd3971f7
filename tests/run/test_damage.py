"""Kills and damaged files lose nothing that was saved. tests/slow has many more kills."""

import json
import random
import shutil

import pytest
from kills import kill_and_resume
from support import refusal, results, train, turnout


@pytest.mark.parametrize(("ranks", "kills"), [(1, 25), (2, 4)])
def test_kills_at_random_moments_change_no_bit(settings, ranks, kills):
    kill_and_resume(settings | {"mesh.expert": ranks}, ranks, kills)


def flipped(content, at):
    # Text mostly stays valid, so that only a checksum can find it.
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def damages(content, draw):
    """None stands for a missing file."""
    places = [0, len(content) - 1, *draw.sample(range(len(content)), 3)]
    yield from (flipped(content, at) for at in places)
    yield from (content[: len(content) // 2], b"", content + b"\0", bytes(len(content)), None)


def damage(file, content):
    file.unlink() if content is None else file.write_bytes(content)


@pytest.mark.parametrize("tuning", [{}, {"lora.rank": 2}], ids=["full", "lora"])
def test_any_damage_to_a_checkpoint_is_named_passed_over_and_kept(settings, tmp_path, tuning):
    if tuning:
        train(settings | {"out": tmp_path / "base"})
        settings |= tuning | {"model": tmp_path / "base" / "model"}
    settings |= {"steps": 2, "save_every": 1, "batch": 1, "threads": 1}
    train(settings)
    want, draw = results(settings["out"]), random.Random(0)
    latest = settings["out"] / "checkpoints" / "step-00000002"
    aside = latest.with_name("damaged-step-00000002")
    files = sorted(latest.iterdir())
    assert len(files) >= 7
    for file in files:
        for content in damages(file.read_bytes(), draw):
            damage(file, content)
            [warning] = turnout("train", settings).stderr.splitlines()
            assert f"going back to step 1, past a damaged checkpoint: {file}" in warning
            assert results(settings["out"]) == want
            kept = aside / file.name
            assert (kept.read_bytes() if kept.exists() else None) == content
            shutil.rmtree(aside)


def test_damage_that_one_rank_finds_sends_all_back(settings):
    settings |= {"steps": 2, "save_every": 1, "microbatch": 1, "mesh.expert": 2}
    train(settings, ranks=2)
    want, said = results(settings["out"]), ""
    # Ranks check the files in turn.
    for name in ("model.safetensors", "optimizer.safetensors"):
        file = settings["out"] / "checkpoints" / "step-00000002" / name
        damage(file, flipped(file.read_bytes(), -4))
        errors = turnout("train", settings, ranks=2).stderr
        assert errors.count(f"{file}: it does not match its checksum") == 1
        assert results(settings["out"]) == want
        said += errors
    assert said.count("rank 1: ") == 1


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_with_no_intact_checkpoint_nothing_is_touched(settings):
    train(settings | {"save_every": 4})
    for file in settings["out"].glob("checkpoints/*/optimizer.safetensors"):
        damage(file, flipped(file.read_bytes(), -4))
    before = contents(settings["out"])
    assert "no checkpoint is intact" in refusal("train", settings | {"steps": 9})
    assert contents(settings["out"]) == before


def test_a_damaged_version_is_not_only_blamed_on_a_later_release(settings):
    train(settings | {"save_every": 4})
    state = settings["out"] / "checkpoints" / "step-00000008" / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 3}))
    before = contents(settings["out"])
    assert f"it is damaged: move {state.parent} away" in refusal("train", settings)
    assert contents(settings["out"]) == before


def test_a_checkpoint_under_another_steps_name_is_passed_over(settings):
    train(settings)
    want, folder = results(settings["out"]), settings["out"] / "checkpoints"
    shutil.copytree(folder / "step-00000008", folder / "step-00000009")
    assert "step-00000009: it holds step 8" in turnout("train", settings).stderr
    assert results(settings["out"]) == want


@pytest.mark.parametrize("content", [b"", b'{"format_version": 1}', None])
def test_a_damaged_record_is_restored_from_the_checkpoint(settings, content):
    train(settings)
    record = settings["out"] / "run.json"
    want = record.read_bytes()
    damage(record, content)
    assert (str(record) in turnout("train", settings).stderr) == (content is not None)
    assert record.read_bytes() == want


def test_a_line_survives_a_kill_while_its_validation_is_added(settings):
    settings |= {"steps": 2, "val_fraction": 0.02}
    train(settings)
    log = settings["out"] / "metrics.jsonl"
    whole = log.read_bytes()
    for end in range(whole.rindex(b',"val_loss"'), len(whole)):
        log.write_bytes(whole[:end])
        assert not turnout("train", settings).stderr
        assert log.read_bytes() == whole


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_damaged_model_is_written_again_and_an_intact_one_is_not(settings, ranks):
    settings |= {"steps": 1, "microbatch": 1, "mesh.expert": ranks}
    train(settings, ranks)
    file = settings["out"] / "model" / "model.safetensors"
    want, first = file.read_bytes(), file.stat().st_ino
    train(settings, ranks)
    assert file.stat().st_ino == first
    for content in (flipped(want, -4), want[:1000], None):
        damage(file, content)
        train(settings, ranks)
        assert file.read_bytes() == want


def test_a_model_that_had_stepped_aside_comes_back_with_the_users_files(settings):
    train(settings)
    model = settings["out"] / "model"
    (model / "model-q4.safetensors").write_text("mine")
    model.rename(model.with_name(".partial-model-replaced"))
    model.with_name(".partial-model").mkdir()
    train(settings | {"steps": 9})
    assert (model / "model-q4.safetensors").read_text() == "mine"
    assert not [*settings["out"].glob(".partial*")]


def test_only_a_runs_own_unfinished_files_are_removed(settings):
    out = settings["out"]
    out.mkdir()
    others = [out / ".partial-merged", out / ".partial-notes"]
    for file in (*others, out / ".partial-model"):
        file.touch()
    (out / "run.json").write_text('{"mine": 1}')
    before = contents(out)
    assert "not turnout's" in refusal("train", settings)
    assert contents(out) == before
    (out / "run.json").unlink()
    train(settings)
    train(settings)
    assert sorted(out.glob(".partial*")) == others


def test_an_earlier_checkpoint_serves_when_the_later_records_are_gone(settings):
    train(settings | {"save_every": 4})
    want = results(settings["out"])
    for name in ("run.json", "checkpoints/step-00000008/run.json"):
        (settings["out"] / name).unlink()
    assert "going back to step 4" in turnout("train", settings).stderr
    assert results(settings["out"]) == want
