"""The installed package, and the layering of the source."""

import re
import subprocess

import pytest
from support import ROOT

# What a file in each of these may include: those before it, and its own.
LAYERS = ["turnout", "core", "ops", "backend", "plan", "comm", "io", "moe", "model", "train"]
FRONTS = ["cli", "bindings"]  # Nothing includes them, and neither includes the other.
BACKENDS = ("backend/cpu/", "backend/cuda/")  # Only backend/'s other files include either.


def crosses_the_seam(file, name):
    if not name.startswith(BACKENDS) or file.startswith(name[: name.index("/", 8) + 1]):
        return False
    return file.startswith(BACKENDS) or not file.startswith("backend/")


def misplaced_includes(root):
    files = [(path, "turnout") for path in (root / "include").rglob("*.h")]
    for path in (root / "src").glob("*/**/*"):
        if path.is_file():
            files.append((path, path.relative_to(root / "src").parts[0]))
    found = []
    for path, folder in files:
        allowed = [*LAYERS, folder] if folder in FRONTS else LAYERS[: LAYERS.index(folder) + 1]
        for mark, name in re.findall(r'#\s*include\s*(["<])([^">]+/[^">]+)', path.read_text()):
            first, *rest = name.split("/")
            is_ours = mark == '"' or first in (*LAYERS, *FRONTS)
            file = str(path.relative_to(root))
            is_hidden = crosses_the_seam(file.removeprefix("src/"), name)
            if is_ours and (first not in allowed or ".." in rest or is_hidden):
                found.append(f"{file}: {name}")
    return found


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
    assert misplaced_includes(ROOT) == []
    page = (ROOT / "docs" / "architecture.md").read_text()
    described = re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE)
    assert described == LAYERS[1:] + FRONTS
    assert set(described) == {path.name for path in (ROOT / "src").iterdir() if path.is_dir()}


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("src/core/a.h", '"ops/context.h"'),
        ("src/backend/cuda/device/a.cu", '"parallel/mesh.h"'),
        ("src/backend/cuda/a.cpp", '"backend/cpu/parallel.h"'),
        ("src/train/a.cpp", '"backend/cuda/gpu.h"'),
        ("src/io/a.cpp", "<hf/config/hf_config.h>"),
        ("src/io/a.cpp", '"../model/config.h"'),
        ("src/io/a.cpp", '"core/../model/config.h"'),
        ("src/bindings/a.cpp", '"cli/progress.h"'),
        ("include/turnout/a.h", '"core/error.h"'),
    ],
)
def test_an_include_against_that_order_is_found(tmp_path, file, name):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(
        f'#include <fmt/format.h>\n#include "turnout/error.h"\n#include {name}'
    )
    assert misplaced_includes(tmp_path) == [f"{file}: {name[1:-1]}"]
