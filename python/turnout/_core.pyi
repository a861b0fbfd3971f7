# The module that src/bindings builds. Each `object` is a DLPack capsule, or None.

from collections.abc import Callable, Sequence
from typing import Any

class InputError(ValueError): ...

def version() -> str: ...
def share_threads_with(library: str, /) -> None: ...
def grouped_mm(threads: int, a: object, b: object, offs: object, out: object, /) -> None: ...
def check_offsets(offs: object, rows: int, /) -> None: ...
def sort_routes(chosen: object, order: object, offs: object, /) -> None: ...
def experts_forward(
    threads: int, tensors: dict[str, object], options: dict[str, Any], out: object, /
) -> None: ...
def experts_backward(
    threads: int,
    tensors: dict[str, object],
    options: dict[str, Any],
    d_out: object,
    gradients: dict[str, object],
    /,
) -> None: ...
def train(
    run_file: bytes,
    settings: Sequence[tuple[bytes, bytes]],
    on_step: Callable[[dict[str, Any]], object],
    on_message: Callable[[bytes], object],
    should_stop: Callable[[], bool],
    /,
) -> tuple[bool, int, bytes]: ...
