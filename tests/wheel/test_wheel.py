"""The wheel that `make wheel` left, in a plain virtual environment outside the clone."""

import os
import site
import subprocess
import venv
import zipfile

import pytest
from support import ROOT
from test_operators import THREAD_COUNT

PLUG_IN = """
import turnout.hf
from layers import assert_near
from models import logits_and_gradients, tiny_model
assert turnout.__file__.startswith(sys.prefix)
assert_near(*(logits_and_gradients(tiny_model("gpt_oss", n)) for n in ("turnout", "eager")), 2e-5)
"""


@pytest.fixture(scope="module")
def wheel():
    [path] = (ROOT / "dist").glob("*.whl")
    return path


@pytest.fixture(scope="module")
def run(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    venv.create(folder, with_pip=True, symlinks=True)
    environment = {"PATH": f"{folder}/bin:{os.defpath}", "MKL_DYNAMIC": "false"}

    def run(*command):
        return subprocess.check_output(command, cwd=folder, env=environment, text=True)

    run("pip", "install", "--no-index", wheel)
    return run


def test_it_is_portable_and_typed(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "manylinux" in wheel.name
    assert {"turnout/py.typed", "turnout/_core.pyi"} <= set(names)
    for unwanted in ("libmpi", "libstdc++", "libturnout_emulator"):
        assert not [name for name in names if unwanted in name]


def test_the_program_and_train_need_nothing_else(run):
    run("turnout", "train", "--data", ROOT / "LICENSE", "--steps=2", "--out=run")
    resume = f"import turnout; turnout.train(data={str(ROOT / 'LICENSE')!r}, steps=3, out='run')"
    assert "step 3/3" in run("python", "-c", resume)


def test_without_mpi_it_refuses_to_be_one_of_several(run):
    launched = "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=0"
    assert "built without MPI" in run("sh", "-c", f"! {launched} turnout train --data=x 2>&1")


@pytest.mark.parametrize("first", ["torch", "turnout"])
def test_the_plugin_runs_on_pytorchs_threads_and_not_on_the_bundled_runtimes(run, first):
    borrowed = [*site.getsitepackages(), str(ROOT / "tests" / "python")]
    run(
        "python", "-c", f"import sys; sys.path += {borrowed}; import {first}{THREAD_COUNT}{PLUG_IN}"
    )
