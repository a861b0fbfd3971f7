"""One long sequence on one rank, and split over two: activation memory, and time.

Each rank has one thread. Activation memory is the peak resident set less that of the same layout
on a sequence of 64 tokens, so it includes the kernels' workspace and the buffers for transfers.
"""

import argparse

from runs import run_turnout, step_seconds


def measure(tokens: int, ranks: int) -> tuple[int, float]:
    lines = run_turnout(
        f"train --seq_len={tokens} --batch=1 --steps=2 --threads=1 --max_loss_rise=inf "
        f"--remat.layers=false --mesh.context={ranks} --mesh.data={ranks}",
        ["mpirun", "-np", str(ranks)] if ranks > 1 else [],
    )
    return lines[-1]["peak_rss_bytes"], step_seconds(lines, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    results = []
    for ranks in (1, args.ranks):
        peak, seconds = measure(args.tokens, ranks)
        results.append((peak - measure(64, ranks)[0], seconds))
        print(f"mesh.context={ranks}: {results[-1][0] / 2**20:.0f} MiB a rank, {seconds:.1f} s")
    (whole, alone), (split, together) = results
    print(f"{split / whole:.2f}x the activation memory, at {alone / together:.2f}x the speed")


if __name__ == "__main__":
    main()
