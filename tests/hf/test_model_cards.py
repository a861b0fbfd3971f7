"""A result's README.md is a valid model card, which tells nothing of this machine."""

import shutil

import pytest
from families import make_model
from huggingface_hub import ModelCard
from support import ROOT, change_json, train, turnout

COMMIT = "a" * 40


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """A base in Hugging Face's cache, with a card of its own."""
    cached = tmp_path / "hub/models--acme--base"
    make_model("qwen3_moe", cached / "snapshots" / COMMIT)
    (cached / "snapshots" / COMMIT / "README.md").write_text("---\nlicense: mit\n---\nThe base")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    data = shutil.copy(ROOT / "LICENSE", tmp_path / "private.txt")
    return {"model": "acme/base", "data": data, "out": tmp_path / "run", "steps": 2, "seq_len": 16}


def card_in(folder):
    card = ModelCard.load(folder / "README.md")
    for secret in ("private", "pytest", "/tmp", "The base\n", "license"):
        assert secret not in card.content
    return card


def test_an_adapter_and_its_exports_name_their_base_and_their_training(settings):
    train(settings | {"lora.rank": 3})
    run = settings["out"]
    checkpoint = shutil.copytree(run / "checkpoints/step-00000002", run / "copy")
    change_json(checkpoint / "adapter_config.json")  # Its checksum no longer holds.
    turnout("export", {"out": run / "merged"}, checkpoint)
    turnout("export", {}, run, "--adapter")
    for folder, library, relation in [
        ("adapter", "peft", "adapter"),
        ("merged", "transformers", "finetune"),
        ("adapter-vllm", "vllm", "adapter"),
    ]:
        card = card_in(run / folder)
        assert (card.data.base_model, card.data.library_name) == ("acme/base", library)
        assert card.data["base_model_relation"] == relation
        assert {"turnout", "moe"} <= set(card.data.tags)
        assert "2 steps" in card.text
        assert "`lora.rank`: `3`" in card.text


def test_a_resumed_model_still_names_its_base(settings):
    train(settings)
    train(settings | {"steps": 3})
    card = card_in(settings["out"] / "model")
    assert card.data.base_model == "acme/base"
    assert "3 steps" in card.text


@pytest.mark.parametrize("start", ["tiny", f"hub/models--acme--base/snapshots/{COMMIT}"])
def test_only_a_hub_id_is_given_as_the_base(settings, tmp_path, start):
    train(settings | {"model": start if start == "tiny" else tmp_path / start})
    card = card_in(settings["out"] / "model")
    assert card.data.base_model is None
    assert ("from scratch" in card.text) == (start == "tiny")


def test_a_local_base_is_not_taken_for_a_hub_id_from_another_folder(settings, tmp_path):
    make_model("qwen3_moe", tmp_path / "private/base")
    turnout("train", settings | {"model": "private/base"}, cwd=tmp_path)
    turnout("export", {"out": tmp_path / "e"}, settings["out"] / "checkpoints/step-00000002")
    assert card_in(tmp_path / "e").data.base_model is None


def test_an_edited_card_stays_as_the_run_goes_on(settings):
    settings["model"] = "tiny"
    train(settings)
    card = settings["out"] / "model/README.md"
    card.write_text(edited := card.read_text() + "My notes\n")
    for steps in (3, 4):
        train(settings | {"steps": steps})
        assert card.read_text() == edited
    assert not (settings["out"] / "model-kept").exists()
