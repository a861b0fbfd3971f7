"""The forward pass of transformers' expert modules."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations import moe

from turnout.torch._arguments import check_device, check_floats, under_autocast
from turnout.torch._experts import through_experts
from turnout.torch._layer import Activation, Gating, LoRA, Projection

NAME = "turnout"
_DEVICE_ADVICE = (
    ". Load the model with turnout.hf.load_offloaded, or choose another experts_implementation"
)

# Exact types: a subclass may compute something else.
_FUSED_FUNCTIONS = {
    type(activations.ACT2FN[theirs]): ours
    for theirs, ours in (
        ("silu", "silu"),
        ("swish", "silu"),
        ("gelu", "gelu"),
        ("gelu_new", "gelu_tanh"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("relu2", "relu2"),
        ("quick_gelu", "quick_gelu"),
    )
}

_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts._apply_gate"
_QUICK_GELU_SLOPE = 1.702

# A later transformers may describe experts in ways that we would otherwise ignore.
_KNOWN_TRAITS = ("is_concatenated", "is_transposed", "has_bias", "has_gate", "has_post_expert_norm")
_UNKNOWN_TRAITS = {
    name: parameter.default
    for name, parameter in inspect.signature(moe.use_experts_implementation).parameters.items()
    if name not in (*_KNOWN_TRAITS, "experts_class", "experts_interface")
}


def register() -> None:
    moe.ExpertsInterface.register(NAME, _forward)


def is_experts(module: nn.Module) -> bool:
    """Whether transformers' experts interface runs it."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def matrix_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _forward(
    module: nn.Module,
    hidden_states: Tensor,
    top_k_index: Tensor | None = None,
    top_k_weights: Tensor | None = None,
    *,
    router_indices: Tensor | None = None,  # gpt-oss uses these two names.
    routing_weights: Tensor | None = None,
    turnout_adapters: Mapping[str, LoRA] | None = None,
) -> Tensor:
    top_k_index = router_indices if top_k_index is None else top_k_index
    top_k_weights = routing_weights if top_k_weights is None else top_k_weights
    if top_k_index is None or top_k_weights is None:
        raise TypeError("the experts need top_k_index and top_k_weights")
    for trait, usual in _UNKNOWN_TRAITS.items():
        if getattr(module, trait, usual) != usual:
            raise NotImplementedError(f"turnout does not know {type(module).__name__}'s {trait}")
    has_norm = getattr(module, "has_post_expert_norm", False)
    norm = module._apply_post_expert_norm if has_norm else None
    gate_up, down = (_projection(module, n, turnout_adapters or {}) for n in matrix_names(module))
    # The tokens go to wherever the experts are, in the type that they will be multiplied in.
    x = under_autocast(hidden_states.to(down.weight.dtype))
    x, chosen, weights = (t.to(down.weight.device) for t in (x, top_k_index, top_k_weights))
    activation, gating = _activation(module)
    out = through_experts(x, chosen, weights, gate_up, down, activation, gating, normalize=norm)
    if out.device != hidden_states.device:
        out = _RecomputeFirst.apply(out.to(hidden_states.device))
    return out.to(hidden_states.dtype)


class _RecomputeFirst(torch.autograd.Function):  # type: ignore[misc]
    """Makes a checkpointed block be recomputed before the gradient leaves for the CPU.

    Each device has its own autograd thread, and checkpointing has no lock against two of them.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor) -> Tensor:
        ctx.save_for_backward(out.new_empty(0))
        return out.clone()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        _ = ctx.saved_tensors
        return d_out


def _projection(module: nn.Module, name: str, adapters: Mapping[str, LoRA]) -> Projection:
    weight = getattr(module, name)
    check_device(name, weight, _DEVICE_ADVICE)
    check_floats(name, weight)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return Projection(weight.mT if module.is_transposed else weight, adapters.get(name), bias)


def _activation(module: Any) -> tuple[Activation, Gating]:
    """The activation, by name if the kernels have it, and any gate that turnout applies."""
    gate = getattr(module._apply_gate, "__func__", None) if module.has_gate else None
    origin = getattr(gate, "__module__", None), getattr(gate, "__qualname__", None)
    if origin == _GPT_OSS_GATE and module.alpha == _QUICK_GELU_SLOPE:
        return "quick_gelu", Gating(limit=module.limit, up_offset=1.0, interleaved=True)
    if module.has_gate and gate is not moe._default_apply_gate:
        return module._apply_gate, Gating(gated=False)
    function = module.act_fn
    if function is torch.nn.functional.silu:
        return "silu", Gating(module.has_gate)
    # A hook is there to see or change the activations.
    is_known = type(function) in _FUSED_FUNCTIONS and not (
        function._forward_hooks or function._forward_pre_hooks
    )
    return _FUSED_FUNCTIONS[type(function)] if is_known else function, Gating(module.has_gate)
