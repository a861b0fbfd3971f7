"""A module that holds some experts' matrices."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from turnout.torch._expert_parallel import ExpertParallel
from turnout.torch._experts import through_experts
from turnout.torch._layer import Activation, Gating, Projection
from turnout.torch._shard_file import experts_in

_OWN_KEY = "own_experts"  # Some files of one process's experts say here which they are.


class ExpertStack(nn.Module):  # type: ignore[misc]
    """Its parameters have transformers' names and layouts."""

    def __init__(
        self,
        sizes: tuple[int, int, int],
        activation: Activation,
        gated: bool,
        has_bias: bool,
        save_factor: float,
        factory: dict[str, Any],
        parallel: ExpertParallel | None = None,
    ) -> None:
        super().__init__()
        self.total, hidden, width = sizes
        self.parallel, self.gradient_scale = parallel, 1.0
        self.own = range(self.total) if parallel is None else parallel.own
        self.activation, self.gated, self.save_factor = activation, gated, save_factor

        def empty(*shape: int) -> nn.Parameter:
            own = torch.empty(len(self.own), *shape, **factory)
            return nn.Parameter(
                own if parallel is None else _placing_module().new_sharded(own, parallel)
            )

        columns = 2 * width if gated else width
        self.gate_up_proj, self.down_proj = empty(columns, hidden), empty(hidden, width)
        self.register_parameter("gate_up_proj_bias", empty(columns) if has_bias else None)
        self.register_parameter("down_proj_bias", empty(hidden) if has_bias else None)
        self.reset_parameters()

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def reset_parameters(self) -> None:
        """Initialises as nn.Linear does. Remote experts are drawn too, so no two start alike."""
        for weight, _, bias in self._projections():
            bound = weight.shape[2] ** -0.5
            for parameter in (weight,) if bias is None else (weight, bias):
                for expert in range(self.total):
                    own = parameter[expert - self.own.start] if expert in self.own else None
                    nn.init.uniform_(parameter[0].clone() if own is None else own, -bound, bound)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if self.parallel is None:
            return self._through_own(x, chosen, weights)
        self._refuse_to_be_replicated()
        return self.parallel.through(self._through_own, x, chosen, weights)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _refuse_to_be_replicated(self) -> None:
        ddp = getattr(DistributedDataParallel, "_active_ddp_module", None)
        if any(each is self.down_proj for each in getattr(ddp, "_module_parameters", ())):
            raise RuntimeError(
                "DistributedDataParallel takes each process's experts for copies; first call "
                "keep_experts_from_ddp on the very module that it wraps"
            )

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, *arguments: Any, **keywords: Any
    ) -> None:
        ends = state.pop(prefix + _OWN_KEY, None)
        held = None if ends is None else range(*map(int, ends.tolist()))
        for name, _ in self.named_parameters(prefix.rstrip(".")):
            if isinstance(state.get(name), Tensor):
                state[name] = self._loadable(name, state[name], held)
        super()._load_from_state_dict(state, prefix, *arguments, **keywords)

    def _loadable(self, name: str, saved: Tensor, held: range | None) -> Tensor:
        if self.parallel is not None:
            return _placing_module().as_sharded(name, saved, self.parallel, held)
        if hasattr(saved, "parallel"):  # It comes straight from a layer with a group.
            saved, held = saved.to_local(), saved.parallel.own
        held = experts_in(saved) or held
        if held is not None and held != self.own:
            raise RuntimeError(
                f"{name} has one process's experts, {held}, and this layer has all {self.total}; "
                "save with torch.distributed.checkpoint, or its get_model_state_dict"
            )
        return saved

    def _through_own(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        gate_up, down = self._projections()
        if self.gradient_scale != 1:
            gate_up, down = (self._scaling_gradients(each) for each in (gate_up, down))
        return through_experts(
            x,
            chosen,
            weights,
            gate_up,
            down,
            self.activation,
            Gating(self.gated),
            save_factor=self.save_factor,
        )

    def _scaling_gradients(self, projection: Projection) -> Projection:
        def scaling(parameter: Tensor) -> Tensor:
            view = parameter.view_as(parameter)
            if view.requires_grad and view.grad_fn is not None:
                view.register_hook(lambda gradient: gradient * self.gradient_scale)
            return view

        weight, _, bias = projection
        return Projection(scaling(weight), None, None if bias is None else scaling(bias))

    def extra_repr(self) -> str:
        return "count={}, hidden={}, width={}".format(*self.down_proj.shape)

    def _projections(self) -> tuple[Projection, Projection]:
        """The gate_up and down projections of this process's experts."""
        return (
            Projection(self._own(self.gate_up_proj), None, self._own(self.gate_up_proj_bias)),
            Projection(self._own(self.down_proj), None, self._own(self.down_proj_bias)),
        )

    def _own(self, parameter: Tensor | None) -> Tensor | None:
        if self.parallel is None or not hasattr(parameter, "to_local"):
            return parameter
        return parameter.to_local()  # type: ignore[union-attr]


def _placing_module() -> ModuleType:
    """DTensor is slow to import, and a PyTorch built without torch.distributed lacks it."""
    from turnout.torch import _placing

    return _placing
