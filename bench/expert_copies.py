"""Times a collapsed router on two expert ranks, with and without copies of its busy experts.

Two ranks of one thread train the model of runs.py, with a vocabulary of 512, on 4,096 tokens a
step. The even router deals its routes out in turn. The collapsed one sends every token to the
first four experts, which one rank owns. Steps are timed from the third, since copies are planned
from the step before, and their memory is first touched in the second.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
import transformers
from runs import CONFIG, run_turnout, step_seconds

RUN = "train --steps=6 --batch=8 --microbatch=2 --seq_len=512 --mesh.expert=2 --threads=1"
RUN += " --val_fraction=0"
VOCABULARY = 512
TRAININGS = {"full training": "", "LoRA": "--lora.rank=16"}
ROUTERS = {
    "even": "--router.force=balance",
    "collapsed, no copies": "--router.force=collapse --expert_copies=0",
    "collapsed": "--router.force=collapse",
}


def save_model(folder: Path) -> None:
    """LoRA needs weights to adapt."""
    config = transformers.AutoConfig.for_model("qwen3_moe", **CONFIG | {"vocab_size": VOCABULARY})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def compare(training: str, model: Path, rounds: int) -> None:
    seconds: dict[str, list[float]] = {router: [] for router in ROUTERS}
    loads = {}
    for _ in range(rounds):
        for router, flags in ROUTERS.items():
            words = f"{RUN} {TRAININGS[training]} {flags}"
            lines = run_turnout(words, ["mpirun", "-np", "2"], VOCABULARY, model)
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
        save_model(Path(folder))
        for training in TRAININGS:
            compare(training, Path(folder), rounds)


if __name__ == "__main__":
    main()
