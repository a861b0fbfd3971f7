"""Giving a process its experts: new ones, or those in a model's or an optimiser's saved state."""

import functools
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.optim import Optimizer

from turnout.torch._expert_parallel import ExpertParallel
from turnout.torch._shard_file import experts_in
from turnout.torch._sharded import ShardedExperts


def new_sharded(own: Tensor, parallel: ExpertParallel) -> Tensor:
    _shard_loaded_optimizer_state()
    return ShardedExperts.of(own, parallel)


def as_sharded(
    name: str, saved: Tensor, parallel: ExpertParallel, held: range | None = None
) -> Tensor:
    """`held` is the experts that `saved` has, if it does not say so itself."""
    if isinstance(saved, DTensor):
        if saved.placements == (Shard(0),) and len(saved) == parallel.total:
            mesh = saved.device_mesh
            run = -(-parallel.total // mesh.size())
            first = mesh.get_coordinate()[0] * run
            saved, held = saved.detach().to_local(), range(first, min(first + run, parallel.total))
        else:
            saved, held = saved.full_tensor(), None
    held = experts_in(saved) or held or range(parallel.total)
    if len(saved) != len(held) or held not in (parallel.own, range(parallel.total)):
        raise RuntimeError(
            f"{name} is not this process's experts, {parallel.own}, or all {parallel.total}; load "
            "each process's file on the rank that saved it, or use torch.distributed.checkpoint"
        )
    if held != parallel.own:
        saved = saved[parallel.own.start : parallel.own.stop].clone()
    return ShardedExperts.of(saved.detach(), parallel)


@functools.cache
def _shard_loaded_optimizer_state() -> None:
    """An optimiser keeps loaded tensors as they come, and has no hook that a layer could reach.

    Left ordinary, the experts' moments would pass for copies, and a checkpoint would keep only one
    process's. Optimisers with no sharded experts load as before.
    """
    usual = Optimizer.load_state_dict

    @functools.wraps(usual)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        if not any(isinstance(p, ShardedExperts) for g in self.param_groups for p in g["params"]):
            usual(self, state_dict)
            return
        with self.register_load_state_dict_pre_hook(_with_sharded_state):
            usual(self, state_dict)

    Optimizer.load_state_dict = load_state_dict


def _with_sharded_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    state = dict(saved["state"])
    # Lengths that differ are for the optimiser to report.
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, key in zip(group["params"], saved_group["params"], strict=False):
            if isinstance(parameter, ShardedExperts) and key in state:
                state[key] = {
                    name: _sharded_like(parameter, f"{name} of parameter {key}", value)
                    for name, value in state[key].items()
                }
    return {**saved, "state": state}


def _sharded_like(parameter: ShardedExperts, name: str, value: Any) -> Any:
    if not isinstance(value, Tensor) or value.dim() != parameter.dim():
        return value
    parallel = parameter.parallel
    if len(value) == 1 < len(parallel.own) and experts_in(value) is None:
        return value  # A statistic over all the experts, such as Adafactor's for a bias's columns.
    # A file from a layer with ordinary parameters does not say which experts its moments belong to.
    return as_sharded(name, value, parallel, parallel.own if len(value) < parallel.total else None)
