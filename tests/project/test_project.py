"""The README's demo, and the installed C++ package."""

import subprocess

from support import ROOT


def test_the_example_builds_against_an_installed_turnout(tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    for arguments in (
        ["--install", ROOT / "build" / "release", "--prefix", prefix],
        ["-S", ROOT / "examples" / "cpp", "-B", build, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", build],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    example = [build / "train_and_sample", ROOT / "LICENSE", tmp_path / "run", "2"]
    assert b"step 2: loss" in subprocess.check_output(example)
    assert b"Open MPI" in subprocess.check_output([prefix / "bin" / "turnout", "info"])


def test_the_demo_trains_and_prints_a_sample(tmp_path):
    dry_run = ["make", "--dry-run", "--old-file=all", "demo", "RUN=", f"DEMO={tmp_path / 'demo'}"]
    lines = subprocess.check_output(dry_run, cwd=ROOT, text=True).splitlines()
    train, generate = (line for line in lines if line.lstrip().startswith("turnout "))
    subprocess.run(train.replace("--steps 1200", "--steps 2"), shell=True, cwd=ROOT, check=True)
    assert len(subprocess.check_output(generate, shell=True, cwd=ROOT)) > 100
