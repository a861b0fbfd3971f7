"""A module that holds some experts' matrices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from turnout.torch._arguments import as_rows, under_autocast
from turnout.torch._composed import composed_experts
from turnout.torch._experts import experts
from turnout.torch._layer import FUNCTIONS, Projection, activation_of
from turnout.torch._spread import Spread

Activation = str | Callable[[Tensor], Tensor]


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
        spread: Spread | None = None,
    ) -> None:
        super().__init__()
        self.total, hidden, width = sizes
        self.spread, self.is_kept_from_ddp = spread, False
        self.own = range(self.total) if spread is None else spread.own
        self.activation, self.gated, self.save_factor = activation, gated, save_factor

        def empty(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(len(self.own), *shape, **factory))

        columns = 2 * width if gated else width
        self.gate_up_proj, self.down_proj = empty(columns, hidden), empty(hidden, width)
        self.register_parameter("gate_up_proj_bias", empty(columns) if has_bias else None)
        self.register_parameter("down_proj_bias", empty(hidden) if has_bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As nn.Linear does. Other processes' experts are drawn too, so that no two start alike."""
        for weight, _, bias in self._projections():
            bound = weight.shape[2] ** -0.5
            for parameter in (weight,) if bias is None else (weight, bias):
                for expert in range(self.total):
                    own = parameter[expert - self.own.start] if expert in self.own else None
                    nn.init.uniform_(parameter[0].clone() if own is None else own, -bound, bound)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if self.spread is None:
            return self._through_own(x, chosen, weights)
        ddp = getattr(DistributedDataParallel, "_active_ddp_module", None)
        if ddp is not None and not self.is_kept_from_ddp:
            raise RuntimeError(
                "DistributedDataParallel has replaced this process's experts by those of the first; "
                "build the model again, and call turnout.torch.keep_experts_from_ddp before DDP"
            )
        return self.spread.through(self._through_own, x, chosen, weights)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, *arguments: Any, **keywords: Any
    ) -> None:
        for name, _ in self.named_parameters(prefix.rstrip(".")):
            stored = state.get(name)
            if self.spread and isinstance(stored, Tensor) and stored.shape[:1] == (self.total,):
                state[name] = stored[self.own.start : self.own.stop]
        super()._load_from_state_dict(state, prefix, *arguments, **keywords)

    def _through_own(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        gate_up, down = self._projections()
        if isinstance(self.activation, str) and down.bias is None:
            return experts(
                x,
                chosen,
                weights,
                gate_up.weight,
                down.weight,
                activation=self.activation,
                gated=self.gated,
                save_factor=self.save_factor,
            )
        function = (
            FUNCTIONS[self.activation] if isinstance(self.activation, str) else self.activation
        )
        rows, chosen, weights = (as_rows(t) for t in (under_autocast(x), chosen, weights))
        out = composed_experts(
            rows, chosen, weights, gate_up, down, activation_of(function, self.gated)
        )
        return out.view(x.shape)

    def extra_repr(self) -> str:
        return "count={}, hidden={}, width={}".format(*self.down_proj.shape)

    def _projections(self) -> tuple[Projection, Projection]:
        return (
            Projection(self.gate_up_proj, None, self.gate_up_proj_bias),
            Projection(self.down_proj, None, self.down_proj_bias),
        )
