"""The library that `make test-cuda` left. It needs no GPU."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT

BUILD = ROOT / "build/cuda-tests"
LIBRARY = BUILD / "bin/libturnout_cuda.so"
ARCHITECTURES = ["sm_80", "sm_90a", "sm_100a"]
REPORT = re.compile(
    r"Compiling entry function '(\w+)' for '(\w+)'.*?(\d+) bytes spill stores", re.DOTALL
)
KERNEL = re.compile(r"turnout::cuda::run_kernel<(.*?) ?>\(")


def output_of(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def kernel_objects():
    return [Path(line) for line in (BUILD / "kernel_objects.txt").read_text().splitlines()]


@pytest.fixture(scope="module")
def spilled_bytes():
    """By architecture and kernel, from ptxas's reports."""
    rows = REPORT.findall("".join(Path(f"{each}.report").read_text() for each in kernel_objects()))
    names = KERNEL.findall(output_of("c++filt", input="\n".join(row[0] for row in rows)))
    spills = {architecture: {} for architecture in ARCHITECTURES}
    for name, (_, architecture, spilled) in zip(names, rows, strict=True):
        spills[architecture][name.replace("turnout::cuda::", "")] = int(spilled)
    return spills


def test_the_drivers_calls_as_far_as_they_go_without_a_gpu():
    subprocess.run([BUILD / "bin/turnout_cuda_tests", "--gtest_brief=1"], check=True)


def test_every_architecture_has_exactly_the_emulators_kernels(spilled_bytes):
    def kernels_in(library):
        names = KERNEL.findall(output_of("nm", "--demangle", library))
        return {name.replace("turnout::cuda::", "") for name in names}

    emulated = kernels_in(ROOT / "build/release/bin/libturnout_emulator.so")
    assert emulated
    assert kernels_in(LIBRARY) == emulated
    for kernels in spilled_bytes.values():
        assert set(kernels) == emulated


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("heads", ["64, 64", "128, 128", "192, 128"])
def test_fast_attention_does_not_spill(spilled_bytes, architecture, heads):
    kernels = spilled_bytes[architecture]
    spills = {name: kernels[name] for name in kernels if f"MmaShape<{heads}>" in name}
    assert len(spills) >= 3, "the forward pass, dQ, and dK with dV"
    assert spills == dict.fromkeys(spills, 0)


def test_no_kernel_has_a_floating_point_atomic():
    atomic = re.compile(rb"\b(?:atom|red)(?:\.[\w:]+)*\.b?f(?:16|32|64)\w*")
    assert atomic.search(b"\tatom.global.add.f32 %f1")
    assert atomic.search(b"\tred.global.add.noftz.bf16x2 [%rd1]")
    for each in kernel_objects():
        code = each.read_bytes()
        assert b".target sm_80" in code, "its PTX is not legible"
        assert atomic.findall(code) == [], each.name


def test_it_links_none_of_nvidias_libraries_and_exports_one_symbol():
    needed = re.findall(r"NEEDED.*\[(.*?)\.so", output_of("readelf", "--dynamic", LIBRARY))
    system = {"libc", "libm", "libdl", "librt", "libpthread"}
    assert [name for name in needed if name not in system and not name.startswith("ld-")] == []
    exported = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", LIBRARY)
    assert exported.split() == ["turnout_open_driver"]


def found_by(library, **environment):
    text = output_of(BUILD / "bin/print_versions", library, env={"PATH": os.defpath} | environment)
    return dict(line.split(": ", 1) for line in text.splitlines())


def test_it_gives_the_version_and_path_of_cublas():
    assert re.fullmatch(r"1\d\.\d+\.\d+, /.*/libcublasLt\.so\..*", found_by(LIBRARY)["cuBLASLt"])


def test_it_prefers_the_loaded_nccl_then_wheels_and_then_the_systems(tmp_path):
    def nccl_in(folder):
        """One with no functions, which the message then blames by its path."""
        folder.mkdir(parents=True)
        path = folder / "libnccl.so.2"
        output_of("gcc", "-shared", "-xc", os.devnull, f"-Wl,-soname,{path.name}", "-o", path)
        return str(path)

    def chosen():
        return found_by(library, **environment)["NCCL"].removesuffix(
            " has no ncclGetVersion; upgrade it"
        )

    packages = "lib/python3.12/site-packages"
    (tmp_path / "own" / packages / "turnout").mkdir(parents=True)
    library = shutil.copy(LIBRARY, tmp_path / "own" / packages / "turnout")
    environment = {
        "LD_LIBRARY_PATH": f"{tmp_path}/system",
        "PATH": f"{tmp_path}/on_path/bin",
        "CONDA_PREFIX": f"{tmp_path}/conda",
        "VIRTUAL_ENV": f"{tmp_path}/venv",
    }
    (tmp_path / "on_path/bin").mkdir(parents=True)
    (tmp_path / "on_path/bin/python3").touch()
    assert nccl_in(tmp_path / "system") == chosen()
    for prefix in ("on_path", "conda", "venv", "own"):
        assert nccl_in(tmp_path / prefix / packages / "nvidia/nccl/lib") == chosen()
    environment["LD_PRELOAD"] = nccl_in(tmp_path / "loaded")
    assert environment["LD_PRELOAD"] == chosen()
