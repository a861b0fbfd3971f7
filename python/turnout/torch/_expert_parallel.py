"""Expert parallelism: experts that are sharded over a process group."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from turnout.torch._arguments import as_rows, under_autocast
from turnout.torch._device import add_rows, pick_rows


class ExpertParallel:
    """Each process has a consecutive range of the experts, and tokens reach them by all-to-all."""

    def __init__(self, experts: int, group: Any) -> None:
        if not isinstance(group, distributed.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that this process is in, not {group!r}")
        self.group, self.ranks, self.total = group, group.size(), experts
        self.per_rank = -(-experts // self.ranks)
        if self.per_rank * (self.ranks - 1) >= experts:
            raise ValueError(
                f"{experts} experts in runs of {self.per_rank} leave some of the group's "
                f"{self.ranks} processes with none; use a group whose size divides {experts}"
            )
        first = group.rank() * self.per_rank
        self.own = range(first, min(first + self.per_rank, experts))
        self.store = distributed.distributed_c10d._get_process_group_store(group)
        self._meshes: dict[str, Any] = {}

    def mesh(self, device: torch.device) -> Any:
        """A DTensor's mesh has a type of device, and a layer may be moved to another."""
        kind = device.type
        if kind == "meta":
            kind = "cuda" if "nccl" in distributed.get_backend(self.group) else "cpu"
        if kind not in self._meshes:
            self._meshes[kind] = distributed.DeviceMesh.from_group(self.group, kind)
        return self._meshes[kind]

    def __deepcopy__(self, _memo: object) -> "ExpertParallel":
        return self  # A copy of a model shares the process group.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def through(
        self, own_experts: Callable[..., Tensor], x: Tensor, chosen: Tensor, weights: Tensor
    ) -> Tensor:
        """Dispatch, the local experts, and combine.

        A token goes to a process once, and returns as the weighted sum of its experts there.
        """
        rows, chosen, weights = (as_rows(t) for t in (under_autocast(x), chosen, weights))
        # Row 0 takes the routes that go nowhere.
        visits = chosen.new_zeros(self.ranks + 1, len(rows), dtype=torch.bool)
        visits = visits.scatter_(0, chosen.T // self.per_rank + 1, True)[1:]
        tokens, sending = visits.nonzero()[:, 1], visits.sum(1)
        arriving = torch.empty_like(sending)
        distributed.all_to_all_single(arriving, sending, group=self.group)
        sizes = sending.tolist(), arriving.tolist()

        local = _all_to_all(chosen[tokens], self.group, *sizes) - self.own.start
        local = local.where((local >= 0) & (local < len(self.own)), -1)
        packed = (pick_rows(each, tokens) for each in (rows, weights))
        arrived, arrived_weights = _AllToAll.apply(self.group, *sizes, *packed)
        out = own_experts(arrived, local, arrived_weights)
        [returned] = _AllToAll.apply(self.group, *reversed(sizes), out)
        wide = torch.promote_types(out.dtype, torch.float32)
        total = add_rows(rows.new_zeros(rows.shape, dtype=wide), tokens, returned.to(wide))
        return total.to(out.dtype).view(x.shape)


def _all_to_all(rows: Tensor, group: Any, sending: list[int], arriving: list[int]) -> Tensor:
    arrived = rows.new_empty(sum(arriving), rows.shape[1])
    distributed.all_to_all_single(arrived, rows.contiguous(), arriving, sending, group=group)
    return arrived


class _AllToAll(torch.autograd.Function):  # type: ignore[misc]
    """A differentiable all-to-all.

    It is one node for all the tensors, so that every process sends their gradients in one order.
    """

    @staticmethod
    def forward(
        ctx: Any, group: Any, sending: list[int], arriving: list[int], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.reversed_exchange = group, arriving, sending
        return tuple(_all_to_all(rows, group, sending, arriving) for rows in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_AllToAll.apply(*ctx.reversed_exchange, *gradients)
