"""Prints the table in docs/quantization.md, of which model fits which machine.

Each model is a hub id or a config.json, and only its config is read.
"""

import argparse
import json
import subprocess
from pathlib import Path

RUN = "--lora.rank=8 --seq_len=1024 --remat.layers=true --optimizer.state=8bit --threads=16"
# GiB that a run may take on the GPU, which is its size less 1 for CUDA, and on the host.
MACHINES = {
    "32 GiB": (0, 32),
    "128 GiB": (0, 128),
    "24 GiB GPU, 128 GiB": (23, 128),
    "80 GiB GPU, 1 TiB": (79, 1024),
}


def plan(model: str, words: str) -> tuple[list[float], str]:
    """GiB on the device and on any host, and the experts' format."""
    command = ["turnout", "plan", "--json", f"--model={model}", *RUN.split(), *words.split()]
    planned = json.loads(subprocess.check_output(command))
    sizes = [each["worst_case_bytes"] / 2**30 for each in planned["ranks"] + planned["host_ranks"]]
    stack = next(each for each in planned["tensors"] if each["name"].endswith("experts.down_proj"))
    return sizes, stack["quantized"] or "bf16"


def mildest_fit(model: str, gpu: int, host: int) -> str:
    """It keeps to the GPU if any `quantize` fits there, and takes the most bits that fit."""
    places = [("--device=cpu", [host])]
    if gpu:
        places = [("--device=cuda", [gpu]), ("--device=cuda --experts_device=cpu", [gpu, host])]
    for place, limits in places:
        for bits in ("none", "8bit", "4bit"):
            sizes, held = plan(model, f"{place} --quantize={bits}")
            if all(size <= limit for size, limit in zip(sizes, limits, strict=True)):
                return f"{' + '.join(f'{size:.0f}' for size in sizes)}, {held}"
    return "no"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    print(f"| Model | {' | '.join(MACHINES)} |\n{'|---' * (len(MACHINES) + 1)}|")
    for model in parser.parse_args().models:
        cells = (mildest_fit(model, *machine) for machine in MACHINES.values())
        print(f"| {Path(model).name.removesuffix('.json')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
