"""Held-out data is held out, chats are whole, and `eval` scores what it was given."""

import json
import random
import re

import datasets
import numpy as np
import pytest
from chats import make_chat_model
from prepared_files import write_prepared
from support import ROOT, change_json, metrics, refusal, train, turnout

TEXT = (ROOT / "LICENSE").read_text()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat") / "model")


def scored(settings, *words):
    return json.loads(turnout("eval", settings, *words, "--json").stdout)


def write_texts(folder, sizes):
    for name, size in sizes.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(TEXT[size : 2 * size])
    return folder


def token_counts(settings):
    """Of the data, and of any validation data."""
    said = turnout("prepare", settings).stdout
    return [int(count) for count in re.findall(r": (\d+) tokens", said)]


@pytest.mark.parametrize(
    ("sizes", "want"),
    [
        ({"README.md": 50, "train.txt": 100, "validation.txt": 200, "test.txt": 400}, [100, 200]),
        ({"train/a.txt": 100, "train/unit-test.txt": 200, "test/train.txt": 400}, [300]),
        ({"wiki.train.raw": 100, "wiki.valid.raw": 200, "all.txt": 400}, [100, 200]),
        ({"train.en": 100, "Dev_01.en": 200, "test-00000-of-00001.en": 400}, [100, 200]),
        ({"a.md": 100, "b.txt": 200, "the-acid-test.txt": 400, "test/want.txt": 50}, [750]),
        ({"README.md": 50, "train/loop.cpp": 100, "test/loop.cpp": 200, "latest.txt": 400}, [750]),
        ({"the-great-train-robbery.txt": 100, "another-book.txt": 200}, [300]),
    ],
    ids=["files", "folders", "rest", "any extension", "texts", "code", "books"],
)
def test_a_folders_splits_are_respected(tmp_path, sizes, want):
    assert token_counts({"data": write_texts(tmp_path / "set", sizes)}) == want


@pytest.mark.parametrize(
    ("sizes", "named"),
    [
        ({"train.jsonl": 100, "holdout.jsonl": 200}, "holdout.jsonl"),
        ({"all.txt": 400, "val.txt": 100, "test.txt": 200}, "all.txt"),
        ({"a.py": 400, "package.json": 100}, "a.py"),
    ],
)
def test_a_folder_that_leaves_a_doubt_is_refused(tmp_path, sizes, named):
    assert f"set: {named} " in refusal("prepare", {"data": write_texts(tmp_path / "set", sizes)})


def test_what_is_named_decides_over_a_folders_splits(tmp_path):
    folder = write_texts(tmp_path / "set", {"train.txt": 100, "val.txt": 200, "test.txt": 400})
    assert token_counts({"data": folder, "val_data": folder / "test.txt"}) == [100, 400]
    assert token_counts({"data": folder / "test.txt", "val_data": folder}) == [400, 200]
    assert token_counts({"data": folder, "val_fraction": 0.5}) == [100]
    plain = write_texts(tmp_path / "plain", {"a.txt": 100, "b.txt": 200})
    assert token_counts({"data": plain, "val_data": plain / "b.txt"}) == [100, 200]
    (folder / "train.txt").unlink()
    assert "no training split" in refusal("prepare", {"data": folder})


def test_a_saved_data_set_is_trained_validated_and_scored_by_split(tmp_path, model):
    def split(count):
        rows = [{"prompt": f"Say {number}", "completion": "No"} for number in range(count)]
        return datasets.Dataset.from_list(rows)

    splits = {"train": split(9), "validation": split(3), "test": split(5)}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    settings = {"model": model, "data": tmp_path / "set", "out": tmp_path / "run", "steps": 1}
    said = turnout("train", settings).stdout
    assert "data: 9 chats" in said
    assert "leaving out test/data-00000-of-00001.arrow" in said
    own, test = scored(settings), scored(settings | {"data": tmp_path / "set/test"})
    assert own["loss"] == pytest.approx(metrics(tmp_path / "run")[0]["val_loss"], rel=1e-5)
    assert 5 * own["tokens"] == 3 * test["tokens"]
    assert "several splits" in refusal("eval", {"data": tmp_path / "set"}, model)


