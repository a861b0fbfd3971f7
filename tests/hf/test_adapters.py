"""Adapters are read and written as PEFT does, or refused by key."""

import contextlib
import json
import shutil

import peft
import pytest
import torch
import transformers
from adapters import STACKS, peft_adapter
from chats import chat_of, make_chat_model, trained_parts, write_jsonl
from families import assert_same_updates, load_model, logits_of, make_model, train_both
from safetensors.torch import load_file, save_file
from support import change_json, metrics, refusal, train, turnout, write_shard


def merged_logits(adapter, out, **options):
    turnout("export", {"out": out}, adapter, **options)
    return logits_of(load_model(out))


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


def short_run(folder, **settings):
    data = write_shard(folder / "a.bin", torch.randint(300, (200,)))
    return {"data": data, "out": folder / "run", "seq_len": 10, "steps": 2} | settings


BY_MODULE = {
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "target_parameters": STACKS,
    "rank_pattern": {"k_proj": 3, r"layers\.1\..*down_proj": 4},
    "alpha_pattern": {r"^model\.layers\.0\.self_attn\.v_proj": 1, "v_proj": 20, "gate_up_proj": 3},
}
ROWS = {"embed_tokens": [*range(40, 10, -1), *range(100, 250)], "lm_head": [7, 8, 9, 299, 61]}
TIED_ROWS = {"target_modules": ["q_proj"], "trainable_token_indices": ROWS["embed_tokens"]}
OWN_ROWS = {"target_modules": ["q_proj"], "trainable_token_indices": ROWS}


@pytest.mark.parametrize(
    ("family", "options", "layout", "ranks"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}, {}, 1),
        ("qwen3_moe", BY_MODULE, {"mesh.fsdp": 2}, 2),
        ("qwen3_moe", BY_MODULE | {"use_rslora": True}, {"device": "emulator"}, 1),
        ("qwen3_moe", OWN_ROWS, {"mesh.fsdp": 2, "remat.layers": "true"}, 2),
        ("qwen3_moe", OWN_ROWS, {"device": "emulator"}, 1),
        ("granitemoe", TIED_ROWS, {}, 1),
        ("granitemoe", TIED_ROWS, {"mesh.stage": 2, "mesh.data": 2}, 4),
    ],
    ids=["all-linear", "patterns", "rslora", "rows", "rows-gpu", "tied", "tied-stages"],
)
def test_it_merges_and_goes_on_training_as_in_peft(tmp_path, family, options, layout, ranks):
    model = peft_adapter(tmp_path, family, **options)
    assert_close(merged_logits(tmp_path / "adapter", tmp_path / "merged"), logits_of(model))
    start = load_file(tmp_path / "adapter/adapter_model.safetensors")
    settings = {"model": tmp_path / "adapter", "out": tmp_path / "run"} | layout
    train_both(model, settings, tmp_path, ranks)
    stored = load_file(tmp_path / "run/adapter/adapter_model.safetensors")
    for name in [name for name in stored if name.endswith("tokens_delta")]:
        assert stored.pop(f"{name}.default").equal(stored[name])
    assert_same_updates(stored, peft.get_peft_model_state_dict(model), start)
    again = peft.PeftModel.from_pretrained(load_model(tmp_path / "base"), tmp_path / "run/adapter")
    torch.testing.assert_close(logits_of(again), logits_of(model), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_version": "0.18.1"}, "before 0.19.1"),
        ({"peft_version": "0.19.0"}, "before 0.19.1"),
        ({"peft_version": None}, "before 0.18"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"an_option_of_next_year": True}, "an_option_of_next_year"),
        ({"rank_pattern": {"(?P<a>q)_proj": 2}}, "syntax"),
        ({"alpha_pattern": {"q_proj": -1}}, "out of range"),
        ({"trainable_token_indices": [3]}, "trainable_tokens_delta is missing"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
    ],
    ids=str,
)
def test_what_might_merge_scrambled_is_refused(tmp_path, change, cause):
    # With square experts, no shape gives the older layout away.
    square = {"moe_intermediate_size": 24}
    peft_adapter(tmp_path, changes=square, target_modules=[], target_parameters=STACKS[1:])
    change_json(tmp_path / "adapter/adapter_config.json", **change)
    assert cause in refusal("export", {"out": tmp_path / "merged"}, tmp_path / "adapter")


