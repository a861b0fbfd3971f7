"""The library that `make test-cuda` left. It needs no GPU."""

import ctypes
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

LIBRARY = ROOT / "build/cuda/libturnout_cuda.so"
FIRST_CALL = """
from types import SimpleNamespace
from turnout import _core
_core.report_faults(SimpleNamespace(emulates=0, index=0))
"""


def has_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


@pytest.mark.parametrize(
    ("target", "instruction"),
    [(b"80", b"mma.sync.aligned"), (b"90a", b"wgmma.mma_async"), (b"100a", b"tcgen05.mma")],
)
def test_each_architectures_ptx_uses_its_tensor_cores(target, instruction):
    modules = re.split(rb"\.target sm_", LIBRARY.read_bytes())
    assert any(each.startswith(target) and instruction in each for each in modules)


@pytest.mark.skipif(has_driver(), reason="there is a driver")
def test_it_loads_and_agrees_on_layouts_and_then_misses_the_driver(tmp_path):
    shutil.copytree(ROOT / "python/turnout", tmp_path / "turnout", ignore=lambda *_: [LIBRARY.name])

    def failure():
        command = [sys.executable, "-c", FIRST_CALL]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr

    assert "built without CUDA; run 'make cuda'" in failure()
    shutil.copy(LIBRARY, tmp_path / "turnout")
    assert "no NVIDIA driver" in failure()
