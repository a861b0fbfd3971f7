"""Noise on a router's input, as an operator."""

from typing import Any

import torch
from torch import Tensor

from turnout import _core
from turnout.torch._device import place_of
from turnout.torch._handoff import lend_dense, lend_output, lend_seed
from turnout.torch._router import empty_floats


def _jitter(x: Tensor, spread: float, seed: Tensor) -> Tensor:
    out = empty_floats(x)
    rows = lend_dense(x, torch.float32)
    with place_of(x) as place:
        _core.jitter(place, rows, spread, lend_seed(seed), lend_output(out))
    return out


def _save(ctx: Any, inputs: tuple[Tensor, float, Tensor], output: Tensor) -> None:
    _, ctx.spread, seed = inputs
    ctx.save_for_backward(seed)


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return jitter(d_out, ctx.spread, *ctx.saved_tensors), None, None


jitter = torch.library.custom_op(
    "turnout::jitter",
    _jitter,
    mutates_args=(),
    schema="(Tensor x, float spread, Tensor seed) -> Tensor",
)
jitter.register_fake(empty_floats)
jitter.register_autograd(_differentiate, setup_context=_save)
