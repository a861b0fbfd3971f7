"""The same program under MPICH, with only libturnout_mpi.so built again."""

import os
import subprocess
import sys

import pytest
from mpich import use_mpich
from support import MPI_ENVIRONMENT, ROOT, command, our_lines, results, train, turnout

# The tests that depend on what an MPI or its launcher does: messages, signals and exit statuses.
OF_RANKS = [
    "tests/comm/test_ranks.py",
    "tests/run/test_damage.py::test_kills_at_random_moments_change_no_bit[2-4]",
    "tests/run/test_full_disk.py::test_a_limit_on_one_ranks_files_ends_all",
    "tests/run/test_trackers.py::test_only_one_rank_reports",
]


@pytest.fixture(scope="module")
def mpich(tmp_path_factory):
    return use_mpich(tmp_path_factory.mktemp("mpich"))


@pytest.fixture
def settings(settings):
    return settings | {"microbatch": 1, "mesh.expert": 2, "threads": 1}


def test_the_tests_of_ranks_pass(mpich):
    assert "MPICH" in turnout("info", {}, env=os.environ | mpich).stdout
    subprocess.check_call(
        [sys.executable, "-m", "pytest", "-q", *OF_RANKS], cwd=ROOT, env=os.environ | mpich
    )


def test_the_mpi_changes_no_bit(settings, tmp_path, mpich):
    turnout("train", settings, ranks=2, env=os.environ | mpich)
    train(settings | {"out": tmp_path / "open_mpi"}, ranks=2)
    assert results(settings["out"]) == results(tmp_path / "open_mpi")


@pytest.mark.parametrize(
    ("taken", "options", "words"),
    [
        (["PATH"], [], "mpirun of Open MPI"),
        (["PATH", "TURNOUT_MPI_MODULE"], ["-pmi-port"], "PMI_ID is set"),
        (["TURNOUT_MPI_MODULE"], [], None),  # MPICH may refuse this itself.
    ],
)
def test_no_launcher_starts_copies_that_work_alone(settings, mpich, taken, options, words):
    del settings["mesh.expert"]
    done = subprocess.run(
        ["mpirun", *options, "-np", "2", *command("train", settings)],
        env=os.environ | MPI_ENVIRONMENT | {name: mpich[name] for name in taken},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode != 0
    assert not settings["out"].exists()
    assert words is None or words in our_lines(done.stderr)[0]
