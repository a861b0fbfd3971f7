"""Times a collapsed router on two expert ranks, with and without copies of its busy experts.

Two ranks of one thread train the model of runs.py, with a vocabulary of 512, on 4,096 tokens a
step. The even router deals its routes out in turn. The collapsed one sends every token to the
first four experts, which one rank owns. Steps are timed from the third, since copies are planned
from the step before, and their memory is first touched in the second.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from runs import CONFIG, run_turnout, step_seconds, write_random_tokens

RUN = "train --steps=6 --batch=8 --microbatch=2 --seq_len=512 --mesh.expert=2 --threads=1"
RUN += " --val_fraction=0"
VOCABULARY = 512
TRAININGS = {"full training": "", "LoRA": "--lora.rank=16"}
# Each is a value of router.force, and further settings.
ROUTERS = {
    "even": ("balance", ""),
    "collapsed, no copies": ("collapse", "--expert_copies=0"),
    "collapsed": ("collapse", ""),
}


def save_models(folder: Path) -> None:
    """An adapter cannot change a router, so each forced router is saved in a model of its own."""
    config = {"model_type": "qwen3_moe", **CONFIG, "vocab_size": VOCABULARY}
    (folder / "config.json").write_text(json.dumps(config))
    write_random_tokens(folder / "tokens.bin", VOCABULARY, 4096)
    for force in ("balance", "collapse"):
        command = "turnout train --model=config.json --data=tokens.bin --steps=1 --batch=1"
        command += f" --seq_len=16 --device=cpu --router.force={force} --out={force}"
        subprocess.check_output(command.split(), cwd=folder)


def compare(training: str, folder: Path, rounds: int) -> None:
    seconds: dict[str, list[float]] = {router: [] for router in ROUTERS}
    loads = {}
    for _ in range(rounds):
        for router, (force, flags) in ROUTERS.items():
            words = f"{RUN} {TRAININGS[training]} {flags}"
            lines = run_turnout(words, ["mpirun", "-np", "2"], VOCABULARY, folder / force / "model")
            seconds[router].append(step_seconds(lines, 2))
            loads[router] = max(lines[-1]["worst_rank_load"])
    for router, own in seconds.items():
        ratios = [each / even for each, even in zip(own, seconds["even"], strict=True)]
        print(
            f"{training:14} {router:22} {statistics.median(own):5.2f} s "
            f"{statistics.median(ratios):5.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); "
            f"the busiest rank has {loads[router]:.2f}x the mean routes",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        save_models(Path(folder))
        for training in TRAININGS:
            compare(training, Path(folder), rounds)


if __name__ == "__main__":
    main()
