"""A random start takes its shape from settings, and any tokenizer."""

import json
import shutil

import pytest
import torch
import transformers
from chats import PAIRS, chat_of, make_chat_model, write_jsonl
from families import load_model
from support import ROOT, change_json, refusal, train, turnout, write_config, write_shard

SHAPE = {"shape.hidden": 24, "shape.layers": 1, "shape.experts": 3}
KEYS = (
    "hidden_size num_hidden_layers num_attention_heads num_key_value_heads head_dim num_experts "
    "num_experts_per_tok moe_intermediate_size"
)


@pytest.fixture
def settings(tmp_path):
    return {"data": ROOT / "LICENSE", "out": tmp_path / "run", "steps": 1, "batch": 1, "seq_len": 8}


def config_of(out):
    return json.loads((out / "model/config.json").read_text())


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ({}, [64, 4, 4, 4, 16, 8, 2, 64]),
        ({"hidden": 512, "layers": 1, "experts": 1}, [512, 1, 8, 4, 64, 1, 1, 512]),
        ({"hidden": 50, "kv_heads": 3, "top_k": 3}, [50, 4, 6, 3, 10, 8, 3, 64]),
        ({"heads": 2, "expert_width": 7}, [64, 4, 2, 2, 32, 8, 2, 7]),
    ],
    ids=str,
)
def test_the_rest_of_a_shape_follows_from_what_is_given(settings, shape, sizes):
    train(settings | {f"shape.{name}": size for name, size in shape.items()})
    config = config_of(settings["out"])
    assert [config[key] for key in KEYS.split()] == sizes
    load_model(settings["out"] / "model")


@pytest.mark.lengthy
def test_a_new_model_chats_with_another_models_tokenizer(settings, tmp_path):
    source = make_chat_model(tmp_path / "source")
    change_json(source / "tokenizer_config.json", pad_token="</s>")
    change_json(source / "generation_config.json", temperature=0.1, do_sample=True)
    theirs = transformers.AutoTokenizer.from_pretrained(source)
    data = write_jsonl(tmp_path / "chat.jsonl", [{"messages": chat_of(*PAIRS[0])}] * 8)
    settings |= SHAPE | {"tokenizer": source, "data": data, "seq_len": 64, "steps": 40}
    train(settings | {"steps": 20})
    shutil.rmtree(source)
    train(settings)

    result = settings["out"] / "model"
    model, ours = load_model(result), transformers.AutoTokenizer.from_pretrained(result)
    assert ours(PAIRS[1][0]) == theirs(PAIRS[1][0])
    config, defaults = model.config, model.generation_config
    assert (config.vocab_size, config.bos_token_id, config.eos_token_id) == (len(theirs), 0, 1)
    # As config.json's padding token, the end of a text would have no trained embedding.
    assert (config.pad_token_id, defaults.pad_token_id, defaults.do_sample) == (None, 1, None)
    prompt = ours.apply_chat_template(
        chat_of(PAIRS[0][0]), add_generation_prompt=True, return_tensors="pt"
    )
    reply = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert ours.decode(reply) == PAIRS[0][1] + "<|end|>"


@pytest.mark.lengthy
def test_a_bare_tokenizer_resizes_a_config_and_may_not_change(settings, tmp_path):
    file = tmp_path / "mine.json"
    shutil.copy(make_chat_model(tmp_path / "source") / "tokenizer.json", file)
    settings |= {
        "model": write_config(tmp_path / "config.json", vocab_size=999, pad_token_id=998),
        "tokenizer": file,
        "data": write_shard(tmp_path / "tokens.bin", torch.randint(300, (50,))),
    }
    train(settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["out"] / "model")
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<s>", "</s>")
    config = config_of(settings["out"])
    assert (config["vocab_size"], config["eos_token_id"]) == (300, 1)
    assert config.get("pad_token_id") is None
    file.write_text(file.read_text().replace("<|end|>", "<|stop|>"))
    assert "what tokenizer" in refusal("train", settings | {"steps": 2})


def test_a_trained_model_keeps_its_shape_and_its_tokenizer(settings, tmp_path):
    train(settings | SHAPE)
    run, again = settings["out"], settings | {"out": tmp_path / "again"}
    assert "its shape.layers is 1, not 2" in refusal(
        "train", settings | SHAPE | {"shape.layers": 2}
    )
    turnout("eval", settings | SHAPE | {"val_data": settings["data"]})
    for name, value in [("tokenizer", run / "model"), ("shape.hidden", 24)]:
        for verb, given in [
            ("train", again | {"model": run / "model"}),
            ("train", again | {"from": run}),
            ("plan", {"from": run}),
            ("eval", {"model": run, "data": settings["data"]}),
        ]:
            assert f"{name} is only for a random start" in refusal(verb, given | {name: value})


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"shape.top_k": 9}, "shape.top_k is 9; it cannot exceed shape.experts"),
        ({"shape.heads": 4, "shape.kv_heads": 3}, "must divide shape.heads"),
        ({"shape.hidden": 8192, "shape.heads": 1}, "shape.heads is 1"),
        ({"shape.hidden": 8, "model": "config.json"}, "config.json gives the model's shape"),
        ({"tokenizer": "gpt2"}, "tokenizer: 'gpt2' is not found"),
        ({"tokenizer": "."}, "tokenizer: . has no tokenizer.json"),
        ({"tokenizer": "config.json"}, "tokenizer: config.json is not a tokenizer.json"),
    ],
    ids=str,
)
def test_what_cannot_be_built_is_refused_by_name(tmp_path, monkeypatch, given, cause):
    monkeypatch.chdir(tmp_path)
    write_config(tmp_path / "config.json")
    assert cause in refusal("plan", given)
