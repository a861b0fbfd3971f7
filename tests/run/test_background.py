"""Checkpoints are written, and batches read, while training goes on. tests/train/waits_test.cpp
holds messages back to show that, and tests/support/kills.py kills the writes."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import (
    MPI_ENVIRONMENT,
    launcher,
    metrics,
    our_lines,
    running,
    train,
    turnout,
    write_config,
    write_shard,
)
from turnout import InputError
from turnout import train as train_here


def tensors_at(out, step):
    folder = out / f"checkpoints/step-{step:08}"
    return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}


def test_with_no_room_for_a_snapshot_the_update_waits_and_the_limit_holds(settings, tmp_path):
    """The state is 60 MB, and a step is far shorter than its write."""
    wide = write_config(tmp_path / "wide.json", hidden_size=256, moe_intermediate_size=640)
    settings |= {"model": wide, "steps": 3, "batch": 1, "seq_len": 4, "threads": 1}
    settings |= {"optimizer.schedule": "constant", "optimizer.warmup": 0}
    [rank] = json.loads(turnout("plan", settings, "--json").stdout)["ranks"]
    limit = rank["worst_case_bytes"] + 2**22
    lines = train(settings | {"save_every": 1, "keep_checkpoints": 3, "memory_limit": limit})
    assert lines[-1]["peak_rss_bytes"] <= limit
    train(settings | {"out": tmp_path / "blocking", "steps": 1})
    assert tensors_at(settings["out"], 1) == tensors_at(tmp_path / "blocking", 1) != {}
    # This reads the files back, to compare them with the checksums that were taken on the way.
    del settings["model"]
    first = settings["out"] / "checkpoints/step-00000001"
    train(settings | {"from": first, "out": tmp_path / "next", "steps": 1})


@pytest.fixture
def on_disk(settings, tmp_path):
    """Its data is too large to be kept in memory."""
    data = write_shard(tmp_path / "a.bin", np.zeros(2**25 + 2**20, "<u2"))
    return settings | {"data": data, "val_fraction": 0, "microbatch": 1, "threads": 1}


def checkpoints_in(out):
    return sorted(each.name for each in (out / "checkpoints").iterdir())


def test_a_read_error_ends_the_run_at_the_step_that_needs_the_batch(on_disk):
    def cut_data(report):
        if report.step == 3:
            os.truncate(on_disk["data"], 1024)

    with pytest.raises(InputError, match=r"a\.bin"):
        train_here(**on_disk, on_step=cut_data)
    assert len(metrics(on_disk["out"])) == 4  # That step's batch had been read.
    assert checkpoints_in(on_disk["out"]) == ["step-00000004"]


def test_on_several_ranks_it_saves_all_and_is_said_once(on_disk):
    with running(on_disk | {"steps": 10**9}, 2, until_step=4) as (process, _):
        os.truncate(on_disk["data"], 1024)
        [line] = our_lines(process.communicate(timeout=60)[1])
    assert (process.returncode, "a.bin" in line) == (2, True)
    assert checkpoints_in(on_disk["out"]) == [f"step-{len(metrics(on_disk['out'])):08}"]


def test_weights_that_the_next_step_finds_broken_are_not_published(settings):
    settings |= {"optimizer.schedule": "constant", "optimizer.warmup": 0, "save_every": 1}
    train(settings | {"steps": 2})
    said = turnout("train", settings | {"optimizer.lr": 1e8}, status=1).stderr
    assert "step 3: the loss is not finite" in said
    assert checkpoints_in(settings["out"]) == ["step-00000001", "step-00000002"]


# As an mpi4py program that all-reduces its wish to stop would.
BARRIER_IN_CALLBACK = """
import ctypes, json, sys, turnout

def should_stop():
    mpi = ctypes.CDLL(next(l.split()[-1] for l in open("/proc/self/maps") if "/libmpi.so" in l))
    mpi.MPI_Barrier(ctypes.byref(ctypes.c_char.in_dll(mpi, "ompi_mpi_comm_world")))
    return False

turnout.train(**json.loads(sys.argv[1]), should_stop=should_stop)
"""


def test_a_callback_may_wait_for_a_rank_that_has_no_room_for_a_snapshot(settings):
    write_config(settings["model"], hidden_size=256, moe_intermediate_size=1024, num_experts=4)
    settings |= {"steps": 5, "batch": 2, "microbatch": 1, "seq_len": 4, "threads": 1}
    settings |= {"mesh.stage": 2, "comm.timeout": 60, "save_every": 2}
    ranks = json.loads(turnout("plan", settings, "--json").stdout)["ranks"]
    settings["memory_limit"] = max(rank["worst_case_bytes"] for rank in ranks) + 2**22
    words = [sys.executable, "-c", BARRIER_IN_CALLBACK, json.dumps(settings, default=str)]
    subprocess.run(launcher(2) + words, env=os.environ | MPI_ENVIRONMENT, check=True, timeout=300)
    assert len(metrics(settings["out"])) == 5
