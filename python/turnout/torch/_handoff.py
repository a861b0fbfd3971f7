"""Lending tensors to the kernels. One is copied only if they cannot read its type or layout."""

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from turnout.torch._device import on_gpu

_GPU_ALIGNMENT = 16


def kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.bfloat16 else torch.float32


def is_transposed(matrices: Tensor) -> bool:
    return bool(matrices.stride(-2) == 1 and matrices.stride(-1) != 1)


def as_lines(tensor: Tensor) -> Tensor:
    """The tensor with contiguous rows, copied if need be."""
    return tensor if tensor.stride(-1) == 1 else _backed(tensor).contiguous()


def lend_dense(tensor: Tensor | None, dtype: torch.dtype) -> object:
    return None if tensor is None else _lend(_backed(tensor).to(dtype).contiguous())


def lend_rows(tensor: Tensor, dtype: torch.dtype) -> object:
    return _lend(as_lines(_backed(tensor).to(dtype)))


def lend_operand(matrices: Tensor | None, dtype: torch.dtype) -> object:
    if matrices is None:
        return None
    return (
        _lend(_backed(matrices).to(dtype))
        if _has_lines(matrices, dtype)
        else lend_dense(matrices, dtype)
    )


def lend_offsets(ends: Tensor) -> object:
    """PyTorch gives only each group's end, so this puts a 0 in front."""
    return _lend(torch.nn.functional.pad(_backed(ends).long(), (1, 0)))


def lend_seed(seed: Tensor | None) -> object:
    return None if seed is None else lend_dense(seed.reshape(1), torch.int64)


def lend_output(tensor: Tensor | None) -> object:
    return None if tensor is None else to_dlpack(_backed(tensor))


def _backed(tensor: Tensor) -> Tensor:
    """Refuses a tensor whose memory was freed, which FSDP and some offloaders do."""
    if tensor.numel() > 0:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
        if (last + 1) * tensor.element_size() > tensor.untyped_storage().nbytes():
            raise ValueError(
                f"the memory of the tensor of shape {list(tensor.shape)} has been freed"
            )
    return tensor


def _has_lines(matrices: Tensor, dtype: torch.dtype) -> bool:
    # A conversion keeps the order of the axes in memory, but not gaps or repeats.
    if matrices.dtype != dtype:
        return bool(matrices.is_contiguous() or matrices.mT.is_contiguous())
    return 1 in matrices.stride()[-2:]


def _suits_gpu(matrices: Tensor) -> bool:
    *others, row_stride, column_stride = matrices.stride()
    starts = (
        matrices.data_ptr(),
        *(each * matrices.element_size() for each in (*others, row_stride)),
    )
    return (
        column_stride == 1
        and row_stride >= matrices.shape[-1]
        and not any(start % _GPU_ALIGNMENT for start in starts)
    )


def _lend(tensor: Tensor) -> object:
    if on_gpu(tensor) and tensor.dtype == torch.bfloat16:
        flips = is_transposed(tensor)
        rows = tensor.mT if flips else tensor
        # A copy costs far less than missing the tensor cores, but it cannot mend an odd width.
        if rows.shape[-1] * rows.element_size() % _GPU_ALIGNMENT == 0 and not _suits_gpu(rows):
            rows = rows.clone(memory_format=torch.contiguous_format)
            return to_dlpack(rows.mT if flips else rows)
    is_aligned = tensor.data_ptr() % tensor.element_size() == 0
    return to_dlpack(tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format))
