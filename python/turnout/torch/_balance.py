"""What a router remembers from one step to the next."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from turnout import _core
from turnout.torch._handoff import lend_dense, lend_output

_MOST_PASSES_IN_A_STEP = 2048


class Balance(nn.Module):  # type: ignore[misc]
    """The balancing bias, and the last step's counts. Either may be None."""

    def __init__(
        self, experts: int, bias_rate: float | None, keeps_counts: bool, device: Any
    ) -> None:
        super().__init__()
        self.bias_rate = bias_rate
        bias = torch.zeros(experts, dtype=torch.float32, device=device)
        counts = torch.zeros(experts + 1, dtype=torch.int64, device=device)
        self.register_buffer("bias", None if bias_rate is None else bias)
        self.register_buffer("previous_counts", counts[:-1].clone() if keeps_counts else None)
        # This step's counts so far, and then the number of passes that they are from.
        self.register_buffer("tally", counts if bias_rate or keeps_counts else None, False)

    def reset_parameters(self) -> None:
        for buffer in self.buffers():
            buffer.zero_()

    def count_on_backward(self, out: Tensor, counts: Tensor) -> Tensor:
        """A backward pass runs once for each micro-batch, however often the forward one does."""
        if self.tally is None or not self.training or not out.requires_grad:
            return out
        return _CountOnBackward.apply(out, counts, self.tally)

    def end_step(self) -> None:
        if self.tally is None or self.tally[-1] == 0:
            return
        counts = self.tally[:-1]
        if self.bias_rate:
            lent = lend_dense(counts, torch.int64)
            _core.update_router_bias(lent, self.bias_rate, lend_output(self.bias))
        if self.previous_counts is not None:
            self.previous_counts.copy_(counts)
        self.tally.zero_()

    # In bfloat16 a bias of 7 could not move by 0.001.
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_type(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(keeping_type, recurse)


def _add_counts(tally: Tensor, counts: Tensor) -> None:
    tally[:-1] += counts
    tally[-1] += 1
    if tally[-1] == _MOST_PASSES_IN_A_STEP:
        warnings.warn(
            "MoE.end_step is not being called, so nothing balances the load", stacklevel=1
        )


_count = torch.library.custom_op("turnout::add_counts", _add_counts, mutates_args=["tally"])


class _CountOnBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, out: Tensor, counts: Tensor, tally: Tensor) -> Tensor:
        ctx.counts, ctx.tally = counts, tally  # Other passes change the tally meanwhile.
        return out.clone()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        _count(ctx.tally, ctx.counts)
        return d_out, None, None
