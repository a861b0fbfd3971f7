"""A DTensor of experts that can stand among a model's ordinary tensors.

PyTorch's own refuses any call that mixes the two, as clipping and optimisers do.
"""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from turnout.torch._expert_parallel import ExpertParallel
from turnout.torch._norm import norms_over_group
from turnout.torch._shard_file import as_saved

aten = torch.ops.aten

# PyTorch does not tag these as pointwise.
_ELEMENTWISE = {aten.alias, aten.clone, aten.copy_, aten.detach, aten._to_copy, aten.fill_}
_ELEMENTWISE |= {aten.zero_, aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like}
_ELEMENTWISE |= {aten.masked_fill, aten.masked_fill_}
_DRAWS = {aten.bernoulli_, aten.normal_, aten.uniform_, aten.rand_like, aten.randn_like}
_FACTORIES = {aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros}
# These operators take part of an axis. The value is the position of their `dim` argument.
_CUTS = {aten.select: 1, aten.slice: 1, aten.unbind: 1, aten.split: 2, aten.split_with_sizes: 2}
# On a gradient, some programs all-reduce these results and others take them as global, so either a
# local or a global value would be silently wrong for some.
_BY_HAND = {Tensor.norm, torch.norm, torch.linalg.norm, Tensor.sum, torch.sum}
# The ways to apply an adapter's update to a weight.
_ADAPTING = {Tensor.add, torch.add, Tensor.baddbmm, torch.baddbmm, Tensor.mul, torch.mul}
_ADVICE = "use .to_local() for this process's experts, or .full_tensor() on every process for all"


