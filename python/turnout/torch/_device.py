"""Where a call's kernels run: on PyTorch's threads, or on its current CUDA stream."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from turnout import _core


@dataclass
class GpuChoices:
    reserved_sms: int = 0
    # The last two are for tests.
    portable: bool = False  # Use the sm_80 kernels, whatever the GPU.
    emulates: int = 0  # If set, as to 90, CPU tensors go to an emulated GPU of that architecture.


choices = GpuChoices()


class GpuPlace:
    """A call's GPU, stream and allocator, which src/bindings/kernel_call.cpp reads."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.emulates, self.portable = choices.emulates, choices.portable
        self.reserved_sms = choices.reserved_sms
        self.index = device.index or 0
        self.stream = 0 if self.emulates else torch.cuda.current_stream(device).cuda_stream

    def allocate(self, size: int) -> int:
        """Takes workspace from PyTorch's allocator, which respects stream order and CUDA graphs."""
        self._workspace = torch.empty(size, dtype=torch.uint8, device=self._device)
        if self.emulates:
            self._workspace.fill_(255)
        return int(self._workspace.data_ptr())


def on_gpu(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda or choices.emulates)


@contextlib.contextmanager
def place_of(operand: Tensor) -> Iterator[GpuPlace | int]:
    if not on_gpu(operand):
        yield torch.get_num_threads()
        return
    # The kernels' library changes the thread's device.
    with torch.cuda.device(operand.device if operand.is_cuda else -1):
        yield GpuPlace(operand.device)


# Where an index repeats, each device has its own way to add in a fixed order.
def pick_rows(rows: Tensor, index: Tensor) -> Tensor:
    return rows[index] if on_gpu(rows) else rows.index_select(0, index)


def add_rows(total: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    if on_gpu(total):
        return total.index_put((index,), rows, accumulate=True)
    return total.index_add(0, index, rows)


def reserve_sms(count: int) -> None:
    """Leave this many of a GPU's multiprocessors out of turnout's GEMMs, for communication."""
    if not isinstance(count, int) or isinstance(count, bool) or not 0 <= count < 2**16:
        raise ValueError(f"count is {count!r}; it must be a whole number of SMs, 0 or more")
    choices.reserved_sms = count


def synchronize() -> None:
    """Wait for the current GPU, and raise if a kernel has met a bad expert id, offset or count."""
    if choices.emulates:
        _core.report_errors(GpuPlace(torch.device("cpu")))
    elif torch.cuda.is_initialized():
        torch.cuda.synchronize()
        _core.report_errors(GpuPlace(torch.device("cuda", torch.cuda.current_device())))
