"""The expert layer as users call it."""

import math
from collections.abc import Callable
from numbers import Real

import torch
from torch import Tensor

from turnout.torch._arguments import (
    as_rows,
    check_floats,
    check_integers,
    check_shape,
    is_transforming,
    under_autocast,
)
from turnout.torch._composed import composed_experts
from turnout.torch._fused import Inputs, Options, compose, fused_forward
from turnout.torch._layer import FUNCTIONS, Activation, Gating, LoRA, Projection, activation_of


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str = "silu",
    gated: bool = True,
    gate_up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
    save_factor: float = 2.0,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    limit: float = math.inf,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """Send each token through its chosen experts, and add up their weighted outputs.

    Args:
        x: [..., H]. The GEMMs are taken in its type, or in autocast's.
        chosen: [..., k] integers: an expert, or -1 or E for no route.
        weights: [..., k], the weight of each route.
        gate_up: [E, 2I, H], gate first; or [E, I, H] if not `gated`.
        down: [E, H, I].
        activation: "silu", "gelu", "gelu_tanh", "quick_gelu" or "relu2" (squared ReLU).
        gated: Whether an expert computes activation(gate) * up, or activation(up).
        gate_up_lora, down_lora: Low-rank adapters.
        save_factor: Pre-activations are kept for this multiple of the routes. Below 1 the backward
            pass recomputes the rest, to the same bits.
        gate_up_bias, down_bias: [E, 2I] (or [E, I]) and [E, H].
        limit, up_offset: As in gpt-oss, a gated expert computes
            activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset).
        interleaved: Whether gate and up alternate in `gate_up`, its bias and its adapter.
    """
    check_expert_options(activation, gated, save_factor)
    _check_routes(x, chosen, weights)
    _check_matrices(x, gate_up, down, gated)
    gating = _checked_gating(gated, limit, up_offset, interleaved)
    _check_bias("gate_up_bias", gate_up_bias, gate_up)
    _check_bias("down_bias", down_bias, down)
    gate_up_a, gate_up_b, gate_up_scale = _checked_lora("gate_up_lora", gate_up_lora, gate_up)
    down_a, down_b, down_scale = _checked_lora("down_lora", down_lora, down)

    rows, chosen, weights = (as_rows(t) for t in (under_autocast(x), chosen, weights))
    adapters = gate_up_a, gate_up_b, down_a, down_b
    inputs = Inputs(rows, weights, gate_up, down, *adapters, gate_up_bias, down_bias, chosen)
    options = Options(activation, *gating, gate_up_scale, down_scale)
    if x.dtype == torch.float64 or is_transforming():
        return compose(inputs, options).view(x.shape)
    saved_rows = chosen.numel() if save_factor >= 1 else math.floor(save_factor * chosen.numel())
    if not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)):
        saved_rows = 0
    out = fused_forward(*inputs, *options, saved_rows)[0].to(rows.dtype)
    return out if x.dim() == 2 else out.view(x.shape)


def through_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Projection,
    down: Projection,
    activation: Activation,
    gating: Gating,
    *,
    save_factor: float = 2.0,
    normalize: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """Any expert layer: fused if the kernel covers it, and else composed from grouped GEMMs."""
    if isinstance(activation, str) and normalize is None:
        return experts(
            x,
            chosen,
            weights,
            gate_up.weight,
            down.weight,
            activation=activation,
            gate_up_bias=gate_up.bias,
            down_bias=down.bias,
            gate_up_lora=gate_up.lora,
            down_lora=down.lora,
            save_factor=save_factor,
            **gating._asdict(),
        )
    _check_routes(x, chosen, weights)
    check_shape("x", x, "[..., hidden]", (*x.shape[:-1], gate_up.weight.shape[2]))
    function = FUNCTIONS[activation] if isinstance(activation, str) else activation
    rows, chosen, weights = (as_rows(t) for t in (under_autocast(x), chosen, weights))
    activate = activation_of(function, gating)
    return composed_experts(rows, chosen, weights, gate_up, down, activate, normalize).view(x.shape)


def check_expert_options(activation: str, gated: bool, save_factor: float) -> None:
    if not isinstance(activation, str) or activation not in FUNCTIONS:
        raise ValueError(f"activation is {activation!r}; it must be one of {', '.join(FUNCTIONS)}")
    if not isinstance(gated, bool):
        raise TypeError(f"gated must be True or False, not {type(gated).__name__}")
    if not isinstance(save_factor, (int, float)) or not save_factor >= 0:
        raise ValueError(f"save_factor is {save_factor!r}; it must be a number, 0 or more")


def _check_routes(x: Tensor, chosen: Tensor, weights: Tensor) -> None:
    check_floats("x", x)
    check_integers("chosen", chosen, x)
    check_floats("weights", weights, x)
    if x.dim() == 0:
        raise ValueError("x is a scalar; it must be [..., hidden]")
    check_shape("chosen", chosen, "[..., k], with a row for each of x", (*x.shape[:-1], None))
    check_shape("weights", weights, "as chosen is", chosen.shape)


def _check_matrices(x: Tensor, gate_up: Tensor, down: Tensor, gated: bool) -> None:
    check_floats("gate_up", gate_up, x)
    check_floats("down", down, x)
    check_shape("down", down, "[experts, hidden, width]", (None, x.shape[-1], None))
    count, hidden, width = down.shape
    if gated:
        check_shape("gate_up", gate_up, "[experts, 2 * width, hidden]", (count, 2 * width, hidden))
    else:
        check_shape("gate_up", gate_up, "[experts, width, hidden]", (count, width, hidden))


def _checked_gating(gated: bool, limit: float, up_offset: float, interleaved: bool) -> Gating:
    if not isinstance(limit, (int, float)) or not limit > 0:
        raise ValueError(f"limit is {limit!r}; it must be a positive number")
    if not isinstance(up_offset, (int, float)) or not -math.inf < up_offset < math.inf:
        raise ValueError(f"up_offset is {up_offset!r}; it must be a finite number")
    if not isinstance(interleaved, bool):
        raise TypeError(f"interleaved must be True or False, not {type(interleaved).__name__}")
    if not gated and (limit < math.inf or up_offset != 0 or interleaved):
        raise ValueError("limit, up_offset and interleaved are only for gated experts")
    return Gating(gated, float(limit), float(up_offset), interleaved)


def _check_bias(name: str, bias: Tensor | None, matrices: Tensor) -> None:
    if bias is not None:
        check_floats(name, bias, matrices)
        check_shape(name, bias, "[experts, out]", matrices.shape[:2])


def _checked_lora(
    name: str, lora: LoRA | None, base: Tensor
) -> tuple[Tensor | None, Tensor | None, float]:
    if lora is None:
        return None, None, 1.0
    if not isinstance(lora, LoRA) or not isinstance(lora.scale, Real):
        raise TypeError(f"{name} must be a turnout.torch.LoRA of two tensors and a number")
    count, outputs, inputs = base.shape
    check_floats(f"{name}.a", lora.a, base)
    check_floats(f"{name}.b", lora.b, base)
    check_shape(f"{name}.a", lora.a, "[experts, rank, in]", (count, None, inputs))
    check_shape(f"{name}.b", lora.b, "[experts, out, rank]", (count, outputs, lora.a.shape[1]))
    return lora.a, lora.b, float(lora.scale)
