"""Arrow's values as JSON would have held them, and their size."""

import itertools
from typing import Any

import pyarrow
from pyarrow import compute, types

from turnout._core import InputError
from turnout._helper.json_records import DECODER, WrittenNumber, without_repeats
from turnout._helper.limits import DEEPEST_NESTING, TOO_DEEP

_TEXTS = (pyarrow.string(), pyarrow.large_string())
_BINARIES = (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view())


class NotText:
    """A value that has no one spelling, such as a time or an image. Only its use is refused."""

    def __init__(self, kind: object) -> None:
        self._kind = kind

    def __repr__(self) -> str:
        raise InputError(f"a value that it uses is {self._kind}; store it as a string")


def _unwrapped(array: pyarrow.Array) -> pyarrow.Array:
    if isinstance(array, pyarrow.ExtensionArray):
        return _unwrapped(array.storage)
    if types.is_dictionary(array.type):
        return _unwrapped(array.dictionary).take(array.indices)
    if types.is_run_end_encoded(array.type):
        return _unwrapped(compute.run_end_decode(array))
    # polars writes these, and few of Arrow's kernels take them.
    if types.is_string_view(array.type):
        return array.cast(pyarrow.large_string())
    if types.is_map(array.type):
        entry = pyarrow.struct([array.type.key_field, array.type.item_field])
        return array.cast(pyarrow.list_(entry))
    return array


def _is_list(array: pyarrow.Array) -> bool:
    return types.is_nested(array.type) and hasattr(array.type, "value_type")


def size_of(array: pyarrow.Array, depth: int = 1) -> tuple[int, int]:
    """How many values it has at all depths, and how many characters at least."""
    array = _unwrapped(array)
    if array.type in _TEXTS:
        return len(array), compute.sum(compute.utf8_length(array)).as_py() or 0
    if not (_is_list(array) or types.is_struct(array.type)):
        return len(array), array.nbytes // 4
    if depth > DEEPEST_NESTING:
        raise InputError(TOO_DEEP)
    parts = [array.flatten()] if _is_list(array) else array.flatten()
    sizes = [size_of(part, depth + 1) for part in parts]
    return len(array) + sum(size[0] for size in sizes), sum(size[1] for size in sizes)


def objects_of(array: pyarrow.StructArray, drops_nulls: bool) -> list[dict[str, Any]]:
    """A struct has the keys of all its column's objects, and null for those that one lacked."""
    columns = without_repeats(
        [(field.name, part) for field, part in zip(array.type, array.flatten(), strict=True)]
    )
    objects: list[dict[str, Any]] = [{} for _ in range(len(array))]
    for name, column in columns.items():
        for each, value in zip(objects, _values_of(column), strict=True):
            if value is not None or not drops_nulls:
                each[name] = value
    return objects


def _values_of(array: pyarrow.Array) -> list[Any]:
    kind = array.type
    array = _unwrapped(array)
    if isinstance(kind, pyarrow.JsonType):
        return [None if text is None else DECODER.decode(text) for text in array.to_pylist()]
    if types.is_struct(array.type):
        return _unless_null(array, objects_of(array, drops_nulls=True))
    if _is_list(array):
        flat = array.flatten()
        lengths = compute.list_value_length(array).to_pylist()
        if types.is_map(kind):
            keys, items = map(_values_of, flat.flatten())
            pairs = zip(map(str, keys), items, strict=True)
            maps = [without_repeats(list(itertools.islice(pairs, n or 0))) for n in lengths]
            return _unless_null(array, maps)
        values = iter(_values_of(flat))
        return [None if n is None else list(itertools.islice(values, n)) for n in lengths]
    return _scalars_of(array)


def _scalars_of(array: pyarrow.Array) -> list[Any]:
    kind = array.type
    if kind in _BINARIES:
        return [None if raw is None else _decoded(raw) for raw in array.to_pylist()]
    if types.is_date(kind):
        return list(array.cast(pyarrow.string()).to_pylist())
    if types.is_decimal(kind):
        return [None if n is None else WrittenNumber(f"{n:f}") for n in array.to_pylist()]
    if types.is_float32(kind):  # Widened as a number, 0.1 would be 0.10000000149011612.
        return list(array.cast(pyarrow.string()).cast(pyarrow.float64()).to_pylist())
    if kind in _TEXTS or (types.is_primitive(kind) and not types.is_temporal(kind)):
        return list(array.to_pylist())
    return _unless_null(array, [NotText(f"of the type {kind}")] * len(array))


def _decoded(raw: bytes) -> str | NotText:
    try:
        return raw.decode()
    except UnicodeError:
        return NotText("binary, and not UTF-8 text")


def _unless_null(array: pyarrow.Array, values: list[Any]) -> list[Any]:
    if not array.null_count:
        return values
    is_valid = array.is_valid().to_pylist()
    return [value if is_there else None for value, is_there in zip(values, is_valid, strict=True)]
