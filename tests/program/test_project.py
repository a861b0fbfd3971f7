"""The installed package, and the layering of the source."""

import re
import subprocess

from support import ROOT

LAYERS = [
    "turnout",
    "core",
    "kernels",
    "plan",
    "comm",
    "io",
    "moe",
    "model",
    "train",
    "cli",
    "bindings",
]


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


def test_each_folder_includes_only_those_before_it():
    files = [path for path in (ROOT / "src").glob("*/**/*") if path.suffix in (".h", ".cpp")]
    assert files
    for path in files:
        allowed = LAYERS[: LAYERS.index(path.relative_to(ROOT / "src").parts[0]) + 1]
        assert set(re.findall(r'#include "(\w+)/', path.read_text())) <= set(allowed), path
