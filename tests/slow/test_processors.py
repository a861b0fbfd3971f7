"""One program serves every x86-64 processor. conda-forge has no qemu for it; Debian has."""

import platform
import shutil
import subprocess

import pytest
from support import command, metrics, train


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="it needs qemu-user"
)
@pytest.mark.parametrize(("processor", "kernel"), [("Haswell", "avx2"), ("Nehalem", "baseline")])
@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_an_older_processor_trains_and_names_its_kernel(
    settings, tmp_path, monkeypatch, processor, kernel, precision
):
    settings |= {"steps": 2, "precision": precision}
    emulated = ["qemu-x86_64", "-cpu", processor, shutil.which("turnout")]
    said = subprocess.check_output(emulated + command("train", settings)[1:], timeout=300)
    assert f"{precision} on {kernel} with" in said.decode()
    monkeypatch.setenv("TURNOUT_KERNEL", kernel)
    want = train(settings | {"out": tmp_path / "native"})
    for key in ("loss", "grad_norm"):
        got = [line[key] for line in metrics(settings["out"])]
        assert got == pytest.approx([line[key] for line in want], rel=1e-5)
