"""Projects a training step's speed-up on many threads, from timings taken on one.

`parallel_regions` cuts the step's work for that many threads, and times each task and the serial
code between regions. Tasks then go in order to whichever simulated thread is free, and each region
costs a fork and a join. The speed-up is over a real step on one thread, so it pays for the extra
packing that smaller tasks need. Runs repeat exactly, so each time is its median over the rounds.

It is an upper bound: every thread is taken to have one core's caches and memory bandwidth.
`turnout bench --scaling` measures a real machine.

With no arguments it trains the model of runs.py on 8 x 512 tokens. For Granite's LoRA step, give
    model=ibm-granite/granite-3.1-1b-a400m-instruct data=chats.jsonl lora.rank=16 batch=1 seq_len=1024
"""

import argparse
import heapq
import json
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from runs import lay_out_run

STEPS = 3  # The first is left out, because it touches memory for the first time.


class Region(NamedTuple):
    place: str
    serial: float
    tasks: list[float]


def record(settings: list[str], threads: int) -> list[Region]:
    with tempfile.TemporaryDirectory() as scratch:
        if not settings:
            lay_out_run(Path(scratch))
            settings = [f"model={scratch}/config.json", f"data={scratch}/tokens.bin"]
            settings += ["batch=8", "seq_len=512", "optimizer.lr=1e-4"]
        own = f"out={scratch}/run threads={threads} steps={STEPS} val_fraction=0"
        command = ["parallel_regions", *settings, *own.split(), "precision=bf16", "device=cpu"]
        lines = subprocess.check_output(command).splitlines()
    return [Region(*region) for line in lines[1:] for region in json.loads(line)]


def median_of(timings: tuple[Region, ...]) -> Region:
    """One region, from its timing in each round."""
    tasks = zip(*(timing.tasks for timing in timings), strict=True)
    serial = statistics.median(timing.serial for timing in timings)
    return Region(timings[0].place, serial, [statistics.median(task) for task in tasks])


def span_of(tasks: list[float], threads: int, fork_join: float) -> float:
    free_at = [0.0] * threads
    for seconds in tasks:
        heapq.heapreplace(free_at, free_at[0] + seconds)
    return max(free_at) + (fork_join if len(tasks) > 1 else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fork_join", type=float, default=5e-6, help="seconds for each region")
    options = parser.parse_args()
    threads = options.threads
    alone, cut = [], []
    for _ in range(options.rounds):
        alone.append(sum(region.serial for region in record(options.settings, 1)))
        cut.append(record(options.settings, threads))
    regions = [median_of(timings) for timings in zip(*cut, strict=True)]

    totals: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    for place, serial, tasks in regions:
        totals[place].append((serial, sum(tasks), span_of(tasks, threads, options.fork_join)))
    rows = {
        place: [1e3 * sum(column) / (STEPS - 1) for column in zip(*each, strict=True)]
        for place, each in totals.items()
    }
    print(f"{'milliseconds a step':24} {'regions':>8} {'serial':>8} {'tasks':>9} {'projected':>10}")
    for place, (serial, work, span) in sorted(rows.items(), key=lambda row: -row[1][0] - row[1][2]):
        count = len(totals[place]) // (STEPS - 1)
        print(f"{place:24} {count:8} {serial:8.2f} {work:9.1f} {span:10.2f}")
    serial, work, span = map(sum, zip(*rows.values(), strict=True))
    print(f"{'all':24} {len(regions) // (STEPS - 1):8} {serial:8.2f} {work:9.1f} {span:10.2f}")
    speed_ups = [1e3 * seconds / (STEPS - 1) / (serial + span) for seconds in alone]
    print(
        f"projected on {threads} threads: {statistics.median(speed_ups):.1f} times one thread "
        f"({min(speed_ups):.1f} to {max(speed_ups):.1f}), and "
        f"{(serial + work) / (serial + span):.1f} times the same tasks in turn"
    )


if __name__ == "__main__":
    main()
