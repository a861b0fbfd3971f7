"""Keeping experts in host memory while the rest of a model is on an accelerator.

Trainer and accelerate move a whole model with `to`, which reaches each part through `_apply`. So
the experts get an `_apply` that changes their type but never their device.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from turnout.hf._plugin import NAME, is_experts

_MARK = "_turnout_offloaded"


def load_offloaded(
    name_or_path: str | os.PathLike[str],
    device: str | int | torch.device | None = None,
    *,
    model_class: Any = AutoModelForCausalLM,
    **options: Any,
) -> PreTrainedModel:
    """Load a model with its experts on the CPU, and all else on `device`.

    The experts, and PEFT's adapters on them, stay there whatever later moves the model. `device`
    defaults to the accelerator, if there is one. `options` go to `model_class.from_pretrained`.
    """
    for name in ("device_map", "experts_implementation", "quantization_config", "tp_plan"):
        if name in options:
            raise ValueError(f"load_offloaded places and runs the experts itself; leave out {name}")
    if device is None:
        device = (
            torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
        )
    device = torch.device(device)
    with torch.device("cpu"):
        model = model_class.from_pretrained(name_or_path, experts_implementation=NAME, **options)
    found = [module for module in model.modules() if is_experts(module)]
    if not found:
        raise ValueError(
            f"{name_or_path} has no experts that use transformers' experts interface; "
            "it is dense, or quantised, or its code is its own"
        )
    for module in found:
        respect_offloading(type(module))
        setattr(module, _MARK, True)
    return model.to(device)


def respect_offloading(module_class: Any) -> None:
    """Keeps offloaded experts, and PEFT's wrappers of them, on the CPU when a model is moved."""
    usual = module_class._apply
    if hasattr(usual, _MARK):
        return

    def apply(module: Any, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        experts = module.get_base_layer() if hasattr(module, "get_base_layer") else module
        return (_apply_on_cpu if hasattr(experts, _MARK) else usual)(module, convert, recurse)

    setattr(apply, _MARK, True)
    module_class._apply = apply


def _apply_on_cpu(
    module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    def without_moving(tensor: Tensor) -> Tensor:
        probe = convert(tensor.new_empty([0] * max(tensor.dim(), 1)))
        return convert(tensor) if probe.device.type == "cpu" else tensor.to(probe.dtype)

    return nn.Module._apply(module, without_moving, recurse)
