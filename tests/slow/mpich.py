"""MPICH, in a prefix of its own that MPICH_PREFIX names, beside the Open MPI of the build."""

import os
import subprocess
from pathlib import Path

import pytest
from support import ROOT


def use_mpich(folder):
    """Builds libturnout_mpi.so as docs/install.md says. Returns the variables that select it, and
    MPICH's mpirun."""
    programs = Path(os.environ.get("MPICH_PREFIX", "")).absolute() / "bin"
    if not (programs / "mpichversion").exists():
        pytest.skip("it needs MPICH_PREFIX, a folder in which conda has installed mpich")
    make = ["make", "mpi", f"MPICXX={programs / 'mpicxx'}", f"MPI_BUILD={folder}"]
    subprocess.check_call(make, cwd=ROOT)
    return {
        "TURNOUT_MPI_MODULE": str(folder / "libturnout_mpi.so"),
        "PATH": f"{programs}:{os.environ['PATH']}",
    }