def random_chats(count, seed, reply=3):
    """As (ids, whether each is trained)."""
    ids = np.random.default_rng(seed).integers(4, 300, (count, 5 + reply)).tolist()
    return [(each, [False] * 5 + [True] * reply) for each in ids]


def test_records_are_held_out_by_content_and_duplicates_stay_together(tmp_path, model):
    chats = random_chats(200, seed=0)

    def held_out(records):
        data = write_prepared(tmp_path / "a.tokens", records, model)
        return scored({"data": data, "val_fraction": 0.1, "precision": "f32"}, model)

    want = held_out(chats)
    assert want["tokens"] == 20 * 3
    assert held_out(chats[::-1])["loss"] == pytest.approx(want["loss"], rel=1e-5)
    # Both copies of the same twenty, so none of them is also trained on.
    twice = held_out(random.Random(0).sample(chats * 2, 400))
    assert (twice["tokens"], twice["loss"]) == (120, pytest.approx(want["loss"], rel=1e-5))


def test_a_record_that_is_held_out_is_trained_in_no_source(tmp_path, model):
    chats = random_chats(200, seed=0)
    whole, part, few = (
        write_prepared(tmp_path / f"{count}.tokens", chats[:count], model) for count in (200, 60, 5)
    )
    settings = {"model": model, "seq_len": 7}  # So that each chat is a sequence.
    run = {"data": whole, "val_data": few, "out": tmp_path / "run", "batch": 5, "epochs": 1}
    assert "5 records of" in turnout("train", settings | run).stdout
    assert len(metrics(tmp_path / "run")) == 195 // 5

    def held_out(*words):
        return scored(settings | {"val_fraction": 0.1}, "--data", *words)["tokens"] // 3

    # The blend holds out whatever either source chose, from both.
    assert held_out(whole, part, "--data_weights", 1, 1) > held_out(whole) + held_out(part)


def test_a_runs_own_data_is_known_however_it_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(write_texts(tmp_path, {"a.txt": 1000, "b.txt": 2000}))
    settings = {"out": "run", "val_fraction": 0.1, "steps": 1}
    turnout("train", settings, "--data", "a.txt", "b.txt")
    want = scored(settings, "--data", "a.txt", "b.txt")
    assert scored(settings, "--data", "./b.txt", tmp_path / "a.txt") == want


def test_the_samples_of_one_record_stay_together(tmp_path, model):
    pairs = zip(random_chats(50, 0, reply=1), random_chats(50, 1, reply=100), strict=True)
    samples = [sample for pair in pairs for sample in pair]
    data = write_prepared(tmp_path / "a.tokens", samples, model, goes_on=range(0, 100, 2))
    assert scored({"data": data, "val_fraction": 0.195}, model)["tokens"] == 10 * 101


def test_a_new_kind_at_the_end_is_trained_and_the_rest_once(tmp_path, model):
    data = write_prepared(
        tmp_path / "a.tokens", random_chats(90, 0) + random_chats(10, 1, 4), model
    )
    settings = {"model": model, "data": data, "out": tmp_path / "run", "val_fraction": 0.1}
    lines = train(settings | {"batch": 1, "seq_len": 16})
    held_out = scored(settings)["tokens"]
    assert held_out < 40
    # A chat with a reply of n tokens has 4 + n inputs.
    trained = sum(sum(line["expert_load"][0]) for line in lines) // 2
    assert (90 * 7 + 10 * 8 - trained - held_out) / 4 in (10, 11)


