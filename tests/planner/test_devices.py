"""The `device` setting, with the emulator as the GPU."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from chats import PAIRS, chat_of, make_chat_model, write_jsonl
from families import FAMILIES, assert_same_updates, load_model, make_model, train_both
from support import (
    MPI_ENVIRONMENT,
    metrics,
    refusal,
    results,
    train,
    turnout,
    write_config,
    write_shard,
)

# Multiples of 8, so that bf16 reaches the fast kernels.
ALIGNED = {"hidden_size": 32, "moe_intermediate_size": 16, "head_dim": 16}


def emulating(options):
    return os.environ | MPI_ENVIRONMENT | {"TURNOUT_EMULATOR": options}


@pytest.fixture
def run(tmp_path):
    return {
        "model": write_config(tmp_path / "config.json", **ALIGNED),
        "data": write_shard(tmp_path / "tokens.bin", torch.arange(40_000) * 7 % 256),
        "out": tmp_path / "run",
        "steps": 1,
        "batch": 2,
        "microbatch": 1,
        "seq_len": 16,
        "device": "emulator",
        "optimizer.schedule": "constant",
    }


@pytest.fixture
def chats(tmp_path):
    torch.manual_seed(0)
    records = [
        {"messages": chat_of(f"{i}. {ask}", reply)} for i in range(8) for ask, reply in PAIRS
    ]
    return {
        "model": make_chat_model(tmp_path / "base", **ALIGNED),
        "data": write_jsonl(tmp_path / "chats.jsonl", records),
        "steps": 3,
        "batch": 2,
        "microbatch": 1,
        "seq_len": 128,
        "val_fraction": 0.25,
        "optimizer.schedule": "constant",
        "optimizer.warmup": 0,
        "optimizer.lr": 0.003,
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_as_in_transformers(tmp_path, family):
    torch.manual_seed(0)
    model = make_model(family, tmp_path / "start")
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    settings = {"model": tmp_path / "start", "out": tmp_path / "run", "device": "emulator"}
    train_both(model, settings, tmp_path)
    assert_same_updates(load_model(tmp_path / "run/model").state_dict(), model.state_dict(), start)


@pytest.mark.parametrize("tuning", [{}, {"lora.rank": 8}, {"lora.rank": 3, "remat.layers": "true"}])
@pytest.mark.lengthy
def test_bf16_on_packed_chats_follows_the_cpu_and_resumes_to_the_bit(tmp_path, chats, tuning):
    settings = chats | tuning
    want = train(settings | {"out": tmp_path / "cpu", "device": "cpu"})
    said = turnout("train", settings | {"out": tmp_path / "gpu", "device": "emulator"})
    assert "bf16 on emulator:0 (emulated GPU)" in said.stdout + said.stderr
    assert "plain" not in said.stdout + said.stderr
    for got, line in zip(metrics(tmp_path / "gpu"), want, strict=True):
        # bf16 has 8 bits, and the two sum and round in different places.
        assert got["loss"] == pytest.approx(line["loss"], rel=2**-8)
        assert got["grad_norm"] == pytest.approx(line["grad_norm"], rel=2**-5)
    assert got["val_loss"] == pytest.approx(line["val_loss"], rel=2**-8)

    resumed = settings | {"out": tmp_path / "resumed", "eval_every": 1}
    train(resumed | {"device": "emulator", "steps": 1})
    turnout("train", resumed, env=emulating("order=shuffled,reversed=1"))
    assert results(tmp_path / "resumed")[1] == results(tmp_path / "gpu")[1]


@pytest.mark.lengthy
def test_threads_and_processes_as_ranks_give_the_same_bits(tmp_path, chats):
    settings = chats | {"device": "emulator", "mesh.stage": 2, "mesh.expert": 2, "batch": 4}
    settings |= {"lora.rank": 8, "steps": 2, "trace": "true"}
    train(settings | {"out": tmp_path / "threads"})
    train(settings | {"out": tmp_path / "processes"}, ranks=4)
    assert results(tmp_path / "threads") == results(tmp_path / "processes")
    spans = json.loads((tmp_path / "threads/trace.json").read_text())["traceEvents"]
    spans = [span for span in spans if span["ph"] == "X"]
    assert {(span["pid"], span["cat"]) for span in spans} == {
        (rank, kind) for rank in range(4) for kind in ("compute", "communication")
    }
    assert all(span["ts"] > 0 and span["dur"] >= 0 for span in spans)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_eval_and_generate_give_what_the_cpu_does(tmp_path, family):
    torch.manual_seed(0)
    make_model(family, tmp_path / "model")
    data = write_shard(tmp_path / "tokens.bin", torch.randint(300, (200,)))

    def on(device):
        common = {"precision": "f32", "device": device}
        scoring = {"model": tmp_path / "model", "data": data, "seq_len": 40}
        scored = turnout("eval", common | scoring, "--json")
        words = [tmp_path / "model", "--prompt_ids", 5, 6, 7]
        sampled = turnout("generate", common | {"tokens": 6, "temperature": 0}, *words)
        assert ("device: emulator:0" in sampled.stderr) == (device == "emulator")
        return json.loads(scored.stdout)["loss"], sampled.stdout

    loss, text = on("cpu")
    assert on("emulator") == (pytest.approx(loss, rel=1e-5), text)


def test_a_resume_stays_where_it_ran_if_it_can(run):
    train(run)
    auto = {name: value for name, value in run.items() if name != "device"}

    def resume(steps, options):
        done = turnout("train", auto | {"steps": steps}, env=emulating(options))
        return done.stdout + done.stderr

    assert "on emulator:0" in resume(2, "")
    moved = resume(3, "memory_mib=64")
    assert "this runs on the CPU, because on the GPU this needs" in moved
    assert "device changes from emulator to cpu" in moved
    assert "emulator" not in resume(4, "")
    train(run | {"steps": 5})
    assert "on the CPU, because CUDA finds no GPU" in resume(6, "gpus=0")


@pytest.fixture
def on_auto(tmp_path, run, monkeypatch):
    """Runs a copy of the program that takes the emulator for CUDA, and gives all that it said."""
    built = Path(shutil.which("turnout")).parent
    (tmp_path / "bin").mkdir()
    shutil.copy(built / "turnout", tmp_path / "bin")
    (tmp_path / "bin/libturnout_cuda.so").symlink_to(built / "libturnout_emulator.so")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def said(verb, options, changes, status=0):
        settings = run | {"device": "auto"} | changes
        done = turnout(verb, settings, env=emulating(options), status=status)
        return done.stdout + done.stderr

    return said


def test_auto_says_why_it_is_not_on_the_gpu(on_auto):
    large = {"seq_len": 32, "batch": 1024, "microbatch": 1024}
    assert "runs on the CPU, because on the GPU" in on_auto("plan", "memory_mib=1580", large)
    assert "warning" not in on_auto("plan", "memory_mib=1580", {})
    assert "needs 4 GPUs, but this machine has 2" in on_auto("train", "gpus=2", {"mesh.data": 4}, 2)
    assert "on the CPU, because GPU 0 cannot be opened" in on_auto("train", "busy=1", {})
    assert "stays on the CPU, where it ran" in on_auto("train", "", {"steps": 2})
    assert "on cuda:0" in on_auto("train", "", {"steps": 3, "device": "cuda"})


def test_a_resume_keeps_the_gpu_that_was_chosen_if_it_is_there(on_auto):
    on_auto("train", "", {"device": "cuda:3"})
    for steps in (2, 3):
        assert "on cuda:3" in on_auto("train", "", {"steps": steps})
    assert "on cuda:0" in on_auto("train", "gpus=1", {"steps": 4})


def test_plan_divides_a_gpu_among_the_ranks_that_share_it(on_auto):
    shared = {"device": "cuda:0", "mesh.data": 2}
    assert "warning" not in on_auto("plan", "memory_mib=2200", shared)
    assert "free for a rank" in on_auto("plan", "memory_mib=2000", shared)


def test_the_plain_product_is_checked_though_every_width_suits_the_fast_one(run):
    done = turnout("train", run, env=emulating("broken=PlainGemm"), status=2)
    assert "project.narrow" in done.stderr


def test_a_fast_kernel_that_fails_gives_way_and_a_plain_one_stops_the_run(tmp_path, run):
    [want] = train(run)
    done = turnout("train", run | {"out": tmp_path / "plain"}, env=emulating("broken=CUTLASS"))
    assert "CUTLASS" in done.stdout + done.stderr
    assert "plain one takes its place" in done.stdout + done.stderr
    assert metrics(tmp_path / "plain")[0]["loss"] == pytest.approx(want["loss"], rel=2**-8)
    done = turnout("train", run | {"out": tmp_path / "no"}, env=emulating("broken=AdamW"), status=2)
    assert "adamw" in done.stderr.lower()
    assert not (tmp_path / "no/checkpoints").exists()


@pytest.mark.parametrize(
    ("options", "changes", "words"),
    [
        ("gpus=0", {}, "device is emulator, but CUDA finds no GPU"),
        ("architecture=75", {}, "compute capability 7.5; turnout's kernels need 8.0"),
        ("gpus=2", {"device": "emulator:2"}, "there is no GPU 2"),
        ("gpus=1", {"mesh.data": 2}, "needs 2 GPUs, but this machine has 1"),
        ("memory_mib=534", {"seq_len": 32, "batch": 1024, "microbatch": 1024}, "with microbatch="),
        ("", {"device": "gpu"}, "auto, cpu, cuda or cuda:N"),
        ("", {"device": "cuda:-1"}, "auto, cpu, cuda or cuda:N"),
    ],
)
def test_a_gpu_that_will_not_do_is_refused_with_the_cause(run, options, changes, words):
    done = turnout("train", run | changes, env=emulating(options), status=2)
    assert words in done.stderr


@pytest.mark.parametrize(
    ("options", "device", "words"),
    [("gpus=1", "emulator", "one rank for each GPU"), ("", "emulator:0", "would share GPU 0")],
)
def test_processes_do_not_share_a_gpu(run, options, device, words):
    done = turnout("train", run | {"device": device}, ranks=2, env=emulating(options), status=2)
    assert words in done.stderr


def test_a_build_without_cuda_says_so_and_auto_takes_the_cpu(tmp_path, run, monkeypatch):
    (tmp_path / "bin").mkdir()
    shutil.copy(shutil.which("turnout"), tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    assert "built without CUDA" in refusal("train", run | {"device": "cuda"})
    assert "only in a development build" in refusal("train", run)
    train(run | {"device": "auto"})
    assert json.loads((run["out"] / "run.json").read_text())["settings"]["device"] == "cpu"


def test_plan_sizes_a_gpu_with_none_at_hand(run):
    def planned(device):
        return json.loads(turnout("plan", run | {"device": device}, "--json").stdout)

    cpu, gpu = planned("cpu"), planned("cuda")
    assert (cpu["device"], gpu["device"]) == ("cpu", "cuda")
    assert gpu["ranks"][0]["weights_bytes"] == cpu["ranks"][0]["weights_bytes"]
    assert (
        gpu["ranks"][0]["buffers_bytes"] > cpu["ranks"][0]["buffers_bytes"] + 2**24
    )  # cuBLASLt's.
