"""`turnout check` and scripts/gpu-check, on the emulator. They must be able to fail."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT, refusal, turnout

TOY = {"shape": "toy", "device": "emulator"}


def run(*command, emulator=""):
    environment = os.environ | {"TURNOUT_EMULATOR": emulator}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def cases(*words):
    return turnout("check", TOY, "--list", *words).stdout.splitlines()


def test_check_runs_every_case_and_names_those_that_fail():
    names = cases()
    assert turnout("check", TOY).stdout.splitlines()[1:] == [f"passed {name}" for name in names]
    done = run(
        "turnout", "check", "--shape=toy", "--device=emulator", "--json", emulator="broken=AdamW"
    )
    lines = [json.loads(line) for line in done.stdout.splitlines()[1:]]
    assert (done.returncode, [line["case"] for line in lines]) == (1, names)
    failed = [line["case"] for line in lines if "failure" in line]
    assert failed == ["adamw_update", "adamw_update.8bit"]


def test_every_case_is_timed_beside_a_roofline():
    timed = turnout("check", TOY | {"tokens": 16, "lora_rank": 8}, "--time", "--json").stdout
    lines = [json.loads(line) for line in timed.splitlines()[1:]]
    assert [line["case"] for line in lines] == cases("--lora_rank=8")
    assert all(line["seconds"] > 0 and line["roofline_seconds"] > 0 for line in lines)


@pytest.mark.parametrize(
    ("changes", "words", "cause"),
    [
        ({"device": "cpu"}, [], "checks a GPU against the CPU"),
        ({"device": "emulator:99"}, [], "there is no GPU 99"),
        ({}, ["nothing"], "no case is named 'nothing'"),
        ({"shape": "large"}, [], "granite-1b"),
    ],
)
def test_check_refuses(changes, words, cause):
    assert cause in refusal("check", TOY | changes, *words)


def test_the_stages_end_within_eight_minutes():
    stages = [line.split() for line in run("scripts/gpu-check", "--list").stdout.splitlines()]
    grace = 2
    assert 400 < sum(int(seconds) + grace for _, seconds, *_ in stages) < 480
    manual = (ROOT / "docs/gpu.md").read_text()
    assert [name for name, *_ in stages if f"`{name}`" not in manual] == []


def test_a_fault_that_stops_the_gpu_hides_no_other_case_or_stage():
    done = run(
        "scripts/gpu-check", "--rehearse", "racecheck", "grouped", emulator="broken=AdamW,faults=1"
    )
    assert done.returncode == 1
    failed = [line for line in done.stdout.splitlines() if line.startswith("FAILED   toy, ")]
    total = len(cases("--lora_rank=8"))
    assert failed
    assert all("adamw" in line.lower() for line in failed)
    assert f"{total - len(failed)} of {total} cases agree" in done.stdout
    verdicts = [line.split() for line in done.stdout.splitlines()[-3:-1]]
    assert [(line[0], line[-1]) for line in verdicts] == [
        ("racecheck", "FAILED"),
        ("grouped", "passed"),
    ]


def test_a_case_that_hangs_is_named(tmp_path):
    """The stand-in prints the heading and then hangs, the first time only."""
    stand_in = tmp_path / "hang"
    stand_in.write_text(
        '#!/bin/sh\n[ -e "$0.done" ] && exec "$@"\ntouch "$0.done"\necho {}\nexec sleep 600\n'
    )
    stand_in.chmod(0o755)
    script = [sys.executable, "tests/gpu/kernels.py", "--device=emulator", "--seconds=10", "toy"]
    done = run(*script, f"--under={stand_in}")
    names = cases("--lora_rank=8")
    assert f"FAILED   toy, {names[0]}: it did not end in 10 s" in done.stdout
    assert f"{len(names) - 1} of {len(names)} cases agree" in done.stdout


def test_whole_runs_pass_and_a_kernel_that_gave_way_fails_them():
    script = [sys.executable, "tests/gpu/whole_runs.py", "--device=emulator"]
    done = run(*script, "lora", "resume-ranks", "nccl-expert", "eval-generate")
    assert (done.returncode, done.stdout.count("passed")) == (0, 4), done.stdout
    done = run(*script, "olmoe", emulator="broken=CUTLASS")
    assert done.returncode == 1
    assert "a fast kernel gave way" in done.stdout
