"""Times how long a save stalls training, beside how long its writing takes.

The model of runs.py, whose checkpoint is 0.7 GB, trains and saves a few times. Both times come from
outside, by watching the run's folder:

- Writing lasts from the appearance of a checkpoint's folder until its tensors are on the disk.
- The stall is what the steps from one save to the next take beyond as many steps with no write. So
  it counts every wait, and also the cores and memory bandwidth that the writer takes from training.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from runs import CONFIG, VOCABULARY, run_turnout, write_random_tokens

SHAPE = "--seq_len=256 --microbatch=1"
WARM_STEPS = 1
MPIRUN = "mpirun --allow-run-as-root --bind-to none --mca pml ob1 --mca btl sm,self"


def watch(command: list[str], folder: Path) -> tuple[list[float], set[int], list[float]]:
    """Returns when each step was logged, from step 0; the steps that overlapped a write; and the
    seconds of each write."""
    log, checkpoints = folder / "run/metrics.jsonl", folder / "run/checkpoints"
    logged_at, overlapped = [time.monotonic()], set()
    seen_at: dict[Path, list[float]] = {}
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            time.sleep(0.01)
            taken = log.read_bytes().count(b"\n") if log.exists() else 0
            logged_at += [time.monotonic()] * (taken + 1 - len(logged_at))
            for partial in checkpoints.glob(".partial-*"):
                overlapped.add(taken + 1)
                # This file follows the tensors.
                if partial.name[-1].isdigit() and not (partial / "run.json").exists():
                    seen_at.setdefault(partial, []).append(time.monotonic())
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return logged_at, overlapped, [times[-1] - times[0] for times in seen_at.values()]


def measure(name: str, flags: str, arguments: argparse.Namespace, ranks: int = 1) -> None:
    every = arguments.save_every
    steps = every * (arguments.saves + 1)
    flags += f" --steps={steps} --save_every={every} {SHAPE} --device=cpu"
    flags += " --model=config.json --data=tokens.bin --out=run --optimizer.lr=1e-4 --val_fraction=0"
    launcher = [*MPIRUN.split(), "-np", str(ranks)] if ranks > 1 else []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", **CONFIG}))
        write_random_tokens(folder / "tokens.bin", VOCABULARY, 1 << 18)
        words = [*launcher, "turnout", "train", *flags.split()]
        logged_at, overlapped, writes = watch(words, folder)
    writing = statistics.median(writes[:-1])  # The last one blocks.
    seconds = {step: b - a for step, (a, b) in enumerate(itertools.pairwise(logged_at), 1)}
    free = [each for step, each in seconds.items() if step > WARM_STEPS and step not in overlapped]
    plain = statistics.median(free)
    stalls = [
        logged_at[saved + every] - logged_at[saved] - every * plain
        for saved in range(every, steps, every)
    ]
    stall = statistics.median(stalls)
    print(
        f"{name:28} step {plain:5.2f} s  writing {writing:5.2f} s  stall {stall:5.2f} s "
        f"({min(stalls):.2f} to {max(stalls):.2f})  {stall / writing:4.0%}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to be timed; by default the temporary one")
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("--save-every", type=int, default=4)
    arguments = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    spare = f"--threads={max(cores - 1, 1)}"
    measure("a core to spare", f"{spare} --batch=4", arguments)
    [plan] = run_turnout(f"plan --json {SHAPE} {spare} --batch=8")
    limit = plan["ranks"][0]["worst_case_bytes"] + 2**22
    measure("no room for a snapshot", f"{spare} --batch=8 --memory_limit={limit}", arguments)
    measure("every core training", f"--threads={cores} --batch=16", arguments)
    halves = f"--threads={max(cores // 2, 1)} --batch=16 --mesh.expert=2"
    measure("every core, in two ranks", halves, arguments, ranks=2)


if __name__ == "__main__":
    main()
