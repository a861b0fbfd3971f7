"""The installed C++ package."""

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
