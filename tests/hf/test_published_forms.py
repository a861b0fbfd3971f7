"""Multimodal wrappers, and the other ways in which published folders differ from the plain one."""

import copy
import json

import peft
import pytest
import torch
import transformers
from families import (
    COMMON,
    EXACT,
    EXPERTS,
    FAMILIES,
    assert_same_updates,
    load_model,
    logits_of,
    make_model,
    randomize_vectors,
    train_both,
)
from safetensors.torch import load_file, save_file
from support import change_json, loss_of, refusal, train, turnout, write_shard
from turnout._helper.prepared_file import PreparedWriter

QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 24,
    "num_position_embeddings": 4,
    "patch_size": 2,
}
TOWER = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
M_ROPE = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "mrope_section": [2, 1, 1],
    "mrope_interleaved": True,
}
WRAPPERS = {
    "qwen3_5_moe": (FAMILIES["qwen3_5_moe_text"], QWEN_VISION),
    "qwen3_5": (FAMILIES["qwen3_5_text"], QWEN_VISION),
    "qwen3_vl_moe": (
        EXPERTS | {"head_dim": 8, "rope_parameters": M_ROPE},
        QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
    "gemma4": (
        FAMILIES["gemma4_text"] | {"pad_token_id": 0},
        TOWER
        | {
            "num_key_value_heads": 1,
            "head_dim": 8,
            "position_embedding_size": 4,
            "use_clipped_linears": True,
        },
    ),
    "kimi_k25": (FAMILIES["deepseek_v3"], TOWER),
}


def make_wrapped(name, folder):
    text, vision = copy.deepcopy(WRAPPERS[name])
    config = transformers.AutoConfig.for_model(
        name, text_config=COMMON | text, vision_config=vision
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, experts_implementation="eager"
    )
    randomize_vectors(model)
    model.save_pretrained(folder)
    # transformers 5.17 saves Kimi's text layers under the name of its vision tower's blocks.
    change_tensors(
        folder,
        lambda saved: {key.replace("model.blocks.", "model.layers."): saved[key] for key in saved},
    )
    return model


def load_wrapped(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def change_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def described(folder):
    return {name: (t.shape, t.dtype) for name, t in load_file(folder / "model.safetensors").items()}


@pytest.fixture
def data(tmp_path):
    return write_shard(tmp_path / "a.bin", torch.randint(300, (200,)))


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_trains_its_text_model_and_keeps_the_rest(tmp_path, name):
    start, result = tmp_path / "start", tmp_path / "run" / "model"
    model = make_wrapped(name, start)
    before = copy.deepcopy(model.state_dict())
    (start / "preprocessor_config.json").write_text("{}")
    for key, parameter in model.named_parameters():
        parameter.requires_grad_("language_model" in key or "lm_head" in key)
    train_both(model, {"model": start, "out": tmp_path / "run"}, tmp_path)
    assert described(result) == described(start)
    assert (result / "preprocessor_config.json").exists()
    after, want = load_wrapped(result).state_dict(), model.state_dict()
    text = {key for key in want if "language_model" in key or "lm_head" in key}
    assert text < want.keys()
    assert all(after[key].equal(before[key]) for key in want.keys() - text)
    assert_same_updates({key: after[key] for key in text}, {key: want[key] for key in text}, before)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrappers_adapter_gives_peft_the_merged_models_logits(tmp_path, data, name):
    plain = logits_of(make_wrapped(name, tmp_path / "start"))
    given = {"model": tmp_path / "start", "data": data, "out": tmp_path / "run"}
    train(EXACT | given | {"lora.rank": 2, "optimizer.eps": 1e-8})
    turnout("export", {}, tmp_path / "run")
    assert described(tmp_path / "run" / "merged") == described(tmp_path / "start")
    adapted = logits_of(
        peft.PeftModel.from_pretrained(
            load_wrapped(tmp_path / "start"), tmp_path / "run" / "adapter"
        )
    )
    assert (adapted - plain).abs().max() > 0.1
    merged = logits_of(load_wrapped(tmp_path / "run" / "merged"))
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=0)


def test_an_adapter_of_the_text_model_alone_fits_its_wrapper(tmp_path):
    make_wrapped("qwen3_5", tmp_path / "base")
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["in_proj_a", "q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(text, config)
    model.save_pretrained(tmp_path / "adapter")
    turnout("export", {"out": tmp_path / "merged"}, tmp_path / "adapter")
    torch.testing.assert_close(
        logits_of(load_wrapped(tmp_path / "merged")), logits_of(model), atol=1e-4, rtol=0
    )


def test_prediction_layers_and_odd_json_reach_the_result_through_a_resume(tmp_path, data):
    start, result = tmp_path / "start", tmp_path / "run" / "model"
    make_model("nemotron_h", start, num_nextn_predict_layers=1)
    change_json(
        start / "config.json", time_step_limit=[0.0, float("inf")], _note='a "NaN\\" Infinity'
    )
    carried = {
        "mtp.0.scalar": torch.tensor(-torch.inf),
        "backbone.mtp.ids": torch.arange(5),
        "mtp.0.empty": torch.zeros(0, 3),
        "mtp.0.kernel": torch.randn(2, 1, 3, 2, 2).half(),
    }
    change_tensors(start, lambda tensors: tensors | carried)
    given = {
        "model": start,
        "data": data,
        "out": tmp_path / "run",
        "seq_len": 8,
        "freeze": "embed_tokens",
    }
    for steps in (1, 2):
        train(given | {"steps": steps})
    assert described(result) == described(start)
    saved = load_file(result / "model.safetensors")
    assert all(saved[name].equal(tensor) for name, tensor in carried.items())
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (start, result))
    assert after == before
    assert "mtp.depth is not implemented for nemotron_h" in refusal(
        "plan", {"model": start, "mtp.depth": 1}
    )


def test_qwen3_vls_transposed_experts_stay_transposed(tmp_path, data):
    start = tmp_path / "start"
    model = make_wrapped("qwen3_vl_moe", start)
    stacks = {
        name: t.mT.contiguous() for name, t in model.state_dict().items() if ".experts." in name
    }
    change_tensors(start, lambda tensors: tensors | stacks)
    given = {"model": start, "data": data, "out": tmp_path / "run", "freeze": "experts"}
    for steps in (1, 2):
        train(EXACT | given | {"steps": steps})
    saved = load_file(tmp_path / "run" / "model" / "model.safetensors")
    assert all(saved[name].equal(tensor) for name, tensor in stacks.items())


def test_minimax_rotates_what_rotary_dim_says_and_tells_transformers(tmp_path, data):
    start = tmp_path / "start"
    model = make_model("minimax_m2", start, partial_rotary_factor=0.5)
    config = json.loads((start / "config.json").read_text())
    config = {
        key: config[key] for key in config.keys() - {"rope_parameters", "partial_rotary_factor"}
    }
    (start / "config.json").write_text(json.dumps(config))
    whole_head = loss_of(start, data)
    change_json(start / "config.json", rotary_dim=4)
    assert loss_of(start, data) != whole_head
    train_both(model, {"model": start, "out": tmp_path / "run"}, tmp_path)
    torch.testing.assert_close(
        logits_of(load_model(tmp_path / "run" / "model")), logits_of(model), atol=1e-3, rtol=0
    )
    given = {"model": start, "data": data, "out": tmp_path / "lora", "seq_len": 8, "steps": 1}
    told = turnout("train", given | {"lora.rank": 2})
    assert "partial_rotary_factor=0.5" in told.stdout + told.stderr


def test_nemotrons_step_has_no_floor_at_time_step_min(tmp_path, data):
    make_model("nemotron_h", tmp_path)
    want = loss_of(tmp_path, data)
    change_json(tmp_path / "config.json", time_step_min=0.05, mamba_num_groups=2, mamba_state_dim=5)
    assert loss_of(tmp_path, data) == want
    change_json(tmp_path / "config.json", time_step_limit=[0.05, float("inf")])
    assert loss_of(tmp_path, data) != want


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_k25"])
def test_a_wrapper_decides_the_tying_and_the_end_tokens_and_may_have_its_own_router(tmp_path, name):
    start = tmp_path / "start"
    make_wrapped(name, start)
    config = json.loads((start / "config.json").read_text())
    config["text_config"]["tie_word_embeddings"] = not config.pop("tie_word_embeddings")
    own = {"router.scale": 3} if name == "kimi_k25" else {}
    if not own:
        config["text_config"]["output_gate_type"] = "swish"
    (start / "config.json").write_text(json.dumps(config | {"eos_token_id": [3, 4]}))
    (start / "generation_config.json").unlink()
    with (tmp_path / "a.tokens").open("wb") as file:
        writer = PreparedWriter(file)
        writer.add([5, 6, 7, 9])
        writer.finish(True, {"end_of_turn": 9, "end_of_call": 8})
    for steps in (1, 2):
        train(
            {"model": start, "data": tmp_path / "a.tokens", "out": tmp_path / "run", "steps": steps}
            | own
        )
    result = tmp_path / "run" / "model"
    assert described(result) == described(start)
    assert json.loads((result / "generation_config.json").read_text())["eos_token_id"] == [
        3,
        4,
        9,
        8,
    ]


def test_gpt_osss_published_auxiliary_weight_is_not_inherited(tmp_path, data):
    make_model("gpt_oss", tmp_path / "start", router_aux_loss_coef=0.9)
    given = {"model": tmp_path / "start", "data": data, "seq_len": 8, "steps": 1}
    [got] = train(given | {"out": tmp_path / "default"})
    [want] = train(given | {"out": tmp_path / "small", "router.aux_weight": 0.001})
    assert got["grad_norm"] == want["grad_norm"]
    told = turnout("train", given | {"out": tmp_path / "told"})
    assert "router_aux_loss_coef=0.9" in told.stdout + told.stderr


def test_a_format_that_is_not_implemented_is_planned_and_not_trained(tmp_path, data):
    text = (
        COMMON
        | FAMILIES["deepseek_v3"]
        | {"model_type": "kimi_k2", "quantization_config": {"quant_method": "awq"}}
    )
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "kimi_k25", "text_config": text})
    )
    assert "plans a bf16 copy" in turnout("plan", {"model": tmp_path}).stderr
    given = {"data": data, "out": tmp_path / "run", "seq_len": 8, "steps": 1}
    assert 'quant_method is "awq"' in refusal("train", given | {"model": tmp_path})
    train(given | {"model": tmp_path / "config.json"})
    assert "quantization_config" not in (tmp_path / "run" / "model" / "config.json").read_text()


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("gemma4_text", {"hidden_size_per_layer_input": None}, "hidden_size_per_layer_input"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "only causal"),
        (
            "gemma4_text",
            {"per_layer_config": {"1": {"hidden_size": 8}}},
            "per_layer_config.1.hidden_size",
        ),
        ("gpt_oss", {"swiglu_limit": 5}, "swiglu_limit"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "must divide linear_num_value_heads"),
        ("qwen3_next", {"partial_rotary_factor": 0.2}, "even number"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, "each letter"),
        ("lfm2_moe", {"layer_types": None}, "layer_types is missing"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("granitemoehybrid", {"time_step_limit": [1, 0]}, "time_step_limit"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, changes, words):
    config = COMMON | FAMILIES[family] | changes | {"model_type": family}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert words in refusal("plan", {"model": tmp_path / "config.json"})


def test_a_models_own_code_is_kept_with_its_imports_and_other_scripts_are_not(tmp_path, data):
    start = tmp_path / "start"
    make_model("deepseek_v3", start)
    for name, text in {
        "modeling_kimi": "from .media import x",
        "media": "from .tools import y",
        "tools": "from .media import x",
        "my_secrets": "",
    }.items():
        (start / f"{name}.py").write_text(text)
    train({"model": start, "data": data, "out": tmp_path / "run", "seq_len": 8, "steps": 1})
    kept = {file.stem for file in (tmp_path / "run" / "model").glob("*.py")}
    assert kept == {"modeling_kimi", "media", "tools"}


@pytest.mark.parametrize(
    ("name", "head"), [("qwen3_5", "lm_head.weight"), ("kimi_k25", "language_model.lm_head.weight")]
)
def test_a_wrappers_frozen_head_keeps_its_own_type(tmp_path, data, name, head):
    start, run = tmp_path / "start", tmp_path / "run"
    make_wrapped(name, start)
    change_json(start / "config.json", tie_word_embeddings=False)
    values = torch.randn(COMMON["vocab_size"], COMMON["hidden_size"])
    change_tensors(
        start, lambda saved: {k: t.bfloat16() for k, t in saved.items()} | {head: values}
    )
    train({"model": start, "data": data, "out": run, "seq_len": 8, "steps": 1, "freeze": "lm_head"})
    saved = load_file(run / "model" / "model.safetensors")
    assert saved[head].dtype == torch.float32
    assert saved[head].equal(values)
    assert {saved[key].dtype for key in saved if "embed_tokens" in key} == {torch.bfloat16}


def test_a_vision_tower_under_a_text_config_is_refused_before_training(tmp_path, data):
    start = tmp_path / "start"
    make_wrapped("qwen3_5", start)
    text = json.loads((start / "config.json").read_text())["text_config"]
    (start / "config.json").write_text(json.dumps(text))
    given = {"model": start, "data": data, "out": tmp_path / "run", "seq_len": 8, "steps": 1}
    assert "no place for the tensor model.visual" in turnout("train", given, status=2).stderr


@pytest.mark.parametrize(
    ("family", "key"),
    [("qwen3_5_text", "mtp_num_hidden_layers"), ("nemotron_h", "num_nextn_predict_layers")],
)
def test_a_random_start_counts_no_prediction_layers_that_it_lacks(tmp_path, data, family, key):
    config, run = tmp_path / "start" / "config.json", tmp_path / "run"
    make_model(family, config.parent)
    change_json(config, **{key: 1})
    train({"model": config, "data": data, "out": run, "seq_len": 8, "steps": 1})
    assert json.loads((run / "model" / "config.json").read_text())[key] == 0
    load_model(run / "model")


def test_kimi_k2s_adapter_loads_in_peft_on_deepseek_v3s_class(tmp_path, data):
    start, run = tmp_path / "start", tmp_path / "run"
    plain = logits_of(make_model("deepseek_v3", start))
    change_json(start / "config.json", model_type="kimi_k2")
    train(EXACT | {"model": start, "data": data, "out": run, "lora.rank": 2, "optimizer.eps": 1e-8})
    turnout("export", {}, run)

    def load(folder):
        config = transformers.DeepseekV3Config.from_pretrained(folder)
        config.model_type = "deepseek_v3"
        return transformers.DeepseekV3ForCausalLM.from_pretrained(
            folder, config=config, experts_implementation="eager"
        )

    adapted = logits_of(peft.PeftModel.from_pretrained(load(start), run / "adapter"))
    assert (adapted - plain).abs().max() > 0.1
    torch.testing.assert_close(logits_of(load(run / "merged")), adapted, atol=1e-4, rtol=0)