class ShardedExperts(DTensor):  # type: ignore[misc]
    """[experts, ...], of which this process holds `parallel.own`."""

    parallel: ExpertParallel
    is_gradient: bool  # Also true if it was computed from gradients alone.

    @staticmethod
    def of(own: Tensor, parallel: ExpertParallel, is_gradient: bool = False) -> "ShardedExperts":
        shape = torch.Size([parallel.total, *own.shape[1:]])
        meta = TensorMeta(shape, torch.empty(shape, device="meta").stride(), own.dtype)
        spec = DTensorSpec(parallel.mesh(own.device), (Shard(0),), meta)
        result = ShardedExperts(own.contiguous(), spec, requires_grad=False)
        result.parallel, result.is_gradient = parallel, is_gradient
        return result

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        if self.requires_grad and torch.is_grad_enabled():
            return _ToLocal.apply(self)
        return self._local_tensor

    def share_memory_(self) -> Tensor:
        self._local_tensor.share_memory_()  # A DTensor has no storage, and would crash.
        return self

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func == Tensor.data.__set__:
                return _set_data(*args)
            if func == Tensor.grad.__get__:
                return _gradient_of(*args)
            if func is torch._foreach_norm:
                return _norms(*args, **kwargs)
            is_whole = 1 <= len(args) <= 2 and kwargs.keys() <= {"ord", "dtype"}
            if func is torch.linalg.vector_norm and is_whole:
                return _norms(args[:1], *args[1:], **kwargs)[0]
            if func in _BY_HAND and args and getattr(args[0], "is_gradient", False):
                _require_axes_left(func, args, kwargs)
            if torch.is_grad_enabled() and func in _ADAPTING:
                args = tree_map_only(Tensor, _with_whole_gradient, args)
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, kind = kwargs or {}, func.overloadpacket
        if func.namespace == "c10d":
            return func(*tree_map_only(cls, lambda each: each._local_tensor, args), **kwargs)
        if kind.__name__.startswith(("_foreach_", "_fused_", "_amp_foreach_")):
            return _over_lists(func, args, kwargs)
        if func._schema.is_mutable:
            _before_writing(func, kwargs.get("out", args[0]))
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        ours = [each for each in tensors if isinstance(each, cls)]
        first, parallel = ours[0], ours[0].parallel
        if kind in _DRAWS:  # With one seed, processes that drew only their own would draw alike.
            whole = func(first._local_tensor.new_empty(first.shape), *args[1:], **kwargs)
            target = (
                first if func._schema.is_mutable else torch.empty_like(first, dtype=whole.dtype)
            )
            return target.copy_(whole)
        if kind in _FACTORIES and len(args[1]) == first.dim() and args[1][0] == parallel.total:
            size = [len(parallel.own), *args[1][1:]]
            return cls.of(func(first._local_tensor, size, *args[2:], **kwargs), parallel)
        if kind is aten.mean:  # PyTorch 2.8 averages the processes' means, even of unequal shares.
            total = torch.sum(*args, **kwargs)
            return total / (first.numel() // total.numel())
        is_elementwise = kind in _ELEMENTWISE or torch.Tag.pointwise in func.tags
        if kind is aten.index_put_:  # As in `tensor[tensor > 0] = 1`.
            is_elementwise = isinstance(args[1][0], cls) and args[1][0].dtype == torch.bool
            is_elementwise &= args[2].dim() == 0
        # Broadcasting to more axes would move the experts' from the front.
        is_elementwise &= min(each.dim() for each in ours) == max(each.dim() for each in tensors)
        rule = _elementwise if is_elementwise else _as_dtensors
        # A view shares its base's version counter, which a tensor made in inference mode lacks.
        if func.is_view and torch.is_inference_mode_enabled():
            with torch.inference_mode(first.is_inference()):
                return rule(func, args, kwargs, ours)
        return rule(func, args, kwargs, ours)

    def __tensor_flatten__(self) -> Any:
        raise RuntimeError(
            "torch.compile cannot trace sharded experts; compile the model, and leave clipping and "
            "the optimiser's step outside"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return as_saved(self._local_tensor, self.parallel).__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        result = self.detach().clone().requires_grad_(self.requires_grad)
        result.__dict__.update(self.__dict__)
        return result


def _require_axes_left(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    blank = torch.empty(args[0].shape, dtype=args[0].dtype, device="meta")
    if func(blank, *args[1:], **kwargs).dim() == 0:
        raise RuntimeError(
            f"{func.__name__} of sharded experts' gradient could mean this process's or all; clip "
            f"with clip_grad_norm_, call torch.linalg.vector_norm, or {_ADVICE}"
        )


def _with_whole_gradient(tensor: Tensor) -> Tensor:
    """An ordinary tensor is a copy on each process, so each needs all of its gradient."""
    if isinstance(tensor, DTensor) or not tensor.requires_grad:
        return tensor
    return _GatherGradient.apply(tensor)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    """By itself the assignment would change a DTensor's type and shape, but not its values."""
    parallel = tensor.parallel
    data = ShardedExperts.of(_own_part(data.detach(), parallel, tensor.dim()), parallel)
    tensor.data = data
    tensor._local_tensor, tensor._spec = data._local_tensor, data._spec


def _gradient_of(tensor: ShardedExperts) -> Tensor | None:
    """Autograd leaves another kind of tensor after some operations, such as `full_tensor`."""
    gradient = tensor.grad
    if gradient is not None and not isinstance(gradient, ShardedExperts):
        own = _own_part(gradient.detach(), tensor.parallel, tensor.dim())
        gradient = tensor.grad = ShardedExperts.of(own, tensor.parallel)
    if gradient is not None:
        gradient.is_gradient = True
    return gradient


def _norms(tensors: Any, ord: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    places: dict[Any, list[int]] = {}
    for place, each in enumerate(tensors):
        group = each.parallel.group if isinstance(each, ShardedExperts) else None
        places.setdefault(group, []).append(place)
    norms: dict[int, Tensor] = {}
    for group, some in places.items():
        batch = [tensors[place] for place in some]
        if group is None:
            found = torch._foreach_norm(batch, ord, dtype=dtype)
        elif torch.is_grad_enabled() and any(each.requires_grad for each in batch):
            found = [aten.linalg_vector_norm(each, ord, dtype=dtype) for each in batch]
        else:
            found = norms_over_group([each._local_tensor for each in batch], ord, dtype, group)
        norms.update(zip(some, found, strict=True))
    return [norms[place] for place in sorted(norms)]


def _own_part(value: Any, parallel: ExpertParallel, axes: int) -> Any:
    """An operand as this process needs it beside its experts, which have this many axes."""
    if isinstance(value, DTensor):
        if value.dim() == axes and value.placements == (Shard(0),):
            return value._local_tensor
        value = value.full_tensor()
    if isinstance(value, Tensor) and value.dim() == axes and len(value) == parallel.total:
        return value[parallel.own.start : parallel.own.stop]
    return value


def _before_writing(func: Any, target: Any) -> None:
    if not isinstance(target, DTensor):
        raise RuntimeError(f"{func} would write sharded experts to an ordinary tensor; {_ADVICE}")
    # Autograd saved the local tensor, and would not see that it changed before the backward pass.
    torch.autograd.graph.increment_version(target._local_tensor)


def _elementwise(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ours: list[ShardedExperts]
) -> Tensor:
    parallel, axes = ours[0].parallel, ours[0].dim()
    target = kwargs.get("out", args[0]) if func._schema.is_mutable else None
    args, kwargs = tree_map(lambda each: _own_part(each, parallel, axes), (args, kwargs))
    result = func(*args, **kwargs)
    if target is not None:
        return target
    is_gradient = all(each.is_gradient for each in ours)
    return tree_map_only(Tensor, lambda own: ShardedExperts.of(own, parallel, is_gradient), result)


def _over_lists(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One call for the experts in some parallel lists, and one for the other tensors."""
    lists = [each for each in args if isinstance(each, list | tuple) and each]
    rows = list(enumerate(zip(*lists, strict=True)))
    ours = {place: each for place, row in rows for each in row if isinstance(each, ShardedExperts)}

    def call(places: list[int], convert: Callable[[Any, int], Any]) -> dict[int, Tensor]:
        def pick(argument: Any) -> Any:
            if not isinstance(argument, list | tuple):
                return convert(argument, places[0])
            return [convert(argument[place], place) for place in places if argument]

        results = func(*map(pick, args), **kwargs) if places else None
        return dict(zip(places, results, strict=True)) if results else {}

    def own_part(value: Any, place: int) -> Any:
        return _own_part(value, ours[place].parallel, ours[place].dim())

    for place in ours if func._schema.is_mutable else ():
        _before_writing(func, args[0][place])
    results = call([place for place, _ in rows if place not in ours], lambda value, _: value)
    for place, own in call(list(ours), own_part).items():
        if own.dim() == 0:
            raise NotImplementedError(f"{func} cannot reduce sharded experts; {_ADVICE}")
        results[place] = ShardedExperts.of(own, ours[place].parallel)
    if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
        # An overflow in one process's experts must make all of them skip the step.
        for group in dict.fromkeys(each.parallel.group for each in ours.values()):
            distributed.all_reduce(args[1], distributed.ReduceOp.MAX, group)
    return [results[place] for place in sorted(results)] or None


def _as_dtensors(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ours: list[ShardedExperts]
) -> Any:
    """PyTorch's own rules, with ordinary tensors taken for copies."""
    parallel, mesh = ours[0].parallel, ours[0].device_mesh
    if func._schema.is_mutable:  # PyTorch 2.8 may gather a copy, and write to that.
        raise RuntimeError(f"{func} cannot change sharded experts in place; {_ADVICE}")
    if func is aten.view.default and len(args[1]) == 1 < args[0].dim():
        raise RuntimeError(
            f"sharded experts cannot be flattened; {_ADVICE}. For DistributedDataParallel, first "
            "call keep_experts_from_ddp on the very module that it wraps"
        )
    if (place := _CUTS.get(func.overloadpacket)) is not None:
        axis = args[place] if place < len(args) else 0
        if axis % args[0].dim() == 0:
            if func is aten.slice.Tensor and _is_whole_slice(parallel.total, *args[2:]):
                return aten.alias(args[0])
            # DTensor would index a gathered copy, and a write to that would be lost.
            raise RuntimeError(f"sharded experts cannot be indexed by expert; {_ADVICE}")

    def operand(tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            return _stock(tensor)
        return DTensor.from_local(tensor.detach(), mesh, [Replicate()])

    def outcome(tensor: DTensor) -> Tensor:
        own = tensor._local_tensor
        is_by_expert = tensor.placements == (Shard(0),) and len(tensor) == parallel.total
        if is_by_expert and (own.is_contiguous() or not func.is_view):
            return ShardedExperts.of(own, parallel)
        if tensor.placements[0].is_replicate() and func.is_view:
            raise RuntimeError(f"{func} would view a gathered copy of sharded experts; {_ADVICE}")
        return tensor if func.is_view or tensor.placements[0].is_shard() else tensor.full_tensor()

    operands, keywords = tree_map_only(Tensor, operand, (args, kwargs))
    return tree_map_only(DTensor, outcome, func(*operands, **keywords))


def _is_whole_slice(size: int, start: Any = 0, end: Any = None, step: int = 1) -> bool:
    return range(size)[start:end:step] == range(size)


def _stock(tensor: DTensor) -> DTensor:
    return DTensor(tensor._local_tensor, tensor._spec, requires_grad=False)


class _ToLocal(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, experts: ShardedExperts) -> Tensor:
        ctx.parallel = experts.parallel
        return experts._local_tensor.detach()

    @staticmethod
    def backward(ctx: Any, d_own: Tensor) -> Tensor:
        return _FromLocal.apply(d_own, ctx.parallel)


class _FromLocal(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, own: Tensor, parallel: ExpertParallel) -> Tensor:
        return ShardedExperts.of(own.detach(), parallel)

    @staticmethod
    def backward(ctx: Any, d_experts: Tensor) -> tuple[Tensor, None]:
        return d_experts.to_local(), None


class _GatherGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.full_tensor() if isinstance(gradient, DTensor) else gradient


# These lists hold exact types. One unknown tensor would put a whole model on the slow loops.
optimizer._foreach_supported_types.append(ShardedExperts)
_foreach_utils._foreach_supported_types.append(ShardedExperts)
# An asynchronous checkpoint's helper process needs the layout, which a file's form lacks.
ForkingPickler.register(ShardedExperts, lambda experts: _stock(experts).__reduce_ex__(2))
