"""The wheel that `make wheel` left, in plain virtual environments outside the clone."""

import zipfile

import pytest
from extras import JOBS, Environment, the_wheel
from support import ROOT


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    plain = Environment(tmp_path_factory.mktemp("plain"))
    plain.install("--no-index", the_wheel())
    return plain.run


def test_it_is_portable_and_typed():
    wheel = the_wheel()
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


@pytest.mark.parametrize("extra", JOBS)
def test_an_extra_does_its_job_with_what_pip_picks(tmp_path, extra):
    """PyTorch alone is ours, being gigabytes. tests/slow/test_oldest_packages.py downloads it."""
    environment = Environment(tmp_path)
    if extra != "data":
        environment.borrow_torch()
    environment.install(f"{the_wheel()}[{extra}]")
    JOBS[extra](environment)
