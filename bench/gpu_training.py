"""Times whole steps of Granite 1B's shape on one GPU, in turnout and in transformers.

Each side tries micro-batches from the largest down, on the same number of tokens a step, until its
share of the time is spent. Sequences are whole, because packing makes SDPA build a mask.
transformers uses `grouped_mm`, SDPA and fused AdamW, under autocast and in bf16, eager and
compiled. The peer for LoRA is PEFT.

The targets on an H100, none of them measured, are twice transformers' throughput and a quarter of
peak FLOP/s here; 450 TFLOP/s for Qwen3-30B's expert layer (`turnout check --time`); and 1.1 times
PyTorch's speed for the weight gradient (grouped_mm.py).
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runs import step_seconds, with_lora, write_random_tokens

GRANITE: dict[str, Any] = {
    "model_type": "granitemoe",
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "tie_word_embeddings": True,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "max_position_embeddings": 4096,
    "router_aux_loss_coef": 0.0,
}
TOY = GRANITE | {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 16}
TOY |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
STEPS, WARM_STEPS, LORA_RANK = 5, 2, 16
# Each one's share of the time. Autocast keeps f32 master weights, as turnout does.
SHARES = {"turnout": 2, "bf16": 1.5, "autocast": 1.5, "bf16-compiled": 5, "autocast-compiled": 3}
Timing = tuple[int, float]  # A micro-batch, and the seconds of a step.


class Job:
    """What both sides run, and the folder that holds its model and data."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.folder, self.lora, self.device = folder, options.lora, options.device
        is_real = self.device == "cuda"
        self.config = GRANITE if is_real else TOY
        self.batch, self.seq_len = (16, 2048) if is_real else (2, 32)
        self.torch_device = "cuda" if is_real else "cpu"
        self.microbatches = [self.batch >> i for i in range(4) if self.batch >> i]

    def flops_per_token(self) -> int:
        """Of the products, forward and backward, with half of attention's for its mask."""
        c = self.config
        hidden = c["hidden_size"]
        kv_width = hidden * c["num_key_value_heads"] // c["num_attention_heads"]
        experts = 3 * c["intermediate_size"] * c["num_experts_per_tok"] + c["num_local_experts"]
        layer = 2 * hidden + 2 * kv_width + experts + self.seq_len
        return int(6 * hidden * (c["num_hidden_layers"] * layer + c["vocab_size"]))


def steps_of_turnout(job: Job, microbatch: int, deadline: float) -> list[dict[str, Any]]:
    """Kills the run after its last timed step, which spares it a checkpoint of 16 GB."""
    out = job.folder / f"run-{microbatch}"
    model = f"--model=base --lora.rank={LORA_RANK}" if job.lora else "--model=config.json"
    words = (
        f"turnout train {model} --data=tokens.bin --out={out.name} --device={job.device} "
        f"--steps=1000 --batch={job.batch} --microbatch={microbatch} --seq_len={job.seq_len} "
        "--val_fraction=0 --optimizer.lr=1e-5"
    )
    lines: list[str] = []
    with subprocess.Popen(words.split(), cwd=job.folder, stdout=subprocess.DEVNULL) as process:
        while len(lines) < STEPS and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
            with contextlib.suppress(FileNotFoundError):
                lines = (out / "metrics.jsonl").read_text().split("\n")[:-1]
        process.kill()
    return [json.loads(line) for line in lines[:STEPS]]


def time_turnout(job: Job, seconds: float) -> Iterator[Timing]:
    deadline = time.monotonic() + seconds
    for microbatch in job.microbatches:
        if len(steps := steps_of_turnout(job, microbatch, deadline)) == STEPS:
            yield microbatch, step_seconds(steps, WARM_STEPS)


def random_model(job: Job, dtype: str) -> Any:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**job.config, use_cache=False)
    with torch.device(job.torch_device):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, experts_implementation="grouped_mm", attn_implementation="sdpa"
        )


