"""Cores and placement on this machine. tests/slow/test_numa.py has one with two nodes."""

import os
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from support import turnout
from turnout.torch import grouped_mm


def test_info_counts_the_cores_and_nodes_that_lscpu_does():
    table = subprocess.check_output(["lscpu", "--parse=CPU,CORE,NODE"], text=True).splitlines()
    rows = [line.split(",") for line in table if not line.startswith("#")]
    cpus, cores, nodes = zip(
        *(r for r in rows if int(r[0]) in os.sched_getaffinity(0)), strict=True
    )
    [line] = [s for s in turnout("info", {}).stdout.splitlines() if s.startswith("cores")]
    assert line.split()[1:4] == [str(len(set(cores))), "with", str(len(cpus))]
    assert line.endswith(", ".join(sorted({node or "0" for node in nodes}, key=int)))


def test_the_plug_in_moves_none_of_pytorchs_threads():
    """turnout's own workers would follow their caller onto its one CPU."""

    def masks_after_a_kernel():
        grouped_mm(torch.ones(512, 64), torch.ones(2, 64, 512), torch.tensor([256, 512]))
        threads = [int(task.name) for task in Path("/proc/self/task").iterdir()]
        return {thread: os.sched_getaffinity(thread) for thread in threads}

    before, cpus = masks_after_a_kernel(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cpus)])
    try:
        after = masks_after_a_kernel()
    finally:
        os.sched_setaffinity(0, cpus)
    moved = [thread for thread in before.keys() & after.keys() if before[thread] != after[thread]]
    assert set(moved) <= {threading.get_native_id()}


def test_an_empty_thread_count_is_unset():
    unset = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    empty = turnout("info", {}, env=unset | {"OMP_NUM_THREADS": ""})
    assert (empty.stdout, empty.stderr) == (turnout("info", {}, env=unset).stdout, "")


@pytest.mark.parametrize("value", ["abc", "0", "-2", "2x", " ", "2,,1", "99999999999"])
def test_a_thread_count_that_is_no_count_is_refused(value):
    env = os.environ | {"OMP_NUM_THREADS": value}
    assert "OMP_NUM_THREADS is" in turnout("info", {}, env=env, status=2).stderr