def test_no_chat_is_cut_and_a_long_one_inflates_no_other_step(tmp_path, model):
    long_model = make_chat_model(tmp_path / "long")
    change_json(long_model / "config.json", max_position_embeddings=4096)
    chats = random_chats(400, 0)
    chats[150:150] = random_chats(1, 1, reply=1800)
    data = write_prepared(tmp_path / "a.tokens", chats, long_model)
    settings = {"model": long_model, "data": data, "out": tmp_path / "run", "batch": 1}
    steps = sorted(sum(line["expert_load"][0]) // 2 for line in train(settings))
    assert (sum(steps), steps[-1]) == (400 * 7 + 1804, 1804)
    assert steps[-2] <= 1024
    assert len(train(settings | {"steps": len(steps) + 1})) == len(steps) + 1
    assert scored({"data": data, "seq_len": 64}, long_model)["tokens"] == 400 * 3 + 1800

    assert "max_len=1804 to take them whole" in refusal("prepare", {"model": model, "data": data})
    assert (
        "cuts 1 of 401" in turnout("prepare", {"model": model, "data": data, "max_len": 128}).stderr
    )


@pytest.mark.parametrize(
    "documents",
    [[([5], [True])] * 99, [([5, 6, 7], [True, False, False])] * 99],
    ids=["one", "mask"],
)
def test_data_with_nothing_to_predict_is_refused(tmp_path, model, documents):
    data = write_prepared(tmp_path / "a.tokens", documents, model, are_chats=False)
    settings = {"model": model, "data": data, "out": tmp_path / "run", "seq_len": 4}
    assert "no token to predict" in refusal("train", settings)


def test_eval_splits_only_a_runs_own_data(tmp_path, model):
    own = write_prepared(tmp_path / "own.tokens", random_chats(200, 0), model)
    other = write_prepared(tmp_path / "other.tokens", random_chats(150, 1), model)
    settings = {"model": model, "data": own, "out": tmp_path / "run", "seq_len": 16, "steps": 2}
    settings["lora.rank"] = 2
    lines = train(settings)
    assert scored(settings)["loss"] == pytest.approx(lines[-1]["val_loss"], rel=1e-5)
    assert scored(settings | {"data": other})["tokens"] == 150 * 3
    assert scored(settings | {"data": other, "val_fraction": 0.5})["tokens"] == 150 * 3
    assert scored({"data": own}, settings["out"])["tokens"] == 200 * 3

    assert "there is no run" in refusal("eval", settings | {"out": tmp_path / "rnu"})
    assert "did not begin from" in refusal("eval", settings | {"model": tmp_path / "run/adapter"})
    assert "held its data out with" in refusal("eval", settings | {"val_fraction": 0.5})
    whole = settings | {"out": tmp_path / "whole", "val_fraction": 0}
    train(whole)
    assert "held nothing out" in refusal("eval", whole)
    write_prepared(own, random_chats(200, 2), model)
    assert "no longer gives the tokens" in refusal("eval", settings)


def test_other_data_is_scored_in_place_of_a_runs_val_data(tmp_path, settings):
    files = write_texts(tmp_path / "texts", {"a.txt": 200, "b.txt": 400})
    train(settings := settings | {"val_data": files / "a.txt"})
    assert scored(settings)["tokens"] == 199
    assert scored(settings | {"data": files / "b.txt"})["tokens"] == 399


@pytest.mark.parametrize("glob", ["", "/*", "/*.jsonl"])
def test_an_out_that_would_be_read_as_data_is_refused(tmp_path, settings, glob):
    folder = write_texts(tmp_path / "d", {"a.txt": 400})
    assert "read as data" in refusal("train", settings | {"data": f"{folder}{glob}", "out": folder})
    assert [file.name for file in folder.iterdir()] == ["a.txt"]
    for steps in (1, 2):
        train(settings | {"data": f"{folder}/*.txt", "out": folder, "steps": steps})


def test_a_copy_of_the_training_data_is_refused_for_validation(tmp_path, settings):
    copy = tmp_path / "copy.txt"
    copy.write_bytes(settings["data"].read_bytes())
    assert "has the same tokens as" in refusal("train", settings | {"val_data": copy})
    assert "in both" in turnout("train", settings | {"val_data": settings["data"]}).stderr
