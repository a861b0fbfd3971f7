"""What CMake decides to build, on machines that a script in place of nvidia-smi describes."""

import os
import re
import subprocess

import pytest
from support import ROOT


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    build, smi = folder / "build", folder / "nvidia-smi"

    def configure(gpus, cuda="AUTO", architectures="", **environment):
        """Returns the messages, and the targets that nvcc compiles for."""
        smi.write_text(f"#!/bin/sh\nprintf '%s\\n' {gpus}\n" if gpus else "#!/bin/sh\nexit 9\n")
        smi.chmod(0o755)
        (build / "build.ninja").unlink(missing_ok=True)
        options = [f"-DTURNOUT_CUDA={cuda}", f"-DTURNOUT_CUDA_ARCHITECTURES={architectures}"]
        done = subprocess.run(
            ["cmake", "-S", ROOT, "-B", build, "-GNinja", "-DTURNOUT_MPI=OFF", *options],
            env=os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"} | environment,
            capture_output=True,
            text=True,
        )
        messages = " ".join(done.stderr.split())
        if done.returncode != 0:
            return messages, None
        code = re.findall(r"code=\[(.*?)\]", (build / "build.ninja").read_text())
        return messages, {target for targets in code for target in targets.split(",")}

    return configure


# These two come first, because a build keeps the nvcc that it has found.
def test_without_nvcc_a_gpu_brings_a_warning_and_a_build_without_cuda(configure):
    messages, targets = configure("9.0", CUDACXX="/absent/nvcc")
    assert "will not use the GPU, because that needs nvcc 12.8" in messages
    assert targets == set()


def test_without_nvcc_asking_for_cuda_fails(configure):
    messages, targets = configure("", "ON", CUDACXX="/absent/nvcc")
    assert "needs nvcc 12.8" in messages
    assert targets is None


@pytest.mark.parametrize(
    ("gpus", "cuda", "architectures", "expected"),
    [
        ("", "AUTO", "", set()),
        ("7.5", "AUTO", "", set()),
        ("9.0", "OFF", "", set()),
        ("9.0 9.0", "AUTO", "", {"sm_90a"}),
        ("8.9 7.5 10.0", "AUTO", "", {"sm_89", "sm_100a"}),
        ("8.9", "AUTO", "sm_90a", {"sm_90a"}),
        ("", "ON", "", {"compute_80", "sm_80", "sm_90a", "sm_100a"}),
    ],
)
def test_it_builds_for_the_gpus_that_are_there_or_named(
    configure, gpus, cuda, architectures, expected
):
    assert configure(gpus, cuda, architectures) == ("", expected)


@pytest.mark.parametrize(("architectures", "words"), [("75", "from 80 on"), ("99", "knows these")])
def test_a_bad_architecture_is_refused(configure, architectures, words):
    messages, targets = configure("", "ON", architectures)
    assert words in messages
    assert targets is None
