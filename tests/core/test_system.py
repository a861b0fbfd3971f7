"""What the program learns from the system about itself."""

import shutil
import subprocess
from pathlib import Path


def test_a_program_whose_file_was_replaced_still_finds_what_lies_beside_it(tmp_path):
    built = Path(shutil.which("turnout"))
    copy = Path(shutil.copy(built, tmp_path))
    (tmp_path / "libturnout_mpi.so").symlink_to(built.with_name("libturnout_mpi.so"))
    with copy.open("rb") as old:
        copy.unlink()
        copy.write_text("a newer release")
        said = subprocess.check_output(
            [f"/proc/self/fd/{old.fileno()}", "info"], pass_fds=[old.fileno()]
        )
    assert b"Open MPI" in said
