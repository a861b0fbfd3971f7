"""Running on PyTorch's threads, where there are any."""

import sys

from turnout import _core


def share_torch_threads() -> None:
    """If PyTorch has been imported, use its OpenMP pool and its thread count from now on."""
    if torch := sys.modules.get("torch"):
        torch.get_num_threads()  # Gives this thread the count that another may have set.
        _core.share_threads_with("libtorch_cpu.so")