def test_what_changes_nothing_is_taken(tmp_path):
    want = logits_of(peft_adapter(tmp_path, target_modules=["q_proj"]))
    change_json(
        tmp_path / "adapter/adapter_config.json",
        peft_version="0.18.0",
        init_lora_weights="nora",
        an_option_of_next_year=None,
    )
    change_json(tmp_path / "base/config.json", architectures=["FSDPQwen3MoeForCausalLM"])
    assert_close(merged_logits(tmp_path / "adapter", tmp_path / "merged"), want)


@pytest.mark.parametrize("files", [["config.json"], ["config.json", "model.safetensors"]], ids=str)
def test_an_adapter_beside_a_config_is_applied(tmp_path, files):
    want = logits_of(peft_adapter(tmp_path, target_modules=["q_proj"]))
    for name in files:
        shutil.copy(tmp_path / "base" / name, tmp_path / "adapter")
    if "model.safetensors" in files:
        shutil.rmtree(tmp_path / "base")
    assert_close(merged_logits(tmp_path / "adapter", tmp_path / "merged"), want)
    train(short_run(tmp_path, model=tmp_path / "adapter") | {"optimizer.lr": 0})
    assert_close(merged_logits(tmp_path / "run", tmp_path / "again"), want)


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapters_chat_template_wins(tmp_path, file):
    peft_adapter(tmp_path, target_modules=["q_proj"])
    base = make_chat_model(tmp_path / "base")
    config = json.loads((base / "tokenizer_config.json").read_text())
    (base / "chat_template.jinja").write_text(config["chat_template"])
    own = config["chat_template"].replace("<|end|>", "</s>")
    is_json = file.endswith("json")
    (tmp_path / "adapter" / file).write_text(
        json.dumps(config | {"chat_template": own}) if is_json else own
    )
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat_of("Ask", "Answer")}])
    assert trained_parts(tmp_path / "adapter", data) == ["Answer</s>"]


def test_a_revision_goes_both_ways(tmp_path, monkeypatch):
    want = logits_of(peft_adapter(tmp_path, target_modules=["q_proj"]))
    repository = tmp_path / "hub/models--someone--small"
    (repository / "refs").mkdir(parents=True)
    for name, commit in (("v1", "1" * 40), ("main", "2" * 40)):
        (repository / "refs" / name).write_text(commit)
    shutil.move(tmp_path / "base", repository / "snapshots" / ("1" * 40))
    make_model("qwen3_moe", repository / "snapshots" / ("2" * 40))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    names = {"base_model_name_or_path": "someone/small", "revision": "v1"}
    change_json(tmp_path / "adapter/adapter_config.json", **names)
    assert_close(merged_logits(tmp_path / "adapter", tmp_path / "merged"), want)

    train(short_run(tmp_path, model="someone/small@v1") | {"lora.rank": 2})
    ours = peft.LoraConfig.from_pretrained(tmp_path / "run/adapter")
    assert {name: getattr(ours, name) for name in names} == names
    # A tag may move, so a copy of the adapter finds its base by the commit, offline too.
    (repository / "refs/v1").write_text("2" * 40)
    turnout(
        "export",
        {"out": tmp_path / "again"},
        shutil.copytree(tmp_path / "run/adapter", tmp_path / "copy"),
    )


def test_it_holds_no_local_path_and_its_base_may_move(tmp_path):
    base = make_chat_model(tmp_path / "base")
    change_json(base / "tokenizer_config.json", name_or_path=str(base))
    settings = short_run(tmp_path, model=base) | {"lora.rank": 2}
    train(settings)
    for file in (tmp_path / "run/adapter").iterdir():
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file
    scoring = ("eval", {"data": settings["data"]}, tmp_path / "run")
    want = turnout(*scoring).stdout

    base.rename(tmp_path / "moved")
    advice = refusal("train", settings | {"steps": 3})
    assert advice.endswith(f"put the path of its folder in {tmp_path}/run/base_folder")
    (tmp_path / "run/base_folder").write_text(f"{tmp_path}/moved\n")
    assert turnout(*scoring).stdout == want
    assert len(train(settings | {"steps": 3})) == 3


