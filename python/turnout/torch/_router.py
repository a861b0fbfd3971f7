"""The router as a pair of operators, forward and backward."""

import atexit
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from turnout import _core
from turnout.torch._device import on_gpu, place_of
from turnout.torch._handoff import lend_dense, lend_output, lend_seed

_OPTIONS = "str settings, SymInt top_k, bool training, SymInt length, Tensor? seed"

# A router holds only its options. They are cached, since parsing takes a third of a small call.
_router_of = functools.lru_cache(maxsize=256)(_core.Router)
atexit.register(_router_of.cache_clear)  # Otherwise nanobind reports them as leaked.


def settings_text(options: Mapping[str, object]) -> str:
    """The options that are set, as the engine reads them. It alone knows what they mean."""
    return "\n".join(
        f"{name}={_text(value)}" for name, value in options.items() if value is not None
    )


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, (int, float)) and torch.compiler.is_compiling():
        # Each value compiles its own graph.
        value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return f"{value}"


def checked_router(
    settings: str, experts: int, top_k: int, has_bias: bool, training: bool
) -> _core.Router:
    router = _router_of(settings, experts, top_k, has_bias, training)
    if router.has_constant_weights and training:
        warnings.warn(
            "with a top_k of 1 and normalize, every route weight is the same, so only the "
            "auxiliary losses train the router",
            stacklevel=1,
        )
    return router


def _empty_results(
    logits: Tensor, settings: str, top_k: int, training: bool, length: int, *_: Tensor | None
) -> tuple[Tensor, ...]:
    """weights, losses, chosen, counts, dropped; then selected and aux_gradient, for backward."""
    tokens, experts = logits.shape
    parts = torch.sym_max((tokens + length - 1) // length, 1)

    def empty(dtype: torch.dtype, *shape: int) -> Tensor:
        return logits.new_empty(shape, dtype=dtype)

    return (
        empty(torch.float32, tokens, top_k),
        empty(torch.float32, 2),
        empty(torch.int64, tokens, top_k),
        empty(torch.int64, experts),
        empty(torch.int64, 1),
        empty(torch.int64, tokens, top_k),
        empty(torch.float32, parts, experts),
    )


def _forward(
    logits: Tensor,
    settings: str,
    top_k: int,
    training: bool,
    length: int,
    seed: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    previous_counts: Tensor | None,
) -> tuple[Tensor, ...]:
    router = checked_router(settings, logits.shape[1], top_k, bias is not None, training)
    results = _empty_results(logits, settings, top_k, training, length)
    names = ("weights", "losses", "chosen", "counts", "dropped", "selected", "aux_gradient")
    tensors = {name: lend_output(result) for name, result in zip(names, results, strict=True)}
    for name, tensor, dtype in [
        ("logits", logits, torch.float32),
        ("mask", mask, torch.int64),
        ("bias", bias, torch.float32),
        ("previous_counts", previous_counts, torch.int64),
    ]:
        if tensor is not None:
            tensors[name] = lend_dense(tensor, dtype)
    with place_of(logits) as place:
        router.forward(place, tensors | {"seed": lend_seed(seed)}, length)
    _, _, _, counts, dropped, *_ = results
    if not on_gpu(logits) and 0 < dropped == counts.sum():  # On a GPU this test would synchronise.
        warnings.warn(
            "every route was dropped; raise capacity_factor or min_capacity", stacklevel=1
        )
    return results


def empty_floats(like: Tensor, *_: object) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.float32)


def _backward(
    logits: Tensor,
    settings: str,
    top_k: int,
    training: bool,
    length: int,
    seed: Tensor | None,
    chosen: Tensor,
    selected: Tensor,
    aux_gradient: Tensor,
    d_weights: Tensor,
    d_losses: Tensor,
) -> Tensor:
    d_logits = empty_floats(logits)
    tensors = {
        "logits": lend_dense(logits, torch.float32),
        "chosen": lend_dense(chosen, torch.int64),
        "selected": lend_dense(selected, torch.int64),
        "aux_gradient": lend_dense(aux_gradient, torch.float32),
        "d_weights": lend_dense(d_weights, torch.float32),
        "d_losses": lend_dense(d_losses, torch.float32),
        "seed": lend_seed(seed),
        "d_logits": lend_output(d_logits),
    }
    router = _router_of(settings, logits.shape[1], top_k, False, training)
    with place_of(logits) as place:
        router.backward(place, tensors, length)
    return d_logits


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    logits, *ctx.options, seed = inputs[:6]
    _, _, chosen, *_, selected, aux_gradient = output
    ctx.save_for_backward(logits, seed, chosen, selected, aux_gradient)
    ctx.mark_non_differentiable(aux_gradient)


def _differentiate(
    ctx: Any, d_weights: Tensor, d_losses: Tensor, *_: Tensor
) -> tuple[Tensor | None, ...]:
    logits, *saved = ctx.saved_tensors
    d_logits = _route_backward(logits, *ctx.options, *saved, d_weights, d_losses)
    return d_logits, *[None] * (len(ctx.needs_input_grad) - 1)


route_forward = torch.library.custom_op(
    "turnout::route",
    _forward,
    mutates_args=(),
    schema=f"(Tensor logits, {_OPTIONS}, Tensor? mask, Tensor? bias, Tensor? previous_counts)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
route_forward.register_fake(_empty_results)
route_forward.register_autograd(_differentiate, setup_context=_save)

_route_backward = torch.library.custom_op(
    "turnout::route_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor logits, {_OPTIONS}, Tensor chosen, Tensor selected, Tensor aux_gradient,"
    " Tensor d_weights, Tensor d_losses) -> Tensor",
)
_route_backward.register_fake(empty_floats)
