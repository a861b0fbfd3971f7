"""Projects a training step's speed-up on many threads, from timings taken on one.

`parallel_regions` cuts a step's work for that many threads, and times each task and the serial code
between regions. Tasks then go in order to whichever simulated thread is free. Runs repeat exactly,
so each time is its least over the rounds, which drops timer interrupts.
It prints two speed-ups, as medians over the steps:

- the plain one is over the same tasks run in turn;
- the strict one is over a real step on one thread, whose larger tasks pack less, and it charges
  each region for a fork and a join.

Both are upper bounds: every thread is taken to have one core's caches and memory bandwidth, and the
least of the rounds drops more noise from short tasks than from one thread's long ones. So it also
prints the plain speed-up of single rounds, in which each interrupt holds up all the threads.
`turnout bench --scaling` measures a real machine.

With no arguments it trains the model of runs.py on 8 x 512 tokens. For Granite's LoRA step, give
model=ibm-granite/granite-3.1-1b-a400m-instruct data=chats.jsonl lora.rank=16 batch=1 seq_len=1024
"""

import argparse
import heapq
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from rounds import spread
from runs import lay_out_run

STEPS = 4  # The first is left out, because it touches memory for the first time.


class Region(NamedTuple):
    place: str
    serial: float
    tasks: list[float]

    def in_turn(self) -> float:
        return self.serial + sum(self.tasks)

    def on(self, threads: int) -> float:
        free_at = [0.0] * threads
        for seconds in self.tasks:
            heapq.heapreplace(free_at, free_at[0] + seconds)
        return self.serial + max(free_at)


def record(settings: list[str], threads: int) -> list[list[Region]]:
    """The regions of each step but the first."""
    with tempfile.TemporaryDirectory() as scratch:
        if not settings:
            lay_out_run(Path(scratch))
            settings = [f"model={scratch}/config.json", f"data={scratch}/tokens.bin"]
            settings += ["batch=8", "seq_len=512", "optimizer.lr=1e-4"]
        own = f"out={scratch}/run threads={threads} steps={STEPS} val_fraction=0"
        command = ["parallel_regions", *settings, *own.split(), "precision=bf16", "device=cpu"]
        lines = subprocess.check_output(command, text=True).splitlines()
    steps: list[list[Region]] = [[]]
    for place, serial, *tasks in map(str.split, lines):
        steps[-1].append(Region(place, float(serial), [*map(float, tasks)]))
        if not tasks:
            steps.append([])
    return steps[1:STEPS]


def least_of(rounds: list[list[list[Region]]]) -> list[list[Region]]:
    def region_of(timings: tuple[Region, ...]) -> Region:
        tasks = zip(*(timing.tasks for timing in timings), strict=True)
        serial = min(timing.serial for timing in timings)
        return Region(timings[0].place, serial, [*map(min, tasks)])

    return [[*map(region_of, zip(*step, strict=True))] for step in zip(*rounds, strict=True)]


def speed_up(step: list[Region], threads: int) -> float:
    return sum(region.in_turn() for region in step) / sum(region.on(threads) for region in step)


def print_profile(step: list[Region], threads: int) -> None:
    by_place: dict[str, list[Region]] = defaultdict(list)
    for region in step:
        by_place[region.place].append(region)
    rows = [(sum(r.on(threads) for r in some), place, some) for place, some in by_place.items()]
    rows.append((sum(region.on(threads) for region in step), "all", step))
    print(f"{'last step, milliseconds':24} {'regions':>8} {'serial':>8} {'in turn':>9} projected")
    for projected, place, some in sorted(rows):
        serial, in_turn = sum(r.serial for r in some), sum(r.in_turn() for r in some)
        times = f"{1e3 * serial:8.2f} {1e3 * in_turn:9.1f} {1e3 * projected:9.2f}"
        print(f"{place:24} {len(some):8} {times}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--fork_join", type=float, default=5e-6, help="seconds for each region")
    options = parser.parse_args()
    threads = options.threads
    whole_rounds, cut_rounds = [], []
    for _ in range(options.rounds):
        whole_rounds.append(record(options.settings, 1))
        cut_rounds.append(record(options.settings, threads))
    steps = least_of(cut_rounds)
    print_profile(steps[-1], threads)

    plain, strict = [], []
    for step, whole in zip(steps, least_of(whole_rounds), strict=True):
        projected = sum(region.on(threads) for region in step)
        forks = sum(len(region.tasks) > 1 for region in step)
        plain.append(speed_up(step, threads))
        strict.append(sum(r.in_turn() for r in whole) / (projected + forks * options.fork_join))
    single = [speed_up(step, threads) for each in cut_rounds for step in each]
    for name, each in {"plain": plain, "strict": strict, "single rounds": single}.items():
        print(f"projected speed-up on {threads} threads, {name}: {spread(each, 1)}")


if __name__ == "__main__":
    main()
