"""What a router remembers from one step to the next."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from turnout import _core
from turnout.torch._device import place_of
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
        counts = torch.zeros(experts, dtype=torch.int64, device=device)
        self.register_buffer("bias", None if bias_rate is None else bias)
        self.register_buffer("previous_counts", counts if keeps_counts else None)
        self.is_counting = bool(bias_rate) or keeps_counts
        # These count the step so far. They are not buffers, which DistributedDataParallel would
        # overwrite.
        self.counts = torch.zeros(experts, dtype=torch.int64, device="cpu")
        self.passes = torch.zeros((), dtype=torch.int64, device="cpu")
        self._follow_buffers()

    def _follow_buffers(self) -> None:
        """The counts are added up where they arise, so that no pass waits for a GPU."""
        buffer = next(self.buffers(), None)
        if buffer is not None and not buffer.is_meta:
            self.counts = self.counts.to(buffer.device)

    def reset_parameters(self) -> None:
        for buffer in self.buffers():
            buffer.zero_()

    def count_on_backward(self, out: Tensor, counts: Tensor) -> Tensor:
        """A backward pass runs once for each micro-batch, however often the forward one does."""
        if not (self.is_counting and self.training and out.requires_grad):
            return out
        return _CountOnBackward.apply(out, counts, self.counts, self.passes)

    def end_step(self, group: Any) -> None:
        if not self.is_counting:
            return
        self._follow_buffers()  # Some wrappers move buffers without the module's knowing.
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(self.counts, group=group)
        if self.bias_rate:
            totals = lend_dense(self.counts, torch.int64)
            with place_of(self.bias) as place:
                _core.update_router_bias(place, totals, self.bias_rate, lend_output(self.bias))
        if self.previous_counts is not None:
            self.previous_counts.copy_(self.counts.where(self.counts.any(), self.previous_counts))
        self.counts.zero_()
        self.passes.zero_()

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        if (bias := self._buffers["bias"]) is not None:  # With `assign`, it has the file's type.
            self._buffers["bias"] = bias.float()
        self._follow_buffers()

    # Buffers keep their types when the module is cast: in bfloat16 a bias of 7 could not move by
    # 0.001.
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_type(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        super()._apply(keeping_type, recurse)
        self._follow_buffers()
        return self


def _add_counts(counts: Tensor, totals: Tensor, passes: Tensor) -> None:
    totals += counts.to(totals.device)
    passes += 1
    if passes.item() == _MOST_PASSES_IN_A_STEP:
        warnings.warn(
            "MoE.end_step is not being called, so nothing balances the load", stacklevel=1
        )


_count = torch.library.custom_op(
    "turnout::add_counts", _add_counts, mutates_args=["totals", "passes"]
)


class _CountOnBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, out: Tensor, counts: Tensor, totals: Tensor, passes: Tensor) -> Tensor:
        # These are not saved tensors, because other passes change `totals` and `passes` meanwhile.
        ctx.counts, ctx.totals, ctx.passes = counts, totals, passes
        return out.clone()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        _count(ctx.counts, ctx.totals, ctx.passes)
        return d_out, None, None, None
