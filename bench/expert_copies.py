"""Times a collapsed router on two expert ranks, with and without copies of its busy experts.

Two ranks of one thread train the model of runs.py, with a vocabulary of 512, on 4,096 tokens a
step. The even router deals its routes out in turn. The collapsed one sends every token to the
first four experts, which one rank owns. Steps are timed from the third, since copies are planned
from the step before, and their memory is first touched in the second.
"""

import argparse
import statistics

from runs import run_turnout, step_seconds

RUN = "train --steps=6 --batch=8 --microbatch=2 --seq_len=512 --mesh.expert=2 --threads=1"
VOCABULARY = 512
TRAININGS = {"full training": "", "LoRA": "--lora.rank=16"}
ROUTERS = {
    "even": "--router.force=balance",
    "collapsed, no copies": "--router.force=collapse --expert_copies=0",
    "collapsed": "--router.force=collapse",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    for training, settings in TRAININGS.items():
        seconds: dict[str, list[float]] = {router: [] for router in ROUTERS}
        loads = {}
        for _ in range(rounds):
            for router, flags in ROUTERS.items():
                lines = run_turnout(f"{RUN} {settings} {flags}", ["mpirun", "-np", "2"], VOCABULARY)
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


if __name__ == "__main__":
    main()
