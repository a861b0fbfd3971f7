"""Times the layout that the planner chooses, beside the others that two ranks can have.

Three unlike models train on two ranks of one thread, through shared memory and over a slow link.
There is no router loss, so every layout and micro-batch has the same objective. Each layout takes
a few steps. The chosen one and its nearest rivals then take turns, and each keeps its best step,
which a shared machine disturbs least.

It slows a loopback of its own, so it needs iproute2 and the right to make a network namespace.
"""

import argparse
import json
import tempfile
from pathlib import Path

from runs import CONFIG, TCP, run_turnout, slow_loopback, take_own_loopback

SHARED_MEMORY = "mpirun -np 2 --mca pml ob1 --mca btl sm,self"
BASE = CONFIG | {"model_type": "qwen3_moe", "hidden_size": 256, "num_attention_heads": 4}
KEYS = [
    "num_hidden_layers",
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "vocab_size",
]
# Those keys' values, and then the batch and seq_len.
MODELS = {
    "sparse": ((2, 64, 2, 128, 512), 8, 256),
    "long": ((2, 4, 2, 256, 512), 4, 1024),
    "deep": ((8, 8, 4, 64, 4096), 8, 128),
}
RIVALS = 2


def layouts_for(batch: int) -> list[str]:
    """Each mesh with its largest micro-batch, and with smaller ones where they could help."""
    half, quarter = batch // 2, batch // 4
    whole = [
        f"--mesh.data=2 --microbatch={half}",
        f"--mesh.fsdp=2 --microbatch={half}",
        f"--mesh.expert=2 --microbatch={half} --overlap=false --delay_wgrad=true",
        f"--mesh.expert=2 --microbatch={quarter} --overlap=true",
    ]
    staged = "--mesh.stage=2 --pipeline.chunks=1 --microbatch=1 --pipeline.schedule="
    return [
        *(f"{flags} --mesh.context=1" for flags in whole),
        f"--mesh.expert=2 --mesh.context=2 --microbatch={batch} --overlap=false --delay_wgrad=true",
        staged + "1f1b",
        staged + "zero_bubble",
    ]


def compare(name: str, folder: Path, link: str, rounds: int, is_verbose: bool) -> None:
    values, batch, seq_len = MODELS[name]
    config = BASE | dict(zip(KEYS, values, strict=True))
    model = folder / f"{name}.json"
    model.write_text(json.dumps(config))
    settings = f"--batch={batch} --seq_len={seq_len} --threads=1 --router.aux_weight=0 {link}"
    launcher = (TCP if link else SHARED_MEMORY).split()

    def plan(flags: str) -> tuple[frozenset[str], float]:
        [planned] = run_turnout(f"plan --json --ranks=2 {settings} {flags}", model=model)
        return frozenset([*flags.split(), *planned["layouts"][0]["flags"].split()]), planned[
            "step_s"
        ]

    def best_step(flags: frozenset[str], steps: int) -> float:
        words = f"train --steps={steps} {settings} {' '.join(flags)}"
        lines = run_turnout(words, launcher, values[-1], model)
        return min(float(line["step_s"]) for line in lines)

    forecasts = dict(map(plan, ["", *layouts_for(batch)]))
    chosen = next(iter(forecasts))
    seconds = {flags: best_step(flags, 2) for flags in forecasts}
    rivals = sorted(forecasts.keys() - {chosen}, key=seconds.__getitem__)[:RIVALS]
    for _ in range(rounds):
        for flags in (chosen, *(each for each in rivals if seconds[each] < 1.5 * seconds[chosen])):
            seconds[flags] = min(seconds[flags], best_step(flags, 10))

    loss = seconds[chosen] / min(seconds.values()) - 1
    print(f"{name}, {link or 'shared memory'}: the chosen layout is {loss:.1%} behind the best")
    shown = sorted(seconds, key=seconds.__getitem__)
    for flags in shown if is_verbose else [each for each in shown if each in (chosen, rivals[0])]:
        print(
            f"  {'*' if flags == chosen else ' '} {seconds[flags]:.3f} s, "
            f"forecast {forecasts[flags]:.3f} s: {' '.join(sorted(flags))}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--mbit", type=float, default=500, help="what a rank sends a second")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--verbose", action="store_true", help="print every layout")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    take_own_loopback(arguments.inside)
    with tempfile.TemporaryDirectory() as scratch:
        for link in ("", f"--link={arguments.mbit}Mbit"):
            if link:
                slow_loopback(2e6 * arguments.mbit)
            for name in arguments.models:
                compare(name, Path(scratch), link, arguments.rounds, arguments.verbose)


if __name__ == "__main__":
    main()
