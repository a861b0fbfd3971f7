"""A whole Mixture-of-Experts layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from typing_extensions import Unpack

from turnout.torch import _jitter, _router
from turnout.torch._arguments import as_rows, check_floats, check_mask, check_shape
from turnout.torch._balance import Balance
from turnout.torch._expert_parallel import ExpertParallel
from turnout.torch._experts import check_expert_options
from turnout.torch._layer import Activation
from turnout.torch._route import RouteOptions, Routing, new_seed, route
from turnout.torch._stack import ExpertStack


class MoE(nn.Module):  # type: ignore[misc]
    """A router and its experts.

        y, aux_loss, routing = layer(x)

    Args:
        hidden: The size of a token.
        width: The inner size of an expert.
        experts: How many there are.
        top_k: How many each token uses.
        activation: A name that `experts` takes, or any elementwise function.
        gated: Whether an expert computes activation(gate) * up, or activation(up).
        expert_bias: Whether the experts' two projections have biases.
        shared_width: The width of one more expert, which every token uses.
        residual: Weigh that expert against the others by a learned softmax, as DeepSpeed does.
        jitter: In training, multiply the router's input by noise within 1 plus or minus this.
        bias_rate: Keep a balancing bias, which `end_step` moves by this much.
        save_factor: As in `experts`.
        group: Share the experts out over these processes. All must call the layer together, and
            an expert's gradient is that of the sum of their losses. The experts' parameters are
            then DTensors.
        options: As in `route`.
    """

    def __init__(
        self,
        hidden: int,
        width: int,
        experts: int,
        top_k: int = 2,
        *,
        activation: Activation = "silu",
        gated: bool = True,
        expert_bias: bool = False,
        shared_width: int = 0,
        residual: bool = False,
        jitter: float = 0.0,
        bias_rate: float | None = None,
        save_factor: float = 2.0,
        group: "torch.distributed.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[RouteOptions],
    ) -> None:
        super().__init__()
        for name, size in {
            "hidden": hidden,
            "width": width,
            "experts": experts,
            "top_k": top_k,
        }.items():
            if not isinstance(size, int) or not 1 <= size < 2**31:
                raise ValueError(f"{name} is {size!r}; it must be a whole number, 1 or more")
        if bias_rate is not None and not (
            isinstance(bias_rate, int | float) and 0 <= bias_rate < 1
        ):
            raise ValueError(f"bias_rate is {bias_rate!r}; it must be at least 0 and below 1")
        check_expert_options("silu" if callable(activation) else activation, gated, save_factor)
        if save_factor < 1 and callable(activation):
            raise ValueError("a save_factor below 1 needs a named activation")
        more = {"jitter": jitter or None, "shared_width": shared_width, "residual": residual}
        settings = _router.settings_text({**options, **more})
        _router.checked_router(settings, experts, top_k, bias_rate is not None, True)

        self.top_k, self.jitter, self.options = top_k, jitter, options
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        kind = activation, gated, expert_bias, save_factor, factory
        self.gate = _Float32Linear(hidden, experts, bias=False, **factory)
        parallel = None if group is None else ExpertParallel(experts, group)
        self.experts = ExpertStack((experts, hidden, width), *kind, parallel)
        self.shared_experts = (
            ExpertStack((1, hidden, shared_width), *kind) if shared_width else None
        )
        self.coefficient = _Float32Linear(hidden, 2, **factory) if residual else None
        self.balance = Balance(experts, bias_rate, options.get("balance_loss") == "batch", device)

    @property
    def own_experts(self) -> range:
        """The experts that this process holds."""
        return self.experts.own

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        top_k: int | None = None,
        capacity_factor: float | None = None,
    ) -> tuple[Tensor, Tensor, Routing]:
        """Return the output, the balance loss, and the whole routing.

        `x` is [..., hidden]. `mask` [...] is true for real tokens; padding comes out as zeros.
        `top_k` and `capacity_factor` replace the layer's own for this call.
        """
        check_floats("x", x, self.gate.weight)
        check_shape("x", x, "[..., hidden]", (*x.shape[:-1], self.gate.in_features))
        if mask is not None:
            check_mask(mask, x)
            x = x.where(mask.unsqueeze(-1) != 0, 0)
        options = self.options.copy()
        if capacity_factor is not None:
            options["capacity_factor"], options["eval_capacity_factor"] = capacity_factor, None
        routing = route(
            self._logits(x),
            self.top_k if top_k is None else top_k,
            mask=mask,
            bias=self.balance.bias,
            previous_counts=self.balance.previous_counts,
            training=self.training,
            **options,
        )
        out = self._through_experts(x, mask, routing)
        return self.balance.count_on_backward(out, routing.counts), routing.aux_loss, routing

    def end_step(self, group: "torch.distributed.ProcessGroup | None" = None) -> None:
        """Call after each optimiser step, with `bias_rate` or `balance_loss="batch"`.

        Under torch.distributed, every process of `group` must: it adds up their counts.
        """
        self.balance.end_step(group)

    def extra_repr(self) -> str:
        return ", ".join(f"{k}={v!r}" for k, v in {"top_k": self.top_k, **self.options}.items())

    def _logits(self, x: Tensor) -> Tensor:
        rows = as_rows(x).float()
        if self.jitter and self.training:
            rows = _jitter.jitter(rows, self.jitter, new_seed(x))
        return self.gate(rows.view(x.shape))

    def _through_experts(self, x: Tensor, mask: Tensor | None, routing: Routing) -> Tensor:
        if self.shared_experts is None:
            return self.experts(x, routing.experts, routing.weights)
        shares = routing.weights.new_ones(*x.shape[:-1], 2)
        if self.coefficient is not None:
            shares = self.coefficient(x).softmax(-1)
        only = torch.zeros_like(routing.experts[..., :1])
        if mask is not None:
            only = only.where(mask.unsqueeze(-1) != 0, -1)
        routed = self.experts(x, routing.experts, routing.weights * shares[..., :1])
        return routed + self.shared_experts(x, only, shares[..., 1:])


class _Float32Linear(nn.Linear):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            bias = None if self.bias is None else self.bias.float()
            return functional.linear(x.float(), self.weight.float(), bias)
