"""The parts of an expert layer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Activation = str | Callable[[Tensor], Tensor]  # A name in FUNCTIONS, or any function.


class LoRA(NamedTuple):
    """Adds `scale * b @ a` to each expert's [out, in] matrix, without forming it."""

    a: Tensor  # [experts, rank, in]
    b: Tensor  # [experts, out, rank]
    scale: float = 1.0


class Projection(NamedTuple):
    weight: Tensor  # [experts, out, in]
    lora: LoRA | None = None
    bias: Tensor | None = None  # [experts, out]


# The fused kernel's activations, as PyTorch computes them.
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: torch.relu(x).square(),
}


def activation_of(function: Callable[[Tensor], Tensor], gated: bool) -> Callable[[Tensor], Tensor]:
    def activate(rows: Tensor) -> Tensor:
        width = rows.shape[1] // 2
        return function(rows[:, :width]) * rows[:, width:]

    return activate if gated else function
