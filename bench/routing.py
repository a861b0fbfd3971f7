"""Times routing and sorting the routes, beside the expert layer that they feed.

The layer is in bf16, with 16,384 tokens, hidden 1,024, width 512 and the top 8 of 128 experts. Each
router is timed forward and backward, as the median of seven runs, and again at ten times the
tokens. The router's own projection is left out; it is 1% of the layer's FLOPs.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from turnout.torch import experts, route

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K = 16384, 1024, 512, 128, 8
GATES: dict[str, dict[str, Any]] = {
    "softmax": {},
    "sigmoid, groups, bias": {
        "score": "sigmoid",
        "groups": 8,
        "top_groups": 4,
        "bias": torch.linspace(-0.05, 0.05, EXPERTS),
        "balance_loss": "sequence",
    },
    "capacity, by probability": {"capacity_factor": 1.0, "drop_policy": "probs"},
    "Gaussian noise": {"noise": "gaussian"},
}


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def skewed_logits(tokens: int) -> Tensor:
    return (torch.randn(tokens // 2048, 2048, EXPERTS) + torch.randn(EXPERTS) / 2).requires_grad_()


def route_and_sort(logits: Tensor, options: dict[str, Any]) -> None:
    """Forward and backward. The expert layer sorts the routes in each of its passes."""
    routing = route(logits, TOP_K, **options)
    for _ in range(2):
        torch.ops.turnout.sort_routes(routing.experts.flatten(0, 1), EXPERTS)
    torch.autograd.grad(routing.weights.sum() + routing.aux_loss + routing.z_loss, logits)


def layer_seconds() -> float:
    chosen, weights, *_ = route(skewed_logits(TOKENS).detach().flatten(0, 1), TOP_K)
    shapes = (TOKENS, HIDDEN), (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    x, gate_up, down = (torch.empty(s, dtype=torch.bfloat16).uniform_(-0.1, 0.1) for s in shapes)
    inputs = [tensor.requires_grad_() for tensor in (x, weights, gate_up, down)]
    return median_seconds(
        lambda: torch.autograd.grad(experts(x, chosen, weights, gate_up, down), inputs, x), 3
    )


def main() -> None:
    torch.manual_seed(0)
    layer = layer_seconds()
    print(f"{'the expert layer':26} {1e3 * layer:8.1f} ms at {TOKENS} tokens")
    for name, options in GATES.items():
        once, thrice, tenfold = (
            median_seconds(partial(route_and_sort, skewed_logits(times * TOKENS), options), 7)
            for times in (1, 3, 10)
        )
        print(
            f"{name:26} {1e3 * once:8.1f} ms, {once / layer:.2%} of the layer; "
            f"{thrice / once:.1f}x at 3 times the tokens, and {tenfold / once:.1f}x at 10"
        )


if __name__ == "__main__":
    main()
