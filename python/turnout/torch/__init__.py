"""turnout's kernels as differentiable PyTorch operators."""

from turnout._threads import share_torch_threads as _share_torch_threads
from turnout.torch._experts import experts
from turnout.torch._grouped_mm import grouped_mm
from turnout.torch._layer import LoRA

__all__ = ["LoRA", "experts", "grouped_mm"]

_share_torch_threads()
