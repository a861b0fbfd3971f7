"""The router as users call it."""

from typing import Literal, NamedTuple, TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from turnout.torch._arguments import (
    as_rows,
    check_floats,
    check_integers,
    check_mask,
    check_shape,
    is_transforming,
)
from turnout.torch._router import route_forward, settings_text


class RouteOptions(TypedDict, total=False):
    """docs/routing.md explains them. None leaves one to the preset."""

    preset: Literal["deepspeed", "tutel", "megatron"] | None
    score: Literal["softmax", "sigmoid"] | None
    normalize: bool | None
    normalize_after_drop: bool | None
    scale: float | None
    groups: int | None
    top_groups: int | None
    group_best: int | None
    capacity_factor: float | None
    eval_capacity_factor: float | None
    min_capacity: int | None
    drop_policy: Literal["choice", "position", "probs", "priority", "random"] | None
    balance_loss: Literal["all_choices", "first_choice", "sequence", "batch"] | None
    noise: Literal["gumbel_first", "gumbel_second", "gaussian"] | None
    noise_scale: float | None
    force: Literal["balance", "collapse"] | None


class Routing(NamedTuple):
    """Floats are float32 and integers int64. The losses carry no coefficient."""

    experts: Tensor  # [..., k], best first; -1 for a dropped route or a padding token
    weights: Tensor  # [..., k]; 0 where there is no route
    aux_loss: Tensor  # 1 at perfect balance
    z_loss: Tensor
    counts: Tensor  # [E]: the routes that asked for each expert, dropped or not
    dropped: Tensor  # How many were dropped


def route(
    logits: Tensor,
    top_k: int,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    previous_counts: Tensor | None = None,
    seed: int | None = None,
    training: bool = True,
    **options: Unpack[RouteOptions],
) -> Routing:
    """Choose each token's experts and their weights.

    Args:
        logits: [..., E]. The axis before the last is the sequence.
        top_k: Experts for each token.
        mask: [...], true for real tokens. Padding takes no capacity and enters no loss or count.
        bias: [E], added to the scores for selection only.
        previous_counts: [E], the last step's counts, for `balance_loss="batch"`.
        seed: For noise and random drops. By default it is drawn from PyTorch's generator.
        training: If false there is no noise, and `eval_capacity_factor` applies.
        options: Those of docs/routing.md, such as `preset`, `score` and `capacity_factor`.
    """
    _check_tensors(logits, mask, bias, previous_counts, options.get("balance_loss") == "batch")
    _check_values(top_k, logits.shape[-1], seed, training, options)
    is_random = options.get("noise") is not None or options.get("drop_policy") == "random"
    if seed is not None:  # torch.tensor would copy from the host, which a graph cannot capture.
        drawn = logits.new_full((), seed, dtype=torch.int64)
    else:
        drawn = new_seed(logits) if is_random and training else None
    rows = as_rows(logits)
    by_sequence = options.get("balance_loss") == "sequence" and logits.dim() > 1
    length = logits.shape[-2] if by_sequence else len(rows)
    weights, losses, chosen, counts, dropped, *_ = route_forward(
        rows,
        settings_text(options),
        top_k,
        training,
        max(length, 1),
        drawn,
        None if mask is None else mask.flatten() != 0,
        None if bias is None else bias.detach(),
        previous_counts,
    )
    shape = (*logits.shape[:-1], top_k)
    return Routing(
        chosen.view(shape), weights.view(shape), losses[0], losses[1], counts, dropped[0]
    )


def new_seed(beside: Tensor) -> Tensor:
    """Draws a seed from PyTorch's generator, which activation checkpointing restores."""
    return torch.randint(2**62, (), device=beside.device)


def _check_tensors(
    logits: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    previous_counts: Tensor | None,
    needs_counts: bool,
) -> None:
    check_floats("logits", logits)
    if logits.dim() == 0:
        raise ValueError("logits is a scalar; it must be [..., experts]")
    if mask is not None:
        check_mask(mask, logits)
    if bias is not None:
        check_floats("bias", bias, logits)
        check_shape("bias", bias, "[experts]", logits.shape[-1:])
    if needs_counts != (previous_counts is not None):
        raise ValueError(
            'previous_counts and balance_loss="batch" go together; give both or neither'
        )
    if previous_counts is not None:
        check_integers("previous_counts", previous_counts, logits)
        check_shape("previous_counts", previous_counts, "[experts]", logits.shape[-1:])


def _check_values(
    top_k: int, experts: int, seed: int | None, training: bool, options: RouteOptions
) -> None:
    if is_transforming():
        raise NotImplementedError("route has neither a forward mode nor rules for torch.func")
    if not isinstance(top_k, int) or isinstance(top_k, bool) or not 1 <= top_k <= experts:
        raise ValueError(f"top_k is {top_k!r}; it must be from 1 to the {experts} experts")
    if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**63):
        raise ValueError(f"seed is {seed!r}; it must be a whole number from 0 to 2**63 - 1")
    if not isinstance(training, bool):
        raise TypeError(f"training must be True or False, not {type(training).__name__}")
    for name in ("jitter", "shared_width", "residual", "bias_rate"):
        if name in options:
            raise TypeError(f"{name} needs more than the logits; it is an option of MoE")
