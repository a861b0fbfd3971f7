"""The grouped products beside PyTorch's, on a GPU or on the CPU.

The shapes are FBGEMM's. The peers are PyTorch's `grouped_mm`, a product for each group, and one
dense product.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from turnout.torch import grouped_mm

# [N, K] of the weights, for which FBGEMM tunes its kernels.
SHAPES = [
    *("2560x1280", "2560x5120", "5120x1280", "5120x5120", "3072x1536", "3072x6144"),
    *("6144x1536", "6144x6144", "5120x1024", "2048x5120", "512x512", "1024x512"),
]
ROW_MULTIPLE = 16  # Some of PyTorch's versions need it.


def random_ends(total: int, groups: int) -> list[int]:
    """No group is empty, because some of PyTorch's versions hang on that."""
    shares = torch.rand(groups).cumsum(0)
    steps = (shares / shares[-1] * (total // ROW_MULTIPLE - groups)).round().long()
    return [(int(each) + least) * ROW_MULTIPLE for least, each in enumerate(steps, 1)]


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """The median of five rounds. On a GPU they replay a graph, so that Python is not timed."""
    calls, wait = (10, torch.cuda.synchronize) if device.type == "cuda" else (1, lambda: None)
    work()
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                work()
        work = graph.replay
        work()
    rounds = []
    for _ in range(5):
        wait()
        start = time.perf_counter()
        work()
        wait()
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds)


def contenders(a: Tensor, b: Tensor, ends: list[int]) -> dict[str, Callable[[], object]]:
    offs = torch.tensor(ends, dtype=torch.int32, device=a.device)
    parts = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
    cuts_rows = b.dim() == 3
    pairs = [(a[p], b[i]) if cuts_rows else (a[:, p], b[p]) for i, p in enumerate(parts)]
    return {
        "turnout": lambda: grouped_mm(a, b, offs),
        "grouped_mm": lambda: torch._grouped_mm(a, b, offs),
        "each group": lambda: [left @ right for left, right in pairs],
        "dense": lambda: a @ (b[0] if cuts_rows else b),
    }


def compare(label: str, a: Tensor, b: Tensor, ends: list[int]) -> None:
    operations = 2 * a.numel() * b.shape[-1]
    rates = {}
    for name, work in contenders(a, b, ends).items():
        # On other GPUs PyTorch's is missing, or is a loop that waits and so cannot be captured.
        is_missing = a.is_cuda and torch.cuda.get_device_capability(a.device)[0] not in (9, 10)
        is_timed = name != "grouped_mm" or not is_missing
        rates[name] = operations / seconds(work, a.device) / 1e9 if is_timed else float("nan")
    ratios = (rates["turnout"] / rates[name] for name in ("grouped_mm", "dense"))
    cells = [*(f"{rate:12.0f}" for rate in rates.values()), *(f"{each:12.2f}" for each in ratios)]
    print(f"{label:36}{''.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", help="by default bfloat16 on a GPU, and float32 on the CPU")
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="NxK")
    parser.add_argument("--groups", type=int, default=16)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--total-M", type=int, help="rows to share out: forward and input gradient")
    mode.add_argument("--total-K", type=int, help="depth to share out: the weight gradient")
    options = parser.parse_args()
    device = torch.device(options.device)
    total = options.total_M or options.total_K or (16384 if device.type == "cuda" else 1024)
    if total < ROW_MULTIPLE * options.groups or total % ROW_MULTIPLE:
        parser.error(
            f"the total must be a multiple of {ROW_MULTIPLE}, and that many for each group"
        )
    dtype = getattr(torch, options.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
    torch.manual_seed(0)
    print(f"{total} rows in {options.groups} random groups, {dtype} on {device}, in GFLOP/s")
    heads = ("turnout", "grouped_mm", "each group", "dense", "/grouped_mm", "/dense")
    print(" " * 36 + "".join(f"{head:>12}" for head in heads))
    for shape in options.shapes:
        n, k = (int(each) for each in shape.split("x"))
        ends = random_ends(total, options.groups)
        x, d_out, weights = (
            torch.randn(size, device=device, dtype=dtype)
            for size in ((total, k), (total, n), (options.groups, n, k))
        )
        if not options.total_K:
            compare(f"{shape} forward", x, weights.mT, ends)
            compare(f"{shape} input gradient", d_out, weights, ends)
        if not options.total_M:
            compare(f"{shape} weight gradient", d_out.T, x, ends)


if __name__ == "__main__":
    main()
