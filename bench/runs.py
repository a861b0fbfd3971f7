"""What the benchmarks share: their model, and runs of turnout on random tokens."""

import array
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

VOCABULARY = 8192
CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "moe_intermediate_size": 256,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
}
TCP = "mpirun -np 2 --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo"
_AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def write_random_tokens(path: Path, vocabulary: int, count: int) -> None:
    header = array.array("i", [20240801, 7, count] + [0] * 253)
    tokens = array.array("I", random.Random(0).choices(range(vocabulary), k=count))
    path.write_bytes(header.tobytes() + tokens.tobytes())


def with_lora(model: Any, rank: int) -> Any:
    """PEFT's adapters on what turnout adapts by default."""
    import peft

    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    return peft.get_peft_model(model, config)


def lay_out_run(folder: Path, vocabulary: int = VOCABULARY) -> None:
    """Writes CONFIG to config.json, and random tokens to tokens.bin."""
    config = {"model_type": "qwen3_moe", **CONFIG, "vocab_size": vocabulary}
    (folder / "config.json").write_text(json.dumps(config))
    write_random_tokens(folder / "tokens.bin", vocabulary, 1 << 18)


def run_turnout(
    words: str,
    launcher: Sequence[str] = (),
    vocabulary: int = VOCABULARY,
    model: Path | None = None,
) -> list[dict[str, Any]]:
    """`words` is a command, for `model` or else CONFIG. Returns a run's metrics, or a plan."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        lay_out_run(folder, vocabulary)
        words += " --data=tokens.bin --out=run --optimizer.lr=1e-4 --device=cpu"
        command = [*launcher, "turnout", *words.split(), f"--model={model or 'config.json'}"]
        printed = subprocess.check_output(command, cwd=folder, env=os.environ | _AS_ROOT)
        if words.startswith("plan"):
            return [json.loads(printed)]
        return [*map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())]


def take_own_loopback(is_inside: bool) -> None:
    """Runs this script again, with `--inside`, in a network namespace of its own."""
    if not is_inside:
        os.execvp("unshare", ["unshare", "--net", sys.executable, *sys.argv, "--inside"])
    subprocess.check_call(["ip", "link", "set", "lo", "up"])


def slow_loopback(bits: float) -> None:
    """Two ranks on TCP then share so many bits a second. Call `take_own_loopback` first."""
    shaping = f"tc qdisc replace dev lo root tbf rate {bits:.0f}bit burst 128kb latency 2s"
    subprocess.check_call(shaping.split())


def step_seconds(lines: list[dict[str, Any]], warm_steps: int) -> float:
    return statistics.median(float(line["step_s"]) for line in lines[warm_steps:])
