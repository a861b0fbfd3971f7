"""turnout's kernels as differentiable PyTorch operators."""

from turnout._threads import share_torch_threads as _share_torch_threads
from turnout.torch._ddp import keep_experts_from_ddp
from turnout.torch._device import reserve_sms, synchronize
from turnout.torch._experts import experts
from turnout.torch._grouped_mm import grouped_mm
from turnout.torch._layer import LoRA
from turnout.torch._moe import MoE
from turnout.torch._route import Routing, route

__all__ = [
    "LoRA",
    "MoE",
    "Routing",
    "experts",
    "grouped_mm",
    "keep_experts_from_ddp",
    "reserve_sms",
    "route",
    "synchronize",
]

_share_torch_threads()
