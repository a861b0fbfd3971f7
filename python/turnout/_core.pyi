# The module that src/bindings builds. Each `object` is a DLPack capsule, or None.

from collections.abc import Callable, Sequence
from typing import Any

class InputError(ValueError): ...

def version() -> str: ...
def share_threads_with(library: str, /) -> None: ...
def report_faults(place: object, /) -> None: ...
def grouped_mm(
    place: object, a: object, b: object, offsets: object, out: object, accumulates: bool, /
) -> None: ...
def check_offsets(offsets: object, rows: int, /) -> None: ...
def sort_routes(place: object, chosen: object, order: object, offsets: object, /) -> None: ...
def experts_forward(
    place: object, tensors: dict[str, object], options: dict[str, Any], out: object, /
) -> None: ...
def experts_backward(
    place: object,
    tensors: dict[str, object],
    options: dict[str, Any],
    d_out: object,
    gradients: dict[str, object],
    /,
) -> None: ...

class Gate:
    def __init__(
        self, settings: str, experts: int, top_k: int, has_bias: bool, training: bool, /
    ) -> None: ...
    @property
    def has_constant_weights(self) -> bool: ...
    def forward(
        self, threads: int, tensors: dict[str, object], length: int, seed: int, /
    ) -> None: ...
    def backward(
        self,
        threads: int,
        tensors: dict[str, object],
        length: int,
        seed: int,
        d_aux_loss: float,
        d_z_loss: float,
        /,
    ) -> None: ...

def jitter(threads: int, x: object, spread: float, seed: int, out: object, /) -> None: ...
def update_router_bias(counts: object, rate: float, bias: object, /) -> None: ...
def prefer_python(python: bytes, folder: bytes) -> None: ...
def train(
    run_file: bytes,
    settings: Sequence[tuple[bytes, bytes]],
    on_step: Callable[[dict[str, Any], bytes], object],  # With a progress line, if one is due.
    on_message: Callable[[bytes], object],
    should_stop: Callable[[], bool],
    /,
) -> tuple[bool, int, bytes]: ...
