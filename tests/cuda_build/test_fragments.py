"""The emulator's tensor-core layouts, against CuTe's. It needs nvcc and no GPU."""

import os
import subprocess

from support import ROOT

ELEMENTS = {"a": 256, "b": 128, "c": 128, "ldmatrix": 256, "ldmatrix.trans": 256}


def test_every_lane_holds_the_elements_that_cute_gives_it(tmp_path):
    program = tmp_path / "fragments"
    compiler = [os.environ.get("CUDACXX", "nvcc"), "-ccbin", ".env/bin/g++"]
    flags = ["-std=c++20", "--expt-relaxed-constexpr", "-I.env/include", "-Itests"]
    source = "tests/cuda_build/fragments.cu"
    subprocess.run([*compiler, *flags, source, "-o", program], cwd=ROOT, check=True)
    result = subprocess.run([program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [f"{n}: 0 of {c} differ" for n, c in ELEMENTS.items()]
