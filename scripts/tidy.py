"""Run clang-tidy on all of the project's C++, with a GCC build's commands.

tidy.py BUILD [WORD...] checks only the units whose paths have one of the words, if any is given.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OURS = f"^{ROOT}/(bench|examples|include|src|tests)/"
OPTIONS = [f"--config-file={ROOT}/.clang-tidy", f"--header-filter={OURS}"]


def system_includes(compiler: str) -> list[str]:
    """GCC's search path, so that clang reads the same standard library."""
    listing = subprocess.run(
        [compiler, "-xc++", "-E", "-v", os.devnull], capture_output=True, text=True, check=True
    ).stderr
    folders = listing.split("<...> search starts here:")[1].split("End of search list")[0].split()
    # GCC's own folder comes last: clang has other intrinsics, but needs its omp.h.
    return [
        f"-idirafter{folder}" if (Path(folder) / "omp.h").exists() else f"-isystem{folder}"
        for folder in folders
    ]


def flags_of(command: str) -> list[str]:
    """Those that change what the code means; clang does not know all the others."""
    words = shlex.split(command)
    flags = ["-xc++"]  # The emulator compiles .cu files as C++.
    flags += [word for word in words if word.startswith(("-D", "-I", "-std", "-fopenmp"))]
    return flags + [f"-isystem{words[i + 1]}" for i, word in enumerate(words) if word == "-isystem"]


def units_of(build: Path, commands: list[dict[str, str]]) -> dict[str, list[str]]:
    """Each unit with its flags.

    Files that a developer's build compiles alone, with precompiled headers, are joined by folder
    as in cmake/FolderUnits.cmake. That is several times quicker, and finds names that clash.
    """
    units = {}
    folders = defaultdict(list)
    for entry in commands:
        file = entry["file"]
        if re.match(OURS, file) and "cmake_pch" in entry["command"]:
            folder = str(Path(file).parent.relative_to(ROOT))
            folders[re.sub(r"^(src/backend/(cpu|cuda))/.*", r"\1", folder)].append(entry)
        # The build also compiles nanobind, and whatever it had to fetch.
        elif re.match(OURS, file) or "/Unity/" in file:
            units[file] = flags_of(entry["command"])
    for folder, entries in folders.items():
        unit = build / "tidy" / f"{folder}.cpp"
        unit.parent.mkdir(parents=True, exist_ok=True)
        unit.write_text("".join(f'#include "{entry["file"]}"\n' for entry in entries))
        # A file may have an include folder of its own.
        flags = (flag for entry in entries for flag in flags_of(entry["command"]))
        units[str(unit)] = list(dict.fromkeys(flags))
    return units


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    commands = json.loads((build / "compile_commands.json").read_text())
    jobs = units_of(build, commands)
    for example in ROOT.glob("examples/**/*.cpp"):
        jobs[str(example)] = ["-std=c++20", f"-I{ROOT}/include"]
    if words := sys.argv[2:]:
        jobs = {file: flags for file, flags in jobs.items() if any(word in file for word in words)}
    includes = system_includes(shlex.split(commands[0]["command"])[0])

    def check(file: str) -> bool:
        tidy = ["clang-tidy", "--quiet", *OPTIONS, file]
        done = subprocess.run([*tidy, "--", *jobs[file], *includes], capture_output=True, text=True)
        if done.returncode != 0:
            print(done.stdout or done.stderr, flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = sum(pool.map(check, jobs))
    print(f"clang-tidy: {passed} of {len(jobs)} units pass")
    return 0 if passed == len(jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
