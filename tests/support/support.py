"""Running the `turnout` on PATH, and writing its inputs."""

import contextlib
import json
import os
import signal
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
# Qwen3-30B-A3B's sizes.
LARGE = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 32768,
}


# Naming the transports spares Open MPI a second of looking for others.
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "sm,self",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def launcher(ranks):
    return ["mpirun", "-np", str(ranks)] if ranks > 1 else []


def settings_in(text):
    """From "a=1 b=2"."""
    return dict(word.split("=") for word in text.split())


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
    assert status in (done.returncode, None), done.stderr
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


def loss_of(folder, data):
    scored = turnout("eval", {"data": data, "precision": "f32"}, folder, "--json")
    return json.loads(scored.stdout)["loss"]


def results(out):
    """All that a run computed, without its timings."""
    timings = {"step_s", "tokens_per_s", "peak_rss_bytes"}
    lines = [{k: v for k, v in line.items() if k not in timings} for line in metrics(out)]
    last = max((Path(out) / "checkpoints").glob("step-*"))
    [result] = (Path(out) / name for name in ("model", "adapter") if (Path(out) / name).exists())
    files = [*sorted(last.glob("*.safetensors")), *sorted(result.iterdir())]
    return lines, [file.read_bytes() for file in files]


def our_lines(errors):
    """What the program said, without what mpirun did."""
    return [line for line in errors.splitlines() if "turnout: " in line]


def steps_logged(out):
    log = Path(out) / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def wait_until(condition, process):
    """Returns False if the process ends first."""
    deadline = time.monotonic() + 300
    while not condition():
        if process.poll() is not None:
            return False
        assert time.monotonic() < deadline
        time.sleep(0.0002)
    return True


def _children(parents, name):
    found = subprocess.run(["pgrep", "-P", ",".join(map(str, parents)), name], capture_output=True)
    return sorted(map(int, found.stdout.split()))


def rank_ids(process, ranks):
    """The process ids of those of its ranks that have started."""
    if ranks == 1:
        return [process.pid]
    # MPICH's mpirun starts them through a proxy.
    return _children([process.pid, *_children([process.pid], "hydra")], "turnout")


def kill(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def start(settings, until_step, ranks=1, **options):
    """Starts training, and returns the process once it has logged that step."""
    process = subprocess.Popen(
        launcher(ranks) + command("train", settings),
        stdout=subprocess.DEVNULL,
        env=os.environ | MPI_ENVIRONMENT,
        **options,
    )
    assert wait_until(lambda: steps_logged(settings["out"]) >= until_step, process)
    return process


@contextlib.contextmanager
def running(settings, ranks=1, until_step=2):
    """Yields the process or its mpirun, and the ranks' process ids. None outlives the block."""
    process = start(settings, until_step, ranks=ranks, stderr=subprocess.PIPE, text=True)
    try:
        yield process, rank_ids(process, ranks)
    finally:
        while process.poll() is None:
            kill(rank_ids(process, ranks))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=1)


def run_disabled_test(test, ranks):
    """One of turnout_tests that needs mpirun, or gigabytes."""
    arguments = ["--gtest_also_run_disabled_tests", "--gtest_color=no", f"--gtest_filter=*{test}"]
    done = subprocess.check_output(
        [*launcher(ranks), "turnout_tests", *arguments],
        env=os.environ | MPI_ENVIRONMENT,
        timeout=300,
    )
    assert done.count(b"PASSED  ] 1 test") == ranks


def write_config(path, **changes):
    path.write_text(json.dumps({"model_type": "qwen3_moe", **CONFIG, **changes}))
    return path


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_shard(path, tokens):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(tokens)
    path.write_bytes(header.tobytes() + np.asarray(tokens, "<u2").tobytes())
    return path
