"""A result keeps all that was not trained, and nothing of the user's in its folder is lost."""

import json
import shutil
import signal
import subprocess

import pytest
import torch
import transformers
from chats import make_chat_model
from families import make_model
from safetensors.torch import load_file, save_file
from support import (
    change_json,
    command,
    refusal,
    train,
    turnout,
    wait_until,
    write_config,
    write_shard,
)
from turnout import train as train_here


@pytest.fixture
def tuning(tmp_path):
    data = write_shard(tmp_path / "a.bin", torch.randint(300, (200,)))
    settings = {"model": tmp_path / "base", "data": data, "out": tmp_path / "run"}
    return settings | {"seq_len": 10, "steps": 2, "optimizer.lr": 0.01}


def weights_in(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(("dtype", "ranks"), [("float32", 1), ("float16", 2), ("bfloat16", 1)])
def test_frozen_weights_keep_their_bits_and_all_keep_their_type(tmp_path, tuning, dtype, ranks):
    make_model("mixtral").to(getattr(torch, dtype)).save_pretrained(tmp_path / "base")
    want = weights_in(tmp_path / "base")
    want["model.norm.weight"] = want["model.norm.weight"].float()
    save_file(want, tmp_path / "base/model.safetensors")
    settings = tuning | {"freeze": "experts,embed_tokens", "mesh.fsdp": ranks}
    settings |= {"microbatch": 4, "save_every": 1, "keep_checkpoints": 1}
    train(settings, ranks)
    shutil.rmtree(tmp_path / "base")
    train(settings | {"steps": 5}, ranks)
    got = weights_in(tmp_path / "run/model")
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert got[name].dtype == tensor.dtype, name
        assert got[name].equal(tensor) == ("experts" in name or "embed" in name), name
    assert json.loads((tmp_path / "run/model/config.json").read_text())["dtype"] == dtype


def test_prediction_layers_that_are_not_trained_are_carried_through(tmp_path, tuning):
    make_model("deepseek_v3", tmp_path / "plain")
    train(tuning | {"model": tmp_path / "plain", "out": tmp_path / "first", "mtp.depth": 1})
    (tmp_path / "first/model/turnout.json").unlink()
    want = weights_in(shutil.move(tmp_path / "first/model", tmp_path / "base"))
    train(tuning)
    shutil.rmtree(tmp_path / "base")
    train(tuning | {"steps": 3})
    turnout("export", {"out": tmp_path / "copy"}, tmp_path / "run")
    for folder in (tmp_path / "run/model", tmp_path / "copy"):
        got = weights_in(folder)
        assert got.keys() == want.keys()
        unchanged = {name for name in want if got[name].equal(want[name]) and "e_score" not in name}
        assert unchanged == {
            name for name in want if ".layers.2." in name and "e_score" not in name
        }
        assert json.loads((folder / "config.json").read_text())["num_nextn_predict_layers"] == 1
        train(tuning | {"model": folder, "out": tmp_path / f"from-{folder.name}", "mtp.depth": 1})


def test_every_command_refuses_the_same_folder(tmp_path, tuning):
    make_model("llama", tmp_path / "base")
    change_json(tmp_path / "base/config.json", tie_word_embeddings=True)
    out = {"out": tmp_path / "new"}
    lines = {
        refusal("train", tuning),
        refusal("eval", {"data": tuning["data"]}, tmp_path / "base"),
        refusal("generate", {"prompt_ids": 1}, tmp_path / "base"),
        refusal("export", out, tmp_path / "base"),
        refusal("upcycle", out, tmp_path / "base"),
    }
    assert len(lines) == 1
    assert "lm_head.weight differs" in lines.pop()


def test_the_tokenizer_gives_the_sources_ids(tmp_path, tuning):
    """Without a qwen2 config beside it, transformers would take this one for a Llama's."""
    base = make_chat_model(tmp_path / "base")
    make_model("qwen2", base)
    change_json(base / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tool_use.jinja").write_text("{{ messages }}")
    (base / "chat_template.jinja").write_text("{{ messages[0].content }}")
    train(tuning | {"lora.rank": 2})
    turnout("upcycle", {"out": tmp_path / "sparse"}, base)
    text = "the work  of\nthe licence</s> is free"
    want = transformers.AutoTokenizer.from_pretrained(base)
    for folder in (tmp_path / "run/adapter", tmp_path / "sparse"):
        got = transformers.AutoTokenizer.from_pretrained(folder)
        assert got(text).input_ids == want(text).input_ids
        assert got.chat_template == want.chat_template


def test_a_tokenizer_beside_a_config_is_used(tmp_path, settings):
    folder = make_chat_model(tmp_path / "my")
    train(settings | {"model": folder / "config.json", "steps": 1})
    saved = settings["out"] / "model/tokenizer.json"
    assert saved.read_bytes() == (folder / "tokenizer.json").read_bytes()


def test_a_random_start_balances_without_a_coefficient(tmp_path, settings):
    config = write_config(tmp_path / "zero.json", router_aux_loss_coef=0)
    make_model("qwen3_moe", tmp_path / "base", router_aux_loss_coef=0.0)
    for model, weight in ((config, 0.01), (tmp_path / "base", 0)):
        out = tmp_path / f"run-{weight}"
        train(settings | {"model": model, "out": out, "steps": 1})
        recorded = json.loads((out / "run.json").read_text())["settings"]
        assert float(recorded["router.aux_weight"]) == weight


def test_what_the_user_changed_in_the_result_survives(tmp_path, settings):
    settings |= {"save_every": 2, "keep_checkpoints": 1}
    train(settings)
    model, elsewhere = settings["out"] / "model", tmp_path / "published"
    model.rename(elsewhere)
    model.symlink_to(elsewhere)
    change_json(model / "config.json", use_cache=False)
    theirs = {"README.md": "A card", "notes/a.txt": "A note", "config.json": None}
    (model / "notes").mkdir()
    for name, text in theirs.items():
        if text:
            (model / name).write_text(text)
        theirs[name] = (model / name).read_text()
    (settings["out"] / "checkpoints/step-00000008/scores.txt").write_text("0.5")
    before = (model / "model.safetensors").read_bytes()

    train(settings | {"steps": 10})
    assert model.readlink() == elsewhere
    assert {name: (model / name).read_text() for name in theirs} == theirs
    assert (model / "model.safetensors").read_bytes() != before
    assert (settings["out"] / "checkpoints/kept-step-00000008/scores.txt").read_text() == "0.5"
    assert not list(tmp_path.glob("published-*"))

    # Now the run's own config.json changes too, and the user has replaced the weights.
    (model / "model.safetensors").write_text("Quantised")
    said = turnout("train", settings | {"steps": 12, "save_dtype": "f32"}).stdout
    assert f"kept in {elsewhere}-kept" in said
    assert (tmp_path / "published-kept/config.json").read_text() == theirs["config.json"]
    assert (tmp_path / "published-kept/model.safetensors").read_text() == "Quantised"
    assert json.loads((model / "config.json").read_text())["dtype"] == "float32"


def test_another_runs_result_is_never_replaced(tmp_path, settings):
    train(settings)
    train(settings | {"out": tmp_path / "other", "optimizer.lr": 0.5e-3})
    model, theirs = settings["out"] / "model", tmp_path / "other/model"
    shutil.rmtree(model)
    model.symlink_to(theirs)
    assert "remove the link" in refusal("train", settings | {"steps": 9})
    model.unlink()
    shutil.copytree(theirs, model).chmod(0o700)
    train(settings | {"steps": 9})
    for file in theirs.iterdir():
        assert (settings["out"] / "model-kept" / file.name).read_bytes() == file.read_bytes()
    assert model.stat().st_mode & 0o777 == 0o700


def test_touching_the_files_that_frozen_weights_are_copied_from_loses_nothing(tmp_path, tuning):
    make_model("qwen3_moe", tmp_path / "base")

    def touch_all(_):
        for file in tmp_path.rglob("*.safetensors"):
            file.touch()

    assert train_here(**tuning | {"freeze": "experts", "save_every": 1}, on_step=touch_all).finished


def test_a_link_to_another_model_is_not_written_through(tmp_path, settings):
    train(settings)
    make_model("llama", tmp_path / "theirs")
    shutil.rmtree(settings["out"] / "model")
    (settings["out"] / "model").symlink_to(tmp_path / "theirs")
    assert "remove the link" in refusal("train", settings | {"steps": 9})


@pytest.fixture
def upcycling(tmp_path):
    """A process that is stopped in the middle of writing `tmp_path / "new"`."""
    make_model("qwen3", tmp_path / "dense", hidden_size=256, intermediate_size=512)
    (tmp_path / "new").mkdir()
    settings = {"out": tmp_path / "new", "experts": 64}
    with subprocess.Popen(command("upcycle", settings, tmp_path / "dense")) as process:
        assert wait_until((tmp_path / ".partial-new/new/config.json").exists, process)
        process.send_signal(signal.SIGSTOP)
        yield process
        process.kill()


def test_a_conversion_locks_its_folder_and_keeps_what_is_put_there(tmp_path, upcycling):
    assert "another process" in refusal("export", {"out": tmp_path / "new"}, tmp_path / "dense")
    (tmp_path / "new/README.md").write_text("A card")
    upcycling.send_signal(signal.SIGCONT)
    assert upcycling.wait() == 0
    assert {"README.md", "model.safetensors"} <= {
        file.name for file in (tmp_path / "new").iterdir()
    }
    assert not list(tmp_path.glob(".*"))


def test_an_interrupted_conversion_leaves_nothing(tmp_path, upcycling):
    upcycling.send_signal(signal.SIGINT)
    upcycling.send_signal(signal.SIGCONT)
    assert upcycling.wait() == -signal.SIGINT
    assert [*tmp_path.glob(".*"), *tmp_path.glob("new/*")] == []
