"""The parts of an expert layer."""

import math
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


class Gating(NamedTuple):
    """An expert computes function(min(gate, limit)) * (clamp(up, ±limit) + up_offset)."""

    gated: bool = True  # If not, it computes function(up), and the rest does not apply.
    limit: float = math.inf
    up_offset: float = 0.0
    interleaved: bool = False  # The rows of gate and up alternate; otherwise the gate's come first.


# The fused kernel's activations, as PyTorch computes them.
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: torch.relu(x).square(),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def activation_of(
    function: Callable[[Tensor], Tensor], gating: Gating
) -> Callable[[Tensor], Tensor]:
    gated, limit, up_offset, interleaved = gating

    def activate(rows: Tensor) -> Tensor:
        width = rows.shape[1] // 2
        gate, up = (
            (rows[:, ::2], rows[:, 1::2]) if interleaved else (rows[:, :width], rows[:, width:])
        )
        if limit < math.inf:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return function(gate) * (up + up_offset if up_offset else up)

    return activate if gated else function
