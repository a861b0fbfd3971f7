"""The grouped GEMM. Its gradients are grouped GEMMs too, to any order."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from turnout import _core
from turnout.torch._arguments import (
    check_floats,
    check_integers,
    check_shape,
    is_transforming,
    under_autocast,
)
from turnout.torch._device import on_gpu, place_of
from turnout.torch._handoff import (
    as_lines,
    is_transposed,
    kernel_dtype,
    lend_offsets,
    lend_operand,
    lend_output,
)


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """Multiply groups of rows by their own matrices, as torch.nn.functional.grouped_mm does.

    `offs` [G] has the end of each group: running totals of their sizes.

        a [M, K], b [G, K, N] -> [M, N]     offs cuts M; rows past the last group are zero
        a [M, K], b [K, N]    -> [G, M, N]  offs cuts K; an empty group gives zeros

    The GEMM is taken in the type of `a`, or in autocast's.
    """
    check_floats("a", a)
    check_floats("b", b, a)
    check_integers("offs", offs, a)
    check_shape("a", a, "[M, K]", (None, None))
    check_shape("offs", offs, "[G]", (None,))
    if b.dim() == 2:
        check_shape("b", b, "[K, N]", (a.shape[1], None))
    else:
        check_shape(
            "b", b, "[G, K, N], with a matrix for each of offs", (len(offs), a.shape[1], None)
        )
    a = under_autocast(a)
    return grouped_gemm(a, b, offs, a.dtype)


def grouped_gemm(a: Tensor, b: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
    """`grouped_mm` without its checks, and with a result of any type."""
    return (_Transformable.apply if is_transforming() else _operator)(a, b, offs, dtype)


def _empty_result(a: Tensor, b: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
    groups = offs.shape if b.dim() == 2 else ()
    return a.new_empty((*groups, a.shape[0], b.shape[-1]), dtype=dtype)


def _multiply(a: Tensor, b: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
    if a.dtype == torch.float64:
        return _multiply_doubles(a, b.double(), offs).to(dtype)
    out = _empty_result(a, b, offs, kernel_dtype(dtype))
    multiply_into(out, a, b, offs)
    return out.to(dtype)


def multiply_into(
    out: Tensor, a: Tensor, b: Tensor, offs: Tensor, accumulate: bool = False
) -> None:
    dtype = kernel_dtype(a.dtype)
    with place_of(a) as place:
        # A GPU takes groups of any size only if they divide the outer axis in memory.
        if on_gpu(a):
            a, b = (as_lines(a), b) if b.dim() == 3 else (as_lines(a.T).T, as_lines(b))
        operands = lend_operand(a, dtype), lend_operand(b, dtype)
        _core.grouped_mm(place, *operands, lend_offsets(offs), lend_output(out), accumulate)


def _multiply_doubles(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """The kernels have no float64. Whoever asks for it, as gradcheck does, needs its digits."""
    _core.check_offsets(lend_offsets(offs.cpu()), a.shape[1 if b.dim() == 2 else 0])
    out = _empty_result(a, b, offs, a.dtype).zero_()
    for group, (start, end) in enumerate(pairwise([0, *offs.tolist()])):
        if b.dim() == 2:
            out[group] = a[:, start:end] @ b[start:end]
        else:
            out[start:end] = a[start:end] @ b[group]
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, offs, _ = inputs
    needs_a, needs_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None, offs)
    ctx.a_dtype, ctx.b_dtype = a.dtype, b.dtype
    ctx.cuts_rows, ctx.b_is_transposed = b.dim() == 3, is_transposed(b)


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    a, b, offs = ctx.saved_tensors
    d_out = d_out.to(ctx.a_dtype)
    d_a = d_b = None
    if b is not None and ctx.cuts_rows:
        d_a = grouped_gemm(d_out, b.mT, offs, ctx.a_dtype)
    elif b is not None:
        d_a = grouped_gemm(b.to(ctx.a_dtype), d_out.mT, offs, ctx.a_dtype).T
    # A gradient that is laid out as its parameter is needs no copy.
    if a is not None and ctx.cuts_rows and ctx.b_is_transposed:
        d_b = grouped_gemm(d_out.T, a, offs, ctx.b_dtype).mT
    elif a is not None:
        d_b = grouped_gemm(a.T, d_out, offs, ctx.b_dtype)
    return d_a, d_b, None, None


_operator = torch.library.custom_op("turnout::grouped_mm", _multiply, mutates_args=())
_operator.register_fake(_empty_result)
_operator.register_autograd(_backward, setup_context=_save)


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True
    backward = staticmethod(_backward)

    @staticmethod
    def forward(a: Tensor, b: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
        return _operator(a, b, offs, dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _save(ctx, inputs, output)
        ctx.save_for_backward(*inputs[:3])
        ctx.save_for_forward(*inputs[:3])
        ctx.dtype = output.dtype

    @staticmethod
    def jvp(ctx: Any, a_tangent: Tensor, b_tangent: Tensor, *_: None) -> Tensor:
        transforms = torch._C._functorch.get_interpreter_stack() or []
        if sum(each.key() == torch._C._functorch.TransformType.Jvp for each in transforms) > 1:
            # PyTorch would not differentiate this method, and the result would be zero.
            raise NotImplementedError(
                "turnout has no forward mode of forward mode; use jacrev for one"
            )
        a, b, offs = ctx.saved_tensors
        return grouped_gemm(a_tangent, b, offs, ctx.dtype) + grouped_gemm(
            a, b_tangent, offs, ctx.dtype
        )
