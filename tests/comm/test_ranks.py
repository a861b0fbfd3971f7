"""The program under mpirun. tests/train/ranks_test.cpp has many more layouts, on threads."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    MPI_ENVIRONMENT,
    command,
    launcher,
    metrics,
    our_lines,
    refusal,
    run_disabled_test,
    running,
    train,
    turnout,
)

TWO_HOSTS = Path(__file__).with_name("two_hosts.sh")


@pytest.fixture
def settings(settings):
    return settings | {"batch": 8, "microbatch": 1, "precision": "f32", "steps": 3}


def assert_same_losses(got, want):
    for key in ("loss", "aux_loss", "grad_norm", "val_loss"):
        ours, theirs = ([line[key] for line in run if key in line] for run in (got, want))
        assert ours == pytest.approx(theirs, rel=1e-5)


def under_mpirun(*words):
    environment = os.environ | MPI_ENVIRONMENT
    return subprocess.run(
        ["mpirun", *words], env=environment, capture_output=True, text=True, timeout=100
    )


def test_ranks_share_the_work_and_speak_once(settings, tmp_path):
    settings |= {"val_fraction": 0.02}
    want = train(settings | {"out": tmp_path / "one"})
    (tmp_path / "run.toml").write_text(
        'mesh = { fsdp = 2, expert = 2 }\nsharding_fill = "default"\n'
        '[sharding]\n"*.[0-1].mlp.experts.gate_up_proj" = ["expert", [], "fsdp"]\n'
    )
    said = turnout("train", settings, tmp_path / "run.toml", ranks=4).stdout
    assert said.count("model: ") == said.count("done: ") == 1
    got = metrics(settings["out"])
    assert_same_losses(got, want)
    assert max(got[-1]["rank_params"]) < 0.5 * want[-1]["rank_params"][0]
    assert min(got[-1]["rank_bytes_sent"]) > 0
    scores = [
        json.loads(turnout("eval", settings, tmp_path / "run.toml", "--json", ranks=ranks).stdout)
        for ranks in (1, 4)
    ]
    assert scores[1] == scores[0] | {
        key: pytest.approx(scores[0][key]) for key in ("loss", "perplexity")
    }


def test_mpi_carries_strided_messages_in_pieces():
    run_disabled_test("OnMpi.MessagesArriveWholeHoweverTheyAreCut", 3)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"stpes": 1}, "did you mean 'steps'?"),
        ({"mesh.expert": 3}, "or mesh.expert=2"),
        ({"data": "nowhere.txt"}, "no file is found"),
    ],
)
def test_bad_input_is_refused_once(settings, changes, words):
    [line] = our_lines(turnout("train", settings | changes, ranks=2, status=2).stderr)
    assert words in line
    assert not settings["out"].exists()


def test_a_run_file_that_one_rank_lacks_stops_all(settings, tmp_path):
    whole, lacking = (command("train", settings, *files) for files in ([], [tmp_path / "a.toml"]))
    done = under_mpirun("-np", "1", *whole, ":", "-np", "1", *lacking)
    [line] = our_lines(done.stderr)
    assert (done.returncode, "rank 1: " in line, "a.toml" in line) == (2, True, True)


def test_a_module_that_is_named_must_exist(monkeypatch):
    monkeypatch.setenv("TURNOUT_MPI_MODULE", "absent.so")
    assert "TURNOUT_MPI_MODULE is 'absent.so'" in refusal("info", {})


def test_lone_copies_are_refused(settings):
    environment = os.environ | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"} | MPI_ENVIRONMENT
    environment |= {"WORLD_SIZE": "1", "RANK": "0"}
    [line] = our_lines(turnout("train", settings, status=2, env=environment).stderr)
    assert "2 processes were asked for, but MPI finds 1" in line
    assert "mpirun -np 2" in refusal("train", settings | {"mesh.expert": 2})


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM"])
def test_a_signal_to_one_rank_saves_all_at_one_step(settings, name):
    with running(settings | {"steps": 10**9, "mesh.expert": 2}, 2) as (mpirun, pids):
        os.kill(pids[1], getattr(signal, name))
        assert mpirun.wait(timeout=60) == 75
    taken = len(metrics(settings["out"]))
    assert [p.name for p in (settings["out"] / "checkpoints").iterdir()] == [f"step-{taken:08}"]
    assert (
        "mesh.expert changes from 2 to 1"
        in turnout("train", settings | {"steps": taken + 1}).stdout
    )


def test_a_stall_times_out_and_is_named(settings):
    settings |= {"steps": 10**9, "mesh.expert": 2, "comm.timeout": "4s"}
    with running(settings, 2) as (mpirun, pids):
        os.kill(pids[1], signal.SIGSTOP)
        [line] = our_lines(mpirun.communicate(timeout=60)[1])
    assert mpirun.returncode == 1
    assert "' timed out after 4 s, waiting for rank " in line


@pytest.mark.parametrize("verb", ["train", "eval"])
def test_a_rank_that_never_starts_mpi_times_out(settings, verb):
    present = ["-np", "1", *command(verb, settings | {"comm.timeout": "1s"})]
    done = under_mpirun(*present, ":", "-np", "1", "sleep", "120")
    [line] = our_lines(done.stderr)
    assert (done.returncode, "starting MPI timed out after 1 s" in line) == (1, True)


def test_the_trace_shows_exchanges_behind_other_passes(settings):
    turnout("train", settings | {"mesh.expert": 2, "steps": 5}, "--trace", ranks=2)
    events = json.loads((settings["out"] / "trace.json").read_text())["traceEvents"]
    for rank in (0, 1):
        own = [event for event in events if event["pid"] == rank]
        lanes = {event["args"]["name"] for event in own if event["name"] == "thread_name"}
        assert {"compute", "communication: tokens", "communication: gradients"} <= lanes
        computed = [event["name"] for event in own if event.get("cat") == "compute"]
        assert computed.count("update") == 3
        dispatch = computed.index("forward dispatch 0, micro-batch 1")
        assert computed[dispatch + 1] == "backward experts 1, micro-batch 0"


def test_python_trains_under_mpirun_and_a_rank_that_leaves_ends_all(settings, tmp_path):
    arguments = {key: str(value) for key, value in settings.items()}
    arguments |= {"mesh": {"fsdp": 2}, "sharding": {"*.down_proj": [[], [], "fsdp"]}}
    code = f"""import os, turnout
