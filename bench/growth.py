"""What ten times the data, steps or experts costs, in CPU seconds and peak memory.

A very small model takes 20 steps on one thread (200 for the blend), so that overhead dominates.
Each job is trained and then resumed. docs/performance.md has `train` at the larger size, as the
median of three runs for the experts and one run for the others.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 256,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "moe_intermediate_size": 16,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
MACHINE = "--device=cpu --threads=1"
TRAIN = f"train --model=config.json --out=run --seq_len=32 {MACHINE} --optimizer.schedule=constant"
TEXT = bytes(random.Random(0).choices(b"abcdefghijklmnopqrstuvwxyz \n", k=1_000_000))

# From a size to the commands that are measured, by name. They run in order, in an empty folder.
Job = Callable[[int], dict[str, str]]


def write_text(name: str, size: int) -> None:
    with Path(name).open("wb") as file:
        for done in range(0, size, len(TEXT)):
            file.write(TEXT[: size - done])


def train_and_resume(words: str, steps: int = 20) -> dict[str, str]:
    return {
        "train": f"{TRAIN} {words} --steps={steps}",
        "resume": f"{TRAIN} {words} --steps={steps + 1}",
    }


def megabytes_of_text(size: int) -> dict[str, str]:
    write_text("a.txt", size * 10**6)
    return train_and_resume("--data=a.txt")


def files(count: int) -> dict[str, str]:
    Path("data").mkdir()
    for number in range(count):
        write_text(f"data/{number}.txt", 2000)
    return train_and_resume("--data=data")


def blended_sources(count: int) -> dict[str, str]:
    write_text("a.txt", 100_000)
    return train_and_resume(f"--data{' a.txt' * count} --data_weights{' 1' * count}", 200)


def chats(count: int) -> dict[str, str]:
    with Path("a.jsonl").open("w") as file:
        for number in range(count):
            print(json.dumps({"prompt": f"{number} squared?", "completion": number**2}), file=file)
    return train_and_resume("--data=a.jsonl")


def steps(count: int) -> dict[str, str]:
    write_text("a.txt", 10**6)
    words = "--data=a.txt --batch=2 --val_fraction=0.001 --eval_every=100 --save_every=100"
    return train_and_resume(words, count) | {"report": "report run"}


def experts(count: int) -> dict[str, str]:
    write_text("a.txt", 10**6)
    Path("config.json").write_text(json.dumps(CONFIG | {"num_experts": count}))
    return train_and_resume("--data=a.txt") | {
        "load": f"generate run --tokens=1 {MACHINE}",
        "report": "report run",
    }


JOBS: list[tuple[Job, int]] = [
    (megabytes_of_text, 100),
    (files, 5000),
    (blended_sources, 300),
    (chats, 20_000),
    (steps, 2000),
    (experts, 500),
]


def cost_of(words: str) -> tuple[float, float]:
    """CPU seconds and MiB. A child starts with this process's peak, so this one stays small."""
    environment = os.environ | {"TURNOUT_CACHE": str(Path("cache").absolute())}
    with Path("said").open("w") as said:
        child = subprocess.Popen(
            ["turnout", *words.split()], stdout=said, stderr=said, env=environment
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode != 0:
        raise SystemExit(Path("said").read_text())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure(job: Job, size: int) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("config.json").write_text(json.dumps(CONFIG))
        return {name: cost_of(words) for name, words in job(size).items()}


def main() -> None:
    print("| Job | Command | CPU seconds | Peak MiB |\n|---|---|---|---|")
    for job, size in JOBS:
        if sys.argv[1:] and job.__name__ not in sys.argv:
            continue
        small, large = measure(job, size), measure(job, 10 * size)
        title = f"{size:,} → {10 * size:,} {job.__name__.replace('_', ' ')}"
        for name in small:
            (seconds, memory), (more_seconds, more_memory) = small[name], large[name]
            print(
                f"| {title} | {name} | {seconds:.2f} → {more_seconds:.2f} "
                f"| {memory:.0f} → {more_memory:.0f} |",
                flush=True,
            )
            title = ""


if __name__ == "__main__":
    main()
