"""Tests that need thousands of steps, or hundreds of restarts."""

import re
import statistics
import time
from pathlib import Path

import pytest
from kills import STATEFUL, kill_and_resume
from support import running, steps_logged


@pytest.mark.parametrize(
    ("ranks", "layout", "kills"),
    [(1, {}, 100), (2, {"mesh.expert": 2}, 100), (4, {"mesh.stage": 2, "mesh.fsdp": 2}, 25)],
    ids=str,
)
def test_a_hundred_kills_change_no_bit(settings, ranks, layout, kills):
    print(f"{ranks} ranks: {dict(kill_and_resume(settings | layout, ranks, kills))}")


def usage(pid):
    """KiB that the process has written to, its open files, and its threads."""
    status = Path(f"/proc/{pid}/status").read_text()
    memory, threads = (
        int(re.search(rf"{key}:\s*(\d+)", status)[1]) for key in ("RssAnon", "Threads")
    )
    return memory, len([*Path(f"/proc/{pid}/fd").iterdir()]), threads


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, {}), (2, {"mesh.expert": 2}), (2, {"mesh.fsdp": 2}), (2, {"mesh.stage": 2})],
    ids=str,
)
def test_two_thousand_steps_take_no_more_memory(settings, ranks, layout):
    settings |= STATEFUL | layout | {"steps": 10**9, "save_every": 10, "eval_every": 10}
    settings |= {"optimizer.warmup": 0, "trace": settings["out"] / "trace.json"}

    def usual_from(step):
        """For each rank, the medians over a hundred steps. A peak would hide a small leak."""
        samples = []
        while (logged := steps_logged(settings["out"])) < step + 100:
            assert process.poll() is None
            if logged >= step:
                samples.append([usage(pid) for pid in pids])
            time.sleep(0.02)
        return [
            [*map(statistics.median_low, zip(*rank, strict=True))]
            for rank in zip(*samples, strict=True)
        ]

    with running(settings, ranks) as (process, pids):
        # The heap takes some hundreds of steps to settle.
        early, late = usual_from(1000), usual_from(3000)
    print(f"{layout}: {early} to {late}")
    for before, after in zip(early, late, strict=True):
        assert after[0] - before[0] < 60  # The smallest allocation in each step would be 62.
        assert after[1] - before[1] <= 1  # A save may have one open.
        assert after[2] == before[2]
