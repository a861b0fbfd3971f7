"""Runs that were stopped part-way by the code that wrote their formats, and their own numbers.

Each is LoRA on a data set's folder, with a test split, turn markers in messages, reasoning that the
template drops, chats longer than seq_len, and a rate that has begun to decay.
"""

import json
import shutil

import pytest
from support import ROOT, metrics, turnout


@pytest.mark.parametrize("name", ["chats-v1", "chats-v2"])
def test_a_stored_run_resumes_with_its_own_tokens_split_and_rate(tmp_path, name):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "chats-v1", tmp_path / "copy")
    shutil.rmtree(folder / "run")
    shutil.copytree(ROOT / "tests" / "fixtures" / name, folder, dirs_exist_ok=True)
    want = json.loads((folder / "steps.json").read_text())
    assert len(metrics(folder / "run")) == len(want) - 2
    turnout("train", {"time_limit": 0.001}, "run.toml", cwd=folder, status=None)
    turnout("train", {"save_dtype": "f32"}, "run.toml", cwd=folder)
    for got, step in zip(metrics(folder / "run"), want, strict=True):
        assert {key: got[key] for key in step} == pytest.approx(step, rel=1e-4)
    scored = json.loads(turnout("eval", {}, "run.toml", "--json", cwd=folder).stdout)
    assert scored["loss"] == pytest.approx(want[-1]["val_loss"], rel=1e-4)


def test_a_stored_dpo_run_resumes_with_its_pairs_reference_and_patience(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/dpo-v1", tmp_path / "copy")
    want = json.loads((folder / "steps.json").read_text())
    assert len(metrics(folder / "run")) < len(want)
    shutil.copytree(ROOT / "tests/fixtures/lora-v1/base", folder / "base")
    turnout("train", {}, "run.toml", cwd=folder)
    for got, step in zip(metrics(folder / "run"), want, strict=True):
        assert {key: got[key] for key in step} == pytest.approx(step, rel=1e-4, abs=1e-6)


@pytest.mark.lengthy
def test_stored_prepared_data_of_version_2_is_read():
    fixtures = ROOT / "tests" / "fixtures"
    settings = {"model": fixtures / "chats-v1/base", "show": 3}
    stored, fresh = (
        turnout("prepare", settings | {"data": fixtures / data}).stdout.partition(" ---\n")[2]
        for data in ("chats-v2/train.jsonl.tokens", "chats-v1/data/train.jsonl")
    )
    assert "⟦" in stored
    assert [line for line in stored.splitlines() if not line.startswith("---")] == [
        line for line in fresh.splitlines() if not line.startswith("---")
    ]
