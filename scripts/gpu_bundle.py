"""Pack what scripts/gpu-check needs, laid out as in a clone. `make gpu-bundle` builds the parts."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NAME = "turnout-gpu-check"
FILES = [
    "scripts/gpu-check",
    *(f"tests/gpu/{name}.py" for name in ("checks", "jobs", "kernels", "whole_runs")),
    *(f"tests/python/{name}.py" for name in ("dense_gate", "layers")),
    *(f"bench/{name}.py" for name in ("gpu_training", "grouped_mm", "runs")),
]
LIBRARIES = ["libturnout_cuda.so", "libturnout_emulator.so"]
MOST_MIB = 50


def unpack_wheel(folder: Path) -> None:
    [wheel] = (ROOT / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as package:
        package.extractall(folder, [name for name in package.namelist() if ".data/" not in name])
    (folder / "turnout.scripts/turnout").chmod(0o755)
    for name in LIBRARIES:
        shutil.copy(ROOT / "build/cuda/bin" / name, folder / "turnout")


def install_peers(folder: Path) -> None:
    """For a machine that has only PyTorch, at the versions that the tests use."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder]
    pip.append("--root-user-action=ignore")
    # With their dependencies, the last three would bring PyTorch.
    for flags, names in ([], ["transformers"]), (["--no-deps"], ["peft", "accelerate", "psutil"]):
        pinned = [f"{name}=={version(name)}" for name in names]
        subprocess.run([*map(str, pip), *flags, "--upgrade", *pinned], check=True)


def main() -> int:
    bundle = ROOT / "dist" / f"{NAME}.tar.xz"
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch) / NAME
        unpack_wheel(top / "python")
        install_peers(top / "peers")
        for name in FILES:
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, top / name)
        shutil.make_archive(str(ROOT / "dist" / NAME), "xztar", scratch, NAME)
    size = bundle.stat().st_size / 2**20
    print(f"{bundle.relative_to(ROOT)}: {size:.1f} MiB, of at most {MOST_MIB}")
    return 0 if size < MOST_MIB else 1


if __name__ == "__main__":
    sys.exit(main())
