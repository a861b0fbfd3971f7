"""Which folders of the source may include which."""

import re
from pathlib import PurePosixPath

import pytest
from support import ROOT

# A file may include its own folder and those before it. "turnout" is the public headers.
LAYERS = [
    *["turnout", "core", "ops", "backend", "io", "parallel", "schedule", "comm/mpi", "comm"],
    *["nn", "nn/mixers", "nn/moe", "model"],
    *["hf/config", "hf/families", "hf/weights", "hf/adapters", "hf/tokenizers", "hf", "hf/convert"],
    *["data", "optim", "runtime", "planner", "settings", "run/metrics", "run"],
    *["train/objectives", "train", "generate", "report", "cli", "bindings"],
]
FRONT_ENDS = ["cli", "bindings"]  # Nothing else includes them.
# backend/ is one layer, in which only the factory and the checks may include these two.
BACK_ENDS = ("backend/cpu/", "backend/cuda/")
TOP_FOLDERS = list(dict.fromkeys(layer.split("/")[0] for layer in LAYERS))


def layer_of(file):
    return "backend" if file.startswith("backend/") else str(PurePosixPath(file).parent)


def may_include(file, name):
    own, other = layer_of(file), layer_of(name)
    if own not in LAYERS or other not in LAYERS or ".." in name:
        return False
    if name.startswith(BACK_ENDS):
        is_same_back_end = file.split("/")[:2] == name.split("/")[:2]
        return is_same_back_end or (own == "backend" and not file.startswith(BACK_ENDS))
    return other == own or (other not in FRONT_ENDS and LAYERS.index(other) < LAYERS.index(own))


def misplaced_includes(root):
    found = []
    for base in (root / "include", root / "src"):
        for path in base.glob("*/**/*"):
            if path.suffix not in (".h", ".cpp", ".cu"):
                continue
            file = str(path.relative_to(base))
            for mark, name in re.findall(r'#\s*include\s*(["<])([^">]+/[^">]+)', path.read_text()):
                is_ours = mark == '"' or name.split("/")[0] in TOP_FOLDERS
                if is_ours and not may_include(file, name):
                    found.append(f"{path.relative_to(root)}: {name}")
    return found


def test_each_folder_includes_only_those_before_it():
    assert misplaced_includes(ROOT) == []


def test_the_manual_and_the_tests_have_the_same_folders():
    page = (ROOT / "docs" / "dev" / "architecture.md").read_text()
    described = re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE)
    assert described == TOP_FOLDERS[1:]
    assert set(described) == {path.name for path in (ROOT / "src").iterdir() if path.is_dir()}
    # The bindings are tested through the package, in tests/python.
    assert [name for name in described if not (ROOT / "tests" / name).is_dir()] == ["bindings"]


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("src/core/a.h", '"ops/context.h"'),
        ("src/backend/cuda/device/a.cu", '"parallel/mesh.h"'),
        ("src/backend/cuda/a.cpp", '"backend/cpu/parallel.h"'),
        ("src/train/a.cpp", '"backend/cuda/gpu.h"'),
        ("src/io/a.cpp", "<model/spec.h>"),
        ("src/io/a.cpp", '"../model/spec.h"'),
        ("src/io/a.cpp", '"core/../model/spec.h"'),
        ("src/nn/a.cpp", '"nn/moe/router.h"'),
        ("src/hf/weights/a.cpp", '"hf/source.h"'),
        ("src/nn/unlisted/a.cpp", '"core/error.h"'),
        ("src/bindings/a.cpp", '"cli/progress.h"'),
        ("include/turnout/a.h", '"core/error.h"'),
    ],
)
def test_an_include_against_that_order_is_found(tmp_path, file, name):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"#include <fmt/format.h>\n#include {name}")
    assert misplaced_includes(tmp_path) == [f"{file}: {name[1:-1]}"]
