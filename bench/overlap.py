"""Times two ranks on a slow link, with and without overlap, beside the simulator's forecast.

Two expert-parallel ranks of one thread train the model of runs.py, with a vocabulary of 512. The
link is fitted to the machine, so that transfers take `--link-share` of the time to compute.

It slows a loopback of its own, so it needs iproute2 and the right to make a network namespace.
"""

import argparse
import sys
from typing import Any

from runs import TCP, run_turnout, slow_loopback, step_seconds, take_own_loopback

VOCABULARY = 512
VARIANTS = ["--overlap=false", "--overlap=false --delay_wgrad", "--overlap=true"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--link-share", type=float, default=0.8, help="of the time to compute")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    take_own_loopback(arguments.inside)
    settings = f"--steps={arguments.steps} --seq_len={arguments.seq_len} --batch=32 --microbatch=2"
    settings += " --mesh.expert=2 --mesh.context=1 --threads=1"

    def train(flags: str) -> list[dict[str, Any]]:
        return run_turnout(f"train {settings} {flags}", TCP.split(), VOCABULARY)

    def plan(flags: str) -> dict[str, Any]:
        return run_turnout(f"plan --json {settings} {flags}", (), VOCABULARY)[0]

    # The forecast gets only the processor's speed from this run.
    unhindered = train(VARIANTS[0])
    free = step_seconds(unhindered, 1)
    gflops = plan(f"{VARIANTS[0]} --gflops=1 --link=100Gbit")["stages"][0]["compute_s"] / free
    bits = 8 * sum(unhindered[-1]["rank_bytes_sent"]) / (arguments.link_share * free)
    print(f"{'a free link':30} {free:6.2f} s; slowing it to {bits / 1e6:.1f} Mbit/s for both ranks")
    slow_loopback(bits)

    serial = 0.0
    for flags in VARIANTS:
        lines = train(flags)
        if [line["loss"] for line in lines] != [line["loss"] for line in unhindered]:
            sys.exit(f"{flags} changes the losses")
        seconds = step_seconds(lines, 1)
        serial = serial or seconds
        forecast = plan(f"{flags} --gflops={gflops} --link={bits / 2e3}kbit")["step_s"]
        print(
            f"{flags:30} {seconds:6.2f} s {serial / seconds:5.2f}x; "
            f"forecast {forecast:6.2f} s ({forecast / seconds - 1:+.0%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