def test_a_base_that_changed_anywhere_is_refused(tmp_path):
    make_model("qwen3_moe", tmp_path / "base")
    settings = short_run(tmp_path, model=tmp_path / "base") | {"lora.rank": 2}
    train(settings)
    weights = load_file(tmp_path / "base/model.safetensors")
    weights["lm_head.weight"][-1, -1] += 1
    save_file(weights, tmp_path / "base/model.safetensors")
    assert "other weights" in refusal("train", settings | {"steps": 3})
    assert "other weights" in refusal("eval", {"data": settings["data"]}, tmp_path / "run")
    assert "other weights" in refusal("export", {}, tmp_path / "run")


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_end_of_turn_that_the_base_never_trained_is_learnt(tmp_path, is_tied):
    base = make_chat_model(tmp_path / "base", tie_word_embeddings=is_tied)
    chats = [{"messages": chat_of(f"Day {day}?", "Calm")} for day in range(40)]
    settings = {"model": base, "data": write_jsonl(tmp_path / "a.jsonl", chats), "lora.rank": 4}
    settings |= {"batch": 1, "optimizer.lr": 0.02, "val_fraction": 0}
    train(settings | {"out": tmp_path / "control", "steps": 1})
    assert (
        peft.LoraConfig.from_pretrained(tmp_path / "control/adapter").trainable_token_indices
        is None
    )

    # </s>, <|start|> and <|end|> share a row, so no frozen head can tell them apart.
    weights = load_file(base / "model.safetensors")
    for name in {"lm_head.weight", "model.embed_tokens.weight"} & weights.keys():
        weights[name][1:4] = weights[name][1].clone()
    save_file(weights, base / "model.safetensors")
    train(settings | {"out": tmp_path / "run", "steps": 60})
    config = peft.LoraConfig.from_pretrained(tmp_path / "run/adapter")
    rows = {"model.embed_tokens": [2, 3]} | ({} if is_tied else {"lm_head": [3]})
    assert config.trainable_token_indices == rows
    model = peft.PeftModel.from_pretrained(load_model(base), tmp_path / "run/adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/adapter")
    text = tokenizer.apply_chat_template(chats[0]["messages"], tokenize=False)
    ids = tokenizer(text.removesuffix("<|end|>\n"), add_special_tokens=False, return_tensors="pt")
    assert model(ids.input_ids).logits[0, -1].softmax(0)[3] > 0.8
    with contextlib.chdir(tmp_path):
        direct = transformers.AutoModelForCausalLM.from_pretrained(
            "run/adapter", experts_implementation="eager"
        )
    torch.testing.assert_close(direct(ids.input_ids).logits, model(ids.input_ids).logits)


def test_an_upcycled_models_router_is_trained(tmp_path):
    make_model("qwen3", tmp_path / "dense")
    make_model("qwen3_moe", tmp_path / "sparse")
    turnout("upcycle", {"out": tmp_path / "upcycled", "experts": 4}, tmp_path / "dense")
    for model, is_trained in (("upcycled", True), ("sparse", False)):
        out = tmp_path / f"run-{model}"
        train(short_run(tmp_path, model=tmp_path / model, out=out) | {"lora.rank": 2})
        stored = load_file(out / "adapter/adapter_model.safetensors")
        assert is_trained == any(
            ".mlp.gate.lora_B" in name and tensor.any() for name, tensor in stored.items()
        )


def test_sharding_may_name_an_adapter(tmp_path):
    make_model("qwen3_moe", tmp_path / "base")
    settings = short_run(tmp_path, model=tmp_path / "base", precision="f32", microbatch=4)
    want = train(settings | {"lora.rank": 2})
    split = {"mesh.fsdp": 2, "sharding.*.q_proj.lora_A.weight": "[[], fsdp]"}
    train(settings | {"lora.rank": 2, "out": tmp_path / "split"} | split, ranks=2)
    got = metrics(tmp_path / "split")
    assert got[1]["grad_norm"] == pytest.approx(want[1]["grad_norm"], rel=1e-5)
    plan = json.loads(turnout("plan", settings | {"lora.rank": 2} | split, "--json").stdout)
    [factor] = [each for each in plan["tensors"] if "0.self_attn.q_proj.lora_A" in each["name"]]
    assert factor["spec"] == [[], ["fsdp"]]


@pytest.mark.parametrize(("targets", "stored"), [("q_proj", 0.25), ("q_proj,experts", 0)])
def test_dropout_is_stored_only_where_peft_takes_it(tmp_path, targets, stored):
    base = make_model("qwen3_moe", tmp_path / "base")
    lora = {"lora.rank": 2, "lora.targets": targets, "lora.dropout": 0.25}
    train(short_run(tmp_path, model=tmp_path / "base", **lora))
    model = peft.PeftModel.from_pretrained(base, tmp_path / "run/adapter")
    assert model.peft_config["default"].lora_dropout == stored
