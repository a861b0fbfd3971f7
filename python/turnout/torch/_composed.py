"""The expert layer from grouped GEMMs, for whatever the fused kernel does not cover."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from turnout import _core
from turnout.torch._arguments import is_transforming
from turnout.torch._device import on_gpu, pick_rows, place_of
from turnout.torch._grouped_mm import grouped_gemm
from turnout.torch._handoff import lend_dense, lend_output
from turnout.torch._layer import Projection


def composed_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Projection,
    down: Projection,
    activate: Callable[[Tensor], Tensor],
    normalize: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """`normalize` takes the experts' outputs, before they are weighted, and each one's expert."""
    tokens, top_k = chosen.shape
    order, offs = _sort_routes(chosen, len(gate_up.weight))
    rows = pick_rows(x, order // max(top_k, 1))
    scales = weights.reshape(-1, 1).index_select(0, order)
    ones = torch.ones_like(scales)
    rows = _project(rows, gate_up, offs, ones)
    if normalize is None:
        # Weighting before the second GEMM spares saving its result for the weights' gradient.
        rows = _project(_recomputed(activate, rows, scales), down, offs, scales)
    else:
        ids = chosen.flatten().index_select(0, order).long()
        valid_ids = ids.clamp(0, len(offs) - 1)
        rows = normalize(_project(_recomputed(activate, rows, ones), down, offs, ones), valid_ids)
        rows = rows * scales.where((ids == valid_ids).unsqueeze(1), 0)
    by_route = rows.index_select(0, order.argsort())
    return by_route.view(tokens, top_k, rows.shape[1]).sum(1).to(x.dtype)


def _recomputed(activate: Callable[[Tensor], Tensor], rows: Tensor, scales: Tensor) -> Tensor:
    """The scaled activations, checkpointed: `activate` would save several times its input."""

    def scaled(inner: Tensor, factors: Tensor) -> Tensor:
        return (activate(inner) * factors).to(inner.dtype)

    if is_transforming() or not torch.is_grad_enabled() or _is_captured(rows):
        return scaled(rows, scales)
    return checkpoint(scaled, rows, scales, use_reentrant=False)


def _is_captured(rows: Tensor) -> bool:
    """A checkpoint reads the generator's state, which a graph's capture may not allow."""
    is_eager = rows.is_cuda and not torch.compiler.is_compiling()
    return bool(is_eager and torch.cuda.is_current_stream_capturing())


def _project(rows: Tensor, projection: Projection, offs: Tensor, bias_scales: Tensor) -> Tensor:
    def times(left: Tensor, right: Tensor) -> Tensor:
        return grouped_gemm(left, right, offs, rows.dtype)

    weight, lora, bias = projection
    out = times(rows, weight.mT)
    if lora is not None:
        out = out + times(times(rows, lora.a.mT) * lora.scale, lora.b.mT)
    if bias is not None:  # The bias is a GEMM with K = 1, so that its gradient is summed in f32.
        left, right = bias_scales.to(rows.dtype), bias.unsqueeze(1)
        if on_gpu(rows):  # Tensor cores take widths that are multiples of 8.
            left, right = functional.pad(left, (0, 7)), functional.pad(right, (0, 0, 0, 7))
        out = out + times(left, right)
    return out


def _empty_order(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    order = chosen.new_empty(chosen.numel(), dtype=torch.int64)
    return order, order.new_empty(experts)


def _sort(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The permutation that sorts routes by expert, unrouted ones last, and each expert's end."""
    order, offsets = _empty_order(chosen, experts + 1)
    with place_of(chosen) as place:
        ids = lend_dense(chosen, torch.int64)
        _core.sort_routes(place, ids, lend_output(order), lend_output(offsets))
    return order, offsets[1:].clone()


_sort_routes = torch.library.custom_op("turnout::sort_routes", _sort, mutates_args=())
_sort_routes.register_fake(_empty_order)