def time_transformers(job: Job, recipe: str) -> Iterator[Timing]:
    import torch

    has_autocast = recipe.startswith("autocast")
    model = random_model(job, "float32" if has_autocast else "bfloat16")
    if recipe.endswith("compiled"):
        # The layers share one graph, so this takes a small part of the whole model's compile time.
        for layer in model.model.layers:
            layer.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    model = with_lora(model, LORA_RANK) if job.lora else model
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step(microbatch: int) -> float:
        batch = torch.randint(job.config["vocab_size"], (job.batch, job.seq_len))
        start = time.perf_counter()
        optimizer.zero_grad()
        for ids in batch.to(job.torch_device).split(microbatch):
            with torch.autocast(job.torch_device, torch.bfloat16, enabled=has_autocast):
                loss = model(ids, labels=ids).loss
            (loss * microbatch / job.batch).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        loss.item()  # This waits for all that is queued.
        return time.perf_counter() - start

    for microbatch in job.microbatches:
        with contextlib.suppress(torch.OutOfMemoryError):
            times = [step(microbatch) for _ in range(STEPS)]
            yield microbatch, statistics.median(times[WARM_STEPS:])


def run_child(job: Job, task: str, seconds: float) -> Iterator[Timing]:
    """What it had measured when it ended, or its time did."""
    command = [sys.executable, __file__, *sys.argv[1:], "--child", task, str(job.folder)]
    try:
        printed = subprocess.check_output(command, stderr=subprocess.PIPE, timeout=seconds)
    except subprocess.TimeoutExpired as late:
        printed = late.stdout or b""
    except subprocess.CalledProcessError as error:
        printed = error.stdout
        print(error.stderr[-2000:].decode(errors="replace"), flush=True)
    yield from (tuple(json.loads(x)) for x in printed.splitlines() if x.startswith(b"["))


def compare(job: Job, recipes: list[str], seconds: float) -> bool:
    """Returns whether turnout and at least one recipe were timed."""
    deadline = time.monotonic() + seconds
    tokens = job.batch * job.seq_len
    (job.folder / "config.json").write_text(json.dumps(job.config))
    write_random_tokens(job.folder / "tokens.bin", job.config["vocab_size"], 8 * tokens)
    if job.lora:
        list(run_child(job, "save", seconds))
    print(f"{tokens} tokens a step, in sequences of {job.seq_len}, on {job.device}", flush=True)
    names, best = ["turnout", *recipes], {}
    for place, name in enumerate(names):
        share = SHARES[name] / sum(SHARES[each] for each in names[place:])
        limit = share * (deadline - time.monotonic())
        timings = [*(time_turnout(job, limit) if place == 0 else run_child(job, name, limit))]
        if not timings:
            print(f"{name:18} not timed: it failed, or needs more than {limit:.0f} s", flush=True)
            continue
        best[name] = tokens / min(step for _, step in timings)
        rate = "" if job.lora else f"{best[name] * job.flops_per_token() / 1e12:6.1f} TFLOP/s"
        tried = ", ".join(f"{size}: {1e3 * step:.0f} ms" for size, step in timings)
        print(f"{name:18} {best[name]:8.0f} tokens/s {rate}  by micro-batch, {tried}", flush=True)
    ours = best.pop("turnout", None)
    if ours and best:
        peer = max(best, key=best.__getitem__)
        print(f"turnout is {ours / best[peer]:.2f} times as fast as the best timed recipe, {peer}")
    return bool(ours and best)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    recipes = list(SHARES)[1:]
    parser.add_argument("--recipes", nargs="+", choices=recipes, default=recipes)
    parser.add_argument("--lora", action="store_true", help=f"of rank {LORA_RANK}, beside PEFT")
    parser.add_argument("--seconds", type=float, default=600, help="for all of them together")
    parser.add_argument(
        "--device",
        choices=["cuda", "emulator"],
        default="cuda",
        help="the emulator rehearses with a toy model, and its times mean nothing",
    )
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.child:
        with tempfile.TemporaryDirectory() as folder:
            return 0 if compare(Job(options, Path(folder)), options.recipes, options.seconds) else 1
    task, job = options.child[0], Job(options, Path(options.child[1]))
    if task == "save":
        random_model(job, "bfloat16").save_pretrained(job.folder / "base")
    else:
        for timing in time_transformers(job, task):
            print(json.dumps(timing), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
