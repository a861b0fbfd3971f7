"""Pack what scripts/gpu-check needs, laid out as in a clone. `make gpu-bundle` builds the parts."""

import shutil
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NAME = "turnout-gpu-check"
FILES = [
    "scripts/gpu-check",
    "tests/gpu/checks.py",
    "tests/python/layers.py",
    "bench/grouped_mm.py",
]
MOST_MIB = 50


def main() -> int:
    [wheel] = (ROOT / "dist").glob("*.whl")
    bundle = ROOT / "dist" / f"{NAME}.tar.gz"
    with tempfile.TemporaryDirectory() as folder, tarfile.open(bundle, "w:gz") as archive:
        with zipfile.ZipFile(wheel) as package:
            package.extractall(
                folder, [name for name in package.namelist() if ".data/" not in name]
            )
        shutil.copy(ROOT / "build/cuda/bin/libturnout_cuda.so", Path(folder) / "turnout")
        archive.add(folder, f"{NAME}/python")
        for name in FILES:
            archive.add(ROOT / name, f"{NAME}/{name}")
    size = bundle.stat().st_size / 2**20
    print(f"{bundle.relative_to(ROOT)}: {size:.1f} MiB, of at most {MOST_MIB}")
    return 0 if size < MOST_MIB else 1


if __name__ == "__main__":
    sys.exit(main())
