"""Applying PEFT's adapters on experts as low-rank GEMMs.

PEFT's wrapper builds the whole adapted weight before it calls the experts, and has no hook, so its
forward method is replaced. For any other module or experts implementation PEFT's own still runs.
"""

import functools
import importlib.util
import warnings
from typing import Any

import torch
from torch import Tensor

from turnout.hf._offload import respect_offloading
from turnout.hf._plugin import NAME, is_experts, matrix_names
from turnout.torch import LoRA


def register() -> None:
    if importlib.util.find_spec("peft") is None:
        return
    try:
        from peft.tuners.lora.layer import ParamWrapper
    except ImportError as error:
        warnings.warn(f"turnout cannot use this PEFT; upgrade it: {error}", stacklevel=3)
        return
    peft_forward = ParamWrapper.forward

    @functools.wraps(peft_forward)
    def forward(wrapper: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
        if not names or "adapter_names" in kwargs or not _is_ours(wrapper):
            return peft_forward(wrapper, x, *args, **kwargs)
        # Wrappers nest, one for each matrix, and each passes its keywords on.
        adapters = kwargs.pop("turnout_adapters", {})
        adapters = {**adapters, wrapper.parameter_name: _adapter(wrapper, names)}
        return wrapper.base_layer(x, *args, turnout_adapters=adapters, **kwargs)

    ParamWrapper.forward = forward
    respect_offloading(ParamWrapper)


def _is_ours(wrapper: Any) -> bool:
    module = wrapper.get_base_layer()
    if (
        wrapper.disable_adapters
        or wrapper.merged
        or not is_experts(module)
        or module.config._experts_implementation != NAME
        or wrapper.parameter_name not in matrix_names(module)
    ):
        return False
    if not hasattr(wrapper, "get_delta_factors"):
        warnings.warn("turnout needs PEFT 0.21 or later to make adapters fast", stacklevel=1)
        return False
    return True


def _adapter(wrapper: Any, names: list[str]) -> LoRA:
    """Several active adapters are concatenated into one, whose rank is the sum of theirs."""
    parts = [wrapper.get_delta_factors(name) for name in names]
    left, right, scale = parts[0]
    if len(parts) > 1:
        left = torch.cat([part[0] * part[2] for part in parts], 2)
        right, scale = torch.cat([part[1] for part in parts], 1), 1.0
    if wrapper.get_base_layer().is_transposed:
        return LoRA(left.mT, right.mT, scale)
    return LoRA(right, left, scale)