turnout.train(**{arguments})
if "1" in (os.getenv("OMPI_COMM_WORLD_RANK"), os.getenv("PMI_RANK")):
    raise SystemExit(7)
turnout.train(**{arguments})"""
    done = subprocess.run(
        [*launcher(2), sys.executable, "-c", code], env=os.environ | MPI_ENVIRONMENT, timeout=120
    )
    assert done.returncode == 7
    assert_same_losses(metrics(settings["out"]), train(settings | {"out": tmp_path / "one"}))


@pytest.mark.lengthy
def test_a_stop_waits_for_a_rank_that_is_slow_to_exit(settings, tmp_path):
    """Rank 0 is, while a tracker finishes. After an error, the others wait only five seconds."""
    code = f"""import os, pathlib, time, turnout
turnout.train(**{ {key: str(value) for key, value in settings.items()} })
if "0" in (os.getenv("OMPI_COMM_WORLD_RANK"), os.getenv("PMI_RANK")):
    time.sleep(8)
    pathlib.Path({str(tmp_path / "finished")!r}).touch()
raise SystemExit(75)"""
    assert under_mpirun("-np", "2", sys.executable, "-c", code).returncode == 75
    assert (tmp_path / "finished").exists()


def test_a_run_crosses_a_network(settings, tmp_path):
    private = ["unshare", "--net", "--mount", "--uts"]
    if not shutil.which("ip") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("it needs iproute2, and the right to make network namespaces")
    run = command("train", settings | {"mesh.expert": 2})
    crossed = subprocess.check_output(
        [*private, TWO_HOSTS, *run], env=os.environ | MPI_ENVIRONMENT, timeout=120
    ).split()[-1]
    got = metrics(settings["out"])
    assert int(crossed) > sum(line["rank_bytes_sent"][1] for line in got) > 0
    assert_same_losses(got, train(settings | {"out": tmp_path / "one"}))
