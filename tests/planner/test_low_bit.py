"""`quantize`, `optimizer.state` and `experts_device`, as a user meets them."""

import json
import re

import pytest
import torch
from families import EXACT, make_model
from quantizing import quantize_folder
from support import LARGE, metrics, refusal, results, train, turnout, write_config, write_shard


@pytest.fixture
def run(tmp_path):
    make_model("qwen3_moe", tmp_path / "base", hidden_size=32, moe_intermediate_size=64)
    data = write_shard(tmp_path / "tokens.bin", torch.randint(300, (2000,)))
    return EXACT | {"model": tmp_path / "base", "data": data, "out": tmp_path / "run"}


@pytest.fixture
def large(tmp_path):
    model = write_config(tmp_path / "config.json", **LARGE)
    return {"model": model, "lora.rank": 8, "seq_len": 1024, "threads": 2}


def planned(settings):
    return json.loads(turnout("plan", settings, "--json").stdout)


def scored(model, **settings):
    done = turnout("eval", settings | {"precision": "f32"}, model, "--json")
    return json.loads(done.stdout)["loss"], done.stderr


def remedy_for(settings):
    [warning] = planned(settings)["warnings"]
    return re.search("it would fit with (.*)", warning)[1]


def test_a_30b_model_fits_in_22_gib(large):
    small = {"quantize": "4bit", "optimizer.state": "8bit", "remat.layers": "true"}
    assert planned(large | small)["ranks"][0]["peak_bytes"] <= 22 << 30


@pytest.mark.parametrize(
    ("machine", "remedy"),
    [
        ({"memory_limit": "61GiB"}, "optimizer.state=8bit"),
        ({"memory_limit": "40GiB"}, "quantize=8bit"),
        ({"memory_limit": "32GiB"}, "quantize=4bit"),
        ({"memory_limit": "22GiB"}, "optimizer.state=8bit quantize=4bit"),
        ({"memory_limit": "16GiB"}, "mesh.expert=8 on 8 ranks"),
    ],
    ids=str,
)
def test_a_refusal_proposes_the_mildest_change_before_more_ranks(large, machine, remedy):
    assert remedy_for(large | machine) == remedy
    if "ranks" not in remedy:
        assert (
            planned(large | machine | dict(x.split("=") for x in remedy.split()))["warnings"] == []
        )


def test_the_experts_go_to_the_host_only_if_the_gpu_is_too_small(large):
    gpu = large | {"device": "cuda"}
    assert planned(gpu | {"memory_limit": "80GiB"})["host_ranks"] == []
    whole, split = planned(gpu), planned(gpu | {"memory_limit": "12GiB"})
    assert split["warnings"][0].startswith("the experts run on the CPU, because")
    assert split["overlap"]
    text = turnout("plan", gpu | {"experts_device": "cpu"}).stdout
    assert "for the experts 2 threads of this machine's CPU" in text
    [all], [device], [host] = whole["ranks"], split["ranks"], split["host_ranks"]
    assert device["peak_bytes"] <= 12 << 30
    for key in ("weights_bytes", "gradients_bytes", "optimizer_bytes"):
        assert device[key] + host[key] == all[key]
    assert "ranks" in remedy_for(gpu | {"memory_limit": "12GiB", "experts_device": "same"})
    unrecomputed = {"remat.layers": "false", "remat.save_factor": 2}
    assert "experts_device=cpu" in remedy_for(gpu | unrecomputed | {"memory_limit": "5GiB"})


def test_a_run_that_fits_only_so_says_that_its_experts_are_on_the_cpu(run):
    gpu = run | {"device": "emulator", "overlap": "false"}
    limit = planned(gpu | {"experts_device": "cpu"})["ranks"][0]["peak_bytes"]
    said = turnout("train", gpu | {"memory_limit": limit})
    assert "the experts run on the CPU" in said.stdout + said.stderr
    want = train(run | {"out": run["out"].with_name("cpu")})
    assert [x["loss"] for x in metrics(run["out"])] == pytest.approx([x["loss"] for x in want])


def test_quantising_moves_the_loss_by_what_its_bits_allow(run):
    exact, close, rough = (
        scored(run["model"], data=run["data"], quantize=bits)[0]
        for bits in ("none", "8bit", "4bit")
    )
    assert 0 < abs(close - exact) < abs(rough - exact) < 0.01 * exact


def test_a_runs_result_is_used_with_the_runs_quantisation(run):
    lora = run | {"lora.rank": 2, "quantize": "4bit", "optimizer.state": "8bit"}
    lora["val_data"] = write_shard(run["out"].with_name("val.bin"), torch.randint(300, (99,)))
    loss = train(lora)[-1]["val_loss"]
    for result in (run["out"], run["out"] / "adapter"):
        got, said = scored(result, data=lora["val_data"])
        assert (got, "in 4bit" in said) == (pytest.approx(loss), True)
        assert "in 4bit" in turnout("generate", {"prompt_ids": 1, "tokens": 1}, result).stderr
    assert scored(run["out"], data=lora["val_data"], quantize="none")[0] != pytest.approx(loss)
    assert "its quantize is 4bit, not 8bit" in refusal("train", lora | {"quantize": "8bit"})

    resumed = lora | {"out": run["out"].with_name("resumed"), "eval_every": 1}
    train(resumed | {"steps": 1, "threads": 1})
    train(resumed)
    assert results(resumed["out"])[1] == results(run["out"])[1]


def test_experts_that_a_run_trained_are_not_quantised_when_it_is_scored(run):
    run |= {"freeze": "layers.0.mlp.experts,embed_tokens", "quantize": "4bit"}
    run["val_data"] = write_shard(run["out"].with_name("val.bin"), torch.randint(300, (99,)))
    loss = train(run)[-1]["val_loss"]
    assert scored(run["out"], data=run["val_data"])[0] == pytest.approx(loss)
    assert "in 4bit" in turnout("generate", {"prompt_ids": 1, "tokens": 1}, run["out"]).stderr


def test_a_refusal_proposes_quantize_only_where_it_would_be_taken(run):
    run |= {"lora.rank": 1, "batch": 2, "remat.layers": "true", "threads": 1}
    make_model("qwen3_moe", run["model"], hidden_size=128, moe_intermediate_size=2048)
    tight = run | {"memory_limit": planned(run)["ranks"][0]["peak_bytes"] - (4 << 20)}
    assert "quantize=8bit" in refusal("train", tight)
    train(run | {"steps": 1})
    assert "quantize" not in refusal("train", tight).partition("; ")[2]


def test_quantize_is_refused_where_it_would_do_nothing(run, tmp_path):
    run["quantize"] = "4bit"
    assert "these are trained" in refusal("train", run)
    random = {"model": run["model"] / "config.json", "freeze": "experts"}
    for verb in ("train", "plan"):
        assert "no weights to quantise" in refusal(verb, run | random)
    low_bit = run | {"model": quantize_folder(run["model"], tmp_path / "fp8", "fp8")}
    assert "low-bit already" in refusal("train", low_bit | {"freeze": "experts"})
    assert "quantize does nothing" in turnout("plan", low_bit | {"lora.rank": 2}).stderr
    make_model("qwen3", tmp_path / "dense")
    assert "no routed experts" in refusal(
        "train", run | {"model": tmp_path / "dense", "lora.rank": 2}
    )
