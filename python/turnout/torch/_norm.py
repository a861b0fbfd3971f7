"""Norms over all of a group's experts."""

import functools
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils._pytree import tree_leaves, tree_map_only


def norms_over_group(
    parts: list[Tensor], order: float, dtype: torch.dtype | None, group: Any
) -> list[Tensor]:
    """The global norm of each sharded tensor, from this process's `parts`.

    They have the same bits on every process, so that clipping keeps the copies equal.
    """
    types = [dtype or part.dtype for part in parts]
    wide = functools.reduce(torch.promote_types, types, torch.float32)
    own = torch.stack([torch.linalg.vector_norm(part, order, dtype=wide) for part in parts])
    everyones = [torch.empty_like(own) for _ in range(group.size())]
    distributed.all_gather(everyones, own, group)
    totals = torch.linalg.vector_norm(torch.stack(everyones), order or 1, 0)  # Order 0 is a count.
    return [t.to(kind).as_subclass(WholeNorm) for t, kind in zip(totals, types, strict=True)]


class WholeNorm(Tensor):  # type: ignore[misc]
    """A number that is computed from `norms_over_group`.

    A program that clips by hand squares them and adds them up over the group. That sum has been
    taken already, and a second would count each expert once for every process.
    """

    is_squared = False
    is_mixed = False  # Whether it also depends on numbers that may differ between processes.

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        ours = [each for each in tensors if isinstance(each, cls)]
        is_squared = any(each.is_squared for each in ours)
        is_mixed = any(each.is_mixed for each in ours)
        with torch._C.DisableTorchFunctionSubclass():
            plain, keywords = tree_map_only(
                cls, lambda t: t.as_subclass(Tensor), (args, kwargs or {})
            )
        if func is distributed.all_reduce and is_squared:
            if is_mixed or keywords.get("async_op") or keywords["op"] != distributed.ReduceOp.SUM:
                raise RuntimeError(
                    "this norm is that of all the group's experts already; remove the all_reduce, "
                    "or call clip_grad_norm_ on all the model's parameters"
                )
            return None

        name = getattr(func, "__name__", "").strip("_")
        others = [each for each in tensors if not isinstance(each, cls)]
        # A sum may start from zeros, which do not count as mixing. Reading values waits for a GPU,
        # so that is done only for squares.
        is_mixed |= any(not is_squared or each.dim() > 1 or bool(each.any()) for each in others)
        if name in ("pow", "ipow") and isinstance(args[-1], int | float):
            is_squared = args[-1] > 1 or (is_squared and args[-1] == 1)
        elif name == "square" or (name in ("mul", "dot") and len(ours) == 2):
            is_squared = True
        elif name in ("sqrt", "rsqrt"):
            is_squared = False

        # A gradient that is scaled by a norm is no norm.
        is_scaled = name in ("mul", "div") and any(each.dim() for each in others)
        result = func(*plain, **keywords)
        if name == "setitem" or (plain and result is plain[0]):
            marked = args[0]  # It was changed in place.
            if is_squared and name in ("add", "copy", "setitem") and type(marked) is Tensor:
                marked.__class__ = cls
            result = None if result is None else marked
        elif type(result) is Tensor and result.dim() <= 1 and (is_squared or not is_scaled):
            marked = result = result.as_subclass(cls)
        else:
            return result
        if isinstance(marked, cls):
            marked.is_squared, marked.is_mixed = is_squared, is_mixed
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)
