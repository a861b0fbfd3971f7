"""Signals and time limits work at every stage, and leave no child."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from chats import chat_of, make_chat_model, write_jsonl
from support import command, refusal, steps_logged, turnout, wait_until

SCRIPT = "import sys, turnout; turnout.train(**dict(each.split('=') for each in sys.argv[1:]))"


@pytest.fixture(scope="module")
def tokenising(tmp_path_factory):
    """Settings whose data takes many seconds to tokenise."""
    folder = tmp_path_factory.mktemp("slow")
    chats = [{"messages": chat_of(f"Say {number}", "No")} for number in range(200_000)]
    return {
        "model": make_chat_model(folder / "model"),
        "data": write_jsonl(folder / "a.jsonl", chats),
    }


def from_python(settings):
    return [sys.executable, "-c", SCRIPT, *(f"{key}={value}" for key, value in settings.items())]


def partial_entries():
    return list(Path(os.environ["TURNOUT_CACHE"]).glob("*.partial-*/*"))


def has_children(session):
    """A child that has ended may wait for a long time to be reaped."""
    found = subprocess.run(
        ["ps", "-o", "stat=", "-s", str(session)], capture_output=True, text=True
    )
    return any(not state.startswith("Z") for state in found.stdout.split())


@pytest.mark.parametrize(
    ("caller", "number", "whole_group", "status"),
    [
        ("train", signal.SIGTERM, False, 75),
        ("train", signal.SIGINT, True, 75),
        ("python", signal.SIGTERM, False, 75),
        ("prepare", signal.SIGTERM, False, -signal.SIGTERM),
    ],
)
@pytest.mark.lengthy
def test_a_signal_stops_the_tokenising(tmp_path, tokenising, caller, number, whole_group, status):
    settings = tokenising | {"out": tmp_path / "run"}
    words = from_python(settings) if caller == "python" else command(caller, settings)
    with subprocess.Popen(words, start_new_session=True) as process:
        assert wait_until(partial_entries, process)
        (os.killpg if whole_group else os.kill)(process.pid, number)
    assert process.returncode == status
    assert not has_children(process.pid)
    assert not list(Path(os.environ["TURNOUT_CACHE"]).glob("*/*"))
    assert not (tmp_path / "run").exists()


def test_a_killed_process_takes_its_child_with_it(tokenising):
    with subprocess.Popen(command("prepare", tokenising), start_new_session=True) as process:
        assert wait_until(partial_entries, process)
        process.kill()
    with subprocess.Popen(["sleep", "5"]) as patience:
        assert wait_until(lambda: not has_children(process.pid), patience)
        patience.kill()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_time_limit_stops_the_tokenising_but_a_requeued_job_gets_on(tmp_path, tokenising, ranks):
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat_of("Say", "No")}] * 99)
    settings = tokenising | {"data": data, "out": tmp_path / "run", "time_limit": 0.001, "batch": 2}
    settings["microbatch"] = 1
    assert "before taking a step" in turnout("train", settings, status=75, ranks=ranks).stdout
    assert "after step 1" in turnout("train", settings, status=75, ranks=ranks).stdout


def test_sigterm_saves_a_run_that_python_started(settings):
    with subprocess.Popen(from_python(settings | {"steps": 10**6})) as process:
        assert wait_until(lambda: steps_logged(settings["out"]) >= 2, process)
        process.terminate()
    assert process.returncode == 75
    assert (settings["out"] / f"checkpoints/step-{steps_logged(settings['out']):08}").exists()


def test_a_launcher_that_gives_only_a_rank_is_refused(settings, monkeypatch):
    monkeypatch.setenv("PMIX_RANK", "0")
    assert "each would work alone" in refusal("train", settings)
