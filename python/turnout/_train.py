"""The C++ trainer."""

import contextlib
import json
import numbers
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from turnout import _core
from turnout._threads import share_torch_threads

_STOPPED_EARLY = 75
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """One optimiser step. `step` counts from 1, and `steps` is the length of the whole run.

    `metrics` is the step's whole line of metrics.jsonl.
    """

    step: int
    steps: int
    loss: float
    aux_loss: float
    grad_norm: float
    lr: float
    tokens_per_s: float
    seconds_left: float
    val_loss: float | None
    metrics: dict[str, Any] = field(default_factory=dict, hash=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """If the run is not `finished`, the same call again resumes it. `model` is a folder.

    With LoRA it is the adapter's.
    """

    finished: bool
    step: int
    model: Path


def train(
    run_file: str | os.PathLike[str] | None = None,
    /,
    *,
    on_step: Callable[[StepReport], object] | None = None,
    on_message: Callable[[str], object] | None = None,
    should_stop: Callable[[], object] | None = None,
    **settings: object,
) -> TrainResult:
    """Train a model or resume a run, as `turnout train` does.

        turnout.train(data="some.txt", steps=500, optimizer={"lr": 3e-3})

    `settings` override those of the TOML `run_file`. Write `from` as `from_`. None means not set.
    Without `on_step` and `on_message`, progress (with its bars) and notices are printed.

    The run saves and stops after the step in which `should_stop` returns true. It does the same on
    Ctrl-C or when a callback raises, and then that exception is raised. SIGTERM, SIGHUP and
    SIGUSR1 raise SystemExit(75) in the same way, unless the program handles them itself.
    """
    callbacks = {"on_step": on_step, "on_message": on_message, "should_stop": should_stop}
    for name, callback in callbacks.items():
        if callback is not None and not callable(callback):
            raise TypeError(f"{name} must be a function, not {type(callback).__name__}")
    if not isinstance(run_file, str | os.PathLike | None):
        raise TypeError("the first argument is a run file's path; give settings by name")

    def show_step(fields: dict[str, Any], line: bytes) -> None:
        if on_step is not None:
            on_step(StepReport(**fields))
        elif line:
            print_message(line.decode())

    def show_message(message: bytes, is_warning: bool) -> None:
        text = message.decode(errors="replace")
        if on_message is not None:
            on_message(text)
        else:
            print_message(text, is_warning)

    given = list(_flatten("", settings))
    # Names come first: another trainer's argument, such as peft_config, may hold any object.
    _core.require_settings([os.fsencode(name) for name, _ in given])
    share_with_engine()
    with _noting_signals() as received:
        finished, step, model = _core.train(
            b"" if run_file is None else _encode("the run file", run_file),
            [(os.fsencode(name), text) for name, value in given for text in _texts(name, value)],
            show_step,
            show_message,
            lambda: bool(received or (should_stop is not None and should_stop())),
            lambda: bool(received),
            on_step is None,
        )
    if received:
        raise SystemExit(_STOPPED_EARLY)
    return TrainResult(finished=finished, step=step, model=Path(os.fsdecode(model)))


def share_with_engine() -> None:
    """Has the engine run on PyTorch's threads, and start this Python as its helper."""
    share_torch_threads()
    _core.prefer_python(os.fsencode(sys.executable or ""), os.fsencode(Path(__file__).parents[1]))


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Takes over the signals that would end the process. Only the main thread may."""
    received: list[int] = []
    taken = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
        if threading.current_thread() is threading.main_thread()
        and signal.getsignal(number) is signal.SIG_DFL
    ]
    for number in taken:
        signal.signal(number, lambda arrived, _: received.append(arrived))
    try:
        yield received
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _flatten(prefix: str, settings: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for key, value in settings.items():
        name = "from" if key == "from_" else f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _flatten(f"{name}.", value)
        elif value is not None and prefix.startswith("sharding."):
            yield name, json.dumps(value)
        elif value is not None:
            yield name, value


def _texts(name: str, value: object) -> list[bytes]:
    values = value if isinstance(value, list | tuple) else [value]
    if not values:
        raise _core.InputError(f"{name} is an empty list; leave it out")
    return [_encode(name, each) for each in values]


def _encode(name: str, value: object) -> bytes:
    if isinstance(value, bool | numbers.Real):
        return str(value).lower().encode()
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be text, a path or a number, not {type(value).__name__}")
    text = os.fsencode(value)
    if b"\0" in text:
        raise _core.InputError(f"{name} has a null character in it")
    return text


def print_message(message: str, is_warning: bool = False) -> None:
    message = _CONTROL_CODE.sub("?", message)
    print(message, file=sys.stderr if is_warning else sys.stdout, flush=True)
