"""Checks of what callers pass. They read no values, so torch.compile can trace them.

PyTorch 2.8 cannot trace `is_autocast_available`, or a union of types in `isinstance`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

_FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
_INTEGERS: tuple[torch.dtype, ...] = (torch.int64, torch.int32, torch.int16, torch.int8)
_INTEGERS += (torch.uint8, torch.uint16, torch.uint32)


def check_floats(name: str, tensor: Tensor, beside: Tensor | None = None) -> None:
    _check_tensor(name, tensor, beside)
    if tensor.dtype not in _FLOATS:
        raise TypeError(
            f"{name} is {tensor.dtype}; it must be bfloat16, float16, float32 or float64"
        )


def check_integers(name: str, tensor: Tensor, beside: Tensor) -> None:
    _check_tensor(name, tensor, beside)
    if tensor.dtype not in _INTEGERS:
        raise TypeError(f"{name} is {tensor.dtype}; it must be int64, or a narrower integer type")


def check_mask(mask: Tensor, beside: Tensor) -> None:
    """Floats are refused: an additive attention mask would mean the opposite."""
    _check_tensor("mask", mask, beside)
    if mask.dtype not in (torch.bool, *_INTEGERS):
        raise TypeError(f"mask is {mask.dtype}; it must be true, or 1, for each real token")
    check_shape("mask", mask, "one value for each token", beside.shape[:-1])


def check_device(name: str, tensor: Tensor, advice: str = "") -> None:
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(
            f"{name} is on {tensor.device}, but turnout's kernels run on CPUs and CUDA{advice}"
        )


def check_shape(name: str, tensor: Tensor, meaning: str, sizes: Sequence[int | None]) -> None:
    """A size of None may be anything."""
    if tensor.dim() != len(sizes) or any(
        wanted is not None and size != wanted
        for size, wanted in zip(tensor.shape, sizes, strict=True)
    ):
        here = ", ".join("any" if size is None else str(size) for size in sizes)
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; it must be {meaning}, which here is [{here}]"
        )


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0) if tensor.dim() == 1 else tensor.flatten(0, -2)


def under_autocast(tensor: Tensor) -> Tensor:
    """The tensor in the type that autocast would give a GEMM's operand."""
    device = tensor.device.type
    if (
        tensor.dtype != torch.float64
        and (device in ("cpu", "cuda") or torch.amp.is_autocast_available(device))
        and torch.is_autocast_enabled(device)
    ):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def is_transforming() -> bool:
    """Under torch.func or forward-mode autograd, which pass a custom operator's tangent as zero."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def _check_tensor(name: str, tensor: Tensor, beside: Tensor | None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested; it must be an ordinary dense tensor")
    check_device(name, tensor)
    if beside is not None and tensor.device != beside.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but the first argument is on {beside.device}"
        )
