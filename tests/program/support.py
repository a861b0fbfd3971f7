"""Running the `turnout` on PATH, and writing its inputs."""

import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
CONFIG = {
    "vocab_size": 256,
    "hidden_size": 36,
    "intermediate_size": 44,
    "moe_intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "max_position_embeddings": 32,
    "initializer_range": 0.1,
}


# Naming the transports spares Open MPI a second of looking for others.
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "sm,self",
}


def launcher(ranks):
    return ["mpirun", "--oversubscribe", "-np", str(ranks)] if ranks > 1 else []


def command(verb, settings, *words):
    return ["turnout", verb, *map(str, words), *(f"--{k}={v}" for k, v in settings.items())]


def turnout(verb, settings, *words, status=0, ranks=1, **options):
    options.setdefault("env", os.environ | MPI_ENVIRONMENT)
    done = subprocess.run(
        launcher(ranks) + command(verb, settings, *words),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=300,
        **options,
    )
    assert done.returncode == status, done.stderr
    return done


def refusal(verb, settings, *words):
    """The one line with which the program refuses."""
    [line] = turnout(verb, settings, *words, status=2).stderr.splitlines()
    return line


def metrics(out):
    return [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]


def train(settings, ranks=1):
    turnout("train", settings, ranks=ranks)
    return metrics(settings["out"])


def results(out):
    """All that a run computed, without its timings."""
    timings = {"step_s", "tokens_per_s", "peak_rss_bytes"}
    lines = [{k: v for k, v in line.items() if k not in timings} for line in metrics(out)]
    last = max((Path(out) / "checkpoints").glob("step-*"))
    files = [*sorted(last.glob("*.safetensors")), *sorted((Path(out) / "model").iterdir())]
    return lines, [file.read_bytes() for file in files]


def start(settings, until_step, ranks=1, **options):
    """Starts training, and returns the process once it has logged that step."""
    process = subprocess.Popen(
        launcher(ranks) + command("train", settings),
        stdout=subprocess.DEVNULL,
        env=os.environ | MPI_ENVIRONMENT,
        **options,
    )
    log = Path(settings["out"]) / "metrics.jsonl"
    while not log.exists() or log.read_bytes().count(b"\n") < until_step:
        assert process.poll() is None
        time.sleep(0.001)
    return process


def write_config(path, **changes):
    path.write_text(json.dumps({"model_type": "qwen3_moe", **CONFIG, **changes}))
    return path


def write_shard(path, tokens):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(tokens)
    path.write_bytes(header.tobytes() + np.asarray(tokens, "<u2").tobytes())
    return path
