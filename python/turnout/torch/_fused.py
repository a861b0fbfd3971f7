"""The fused expert layer as a pair of operators, forward and backward."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout import _core
from turnout.torch._composed import composed_experts
from turnout.torch._device import place_of
from turnout.torch._handoff import (
    is_transposed,
    kernel_dtype,
    lend_dense,
    lend_operand,
    lend_output,
    lend_rows,
)
from turnout.torch._layer import FUNCTIONS, Gating, LoRA, Projection, activation_of


class Inputs(NamedTuple):
    x: Tensor
    weights: Tensor
    gate_up: Tensor
    down: Tensor
    gate_up_a: Tensor | None
    gate_up_b: Tensor | None
    down_a: Tensor | None
    down_b: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    chosen: Tensor


class Options(NamedTuple):
    activation: str
    gated: bool
    limit: float
    up_offset: float
    interleaved: bool
    gate_up_scale: float
    down_scale: float


class Saved(NamedTuple):
    preactivations: Tensor  # [at most routes, 2 · width], or [..., width] without a gate
    gate_up_low: Tensor  # [routes, rank]; rank is 0 without an adapter
    down_low: Tensor


_TENSORS = (
    "Tensor x, Tensor weights, Tensor gate_up, Tensor down, Tensor? gate_up_a, Tensor? gate_up_b, "
    "Tensor? down_a, Tensor? down_b, Tensor? gate_up_bias, Tensor? down_bias, Tensor chosen"
)
_LAYER = (
    f"{_TENSORS}, str activation, bool gated, float limit, float up_offset, bool interleaved, "
    "float gate_up_scale, float down_scale"
)
_IN_F32 = ("weights", "gate_up_bias", "down_bias")
_GRADIENTS = ", ".join(["Tensor"] * len(Inputs._fields))
_SAVED = "Tensor preactivations, Tensor gate_up_low, Tensor down_low"


def compose(inputs: Inputs, options: Options) -> Tensor:
    """The same layer from grouped GEMMs, which have float64 and every kind of derivative."""

    def adapter(a: Tensor | None, b: Tensor | None, scale: float) -> LoRA | None:
        return None if a is None or b is None else LoRA(a, b, scale)

    gate_up_lora = adapter(inputs.gate_up_a, inputs.gate_up_b, options.gate_up_scale)
    gating = Gating(options.gated, options.limit, options.up_offset, options.interleaved)
    return composed_experts(
        inputs.x,
        inputs.chosen,
        inputs.weights,
        Projection(inputs.gate_up, gate_up_lora, inputs.gate_up_bias),
        Projection(
            inputs.down, adapter(inputs.down_a, inputs.down_b, options.down_scale), inputs.down_bias
        ),
        activation_of(FUNCTIONS[options.activation], gating),
    )


def _split(arguments: Sequence[Any]) -> tuple[Inputs, Options, Sequence[Any]]:
    """Both operators' arguments begin with the inputs and the options."""
    first, second = len(Inputs._fields), len(Inputs._fields) + len(Options._fields)
    return Inputs(*arguments[:first]), Options(*arguments[first:second]), arguments[second:]


def _lend_layer(inputs: Inputs, saved: Saved) -> dict[str, object]:
    dtype = saved.preactivations.dtype
    matrices = ("gate_up", "down", "gate_up_a", "gate_up_b", "down_a", "down_b")
    return {name: lend_operand(getattr(inputs, name), dtype) for name in matrices} | {
        "x": lend_rows(inputs.x, dtype),
        **{name: lend_dense(getattr(inputs, name), torch.float32) for name in _IN_F32},
        "chosen": lend_dense(inputs.chosen, torch.int64),
        "preactivations": lend_output(saved.preactivations),
        "gate_up_low": lend_output(None if inputs.gate_up_a is None else saved.gate_up_low),
        "down_low": lend_output(None if inputs.down_a is None else saved.down_low),
    }


def _empty_results(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, _, (saved_rows,) = _split(arguments)
    x, routes = inputs.x, inputs.chosen.numel()
    ranks = (0 if a is None else a.shape[1] for a in (inputs.gate_up_a, inputs.down_a))
    shapes = (x.shape, (saved_rows, inputs.gate_up.shape[1]), *((routes, rank) for rank in ranks))
    return tuple(x.new_empty(shape, dtype=kernel_dtype(x.dtype)) for shape in shapes)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, options, _ = _split(arguments)
    out, *saved = _empty_results(*arguments)
    with place_of(inputs.x) as place:
        layer = _lend_layer(inputs, Saved(*saved))
        _core.experts_forward(place, layer, options._asdict(), lend_output(out))
    return out, *saved


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    """Unneeded gradients are empty. A matrix's gradient has its layout, to spare a copy."""
    inputs, _, (*_, needs) = _split(arguments)

    def empty(name: str, is_needed: bool) -> Tensor:
        like = getattr(inputs, name)
        if not is_needed:
            return inputs.x.new_empty(0)
        dtype = torch.float32 if name in _IN_F32 else kernel_dtype(like.dtype)
        if like.dim() == 3 and is_transposed(like):
            return like.new_empty(like.mT.shape, dtype=dtype).mT
        return like.new_empty(like.shape, dtype=dtype)

    return tuple(empty(*each) for each in zip(Inputs._fields, needs, strict=True))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, options, (*saved, d_out, needs) = _split(arguments)
    gradients = _empty_gradients(*arguments)
    wanted = zip(Inputs._fields, gradients, needs, strict=True)
    with place_of(inputs.x) as place:
        _core.experts_backward(
            place,
            _lend_layer(inputs, Saved(*(rows.contiguous() for rows in saved))),
            options._asdict(),
            lend_rows(d_out, saved[0].dtype),
            {name: lend_output(out if is_needed else None) for name, out, is_needed in wanted},
        )
    return gradients


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, ctx.options, _ = _split(inputs)
    ctx.save_for_backward(*tensors, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    count = len(Inputs._fields)
    tensors, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:count])
    inputs = Inputs(*tensors[:count])
    if d_out is None:
        found = [None] * sum(needs)
    elif torch.is_grad_enabled():
        # Each input gets a view of its own, because one may have been computed from another.
        views: list[Any] = [None if t is None else t.view_as(t) for t in inputs]
        out = compose(Inputs(*views), ctx.options).to(d_out.dtype)
        found = torch.autograd.grad(out, list(compress(views, needs)), d_out, create_graph=True)
    else:
        every = fused_backward(*inputs, *ctx.options, *tensors[count:], d_out, needs)
        found = list(compress(every, needs))
    gradients = iter(found)
    return tuple(next(gradients) if is_needed else None for is_needed in ctx.needs_input_grad)


fused_forward = torch.library.custom_op(
    "turnout::experts",
    _forward,
    mutates_args=(),
    schema=f"({_LAYER}, SymInt saved_rows) -> (Tensor, Tensor, Tensor, Tensor)",
)
fused_forward.register_fake(_empty_results)
fused_forward.register_autograd(_differentiate, setup_context=_save)

fused_backward = torch.library.custom_op(
    "turnout::experts_backward",
    _backward,
    mutates_args=(),
    schema=f"({_LAYER}, {_SAVED}, Tensor d_out, bool[] needs) -> ({_GRADIENTS})",
)
fused_backward.register_fake(_empty_gradients)
