"""What the engine asks of Python's libraries. src/io/python_helper.h is the other side."""

import contextlib
import functools
import json
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnout._core import InputError
from turnout._helper import progress

if TYPE_CHECKING:
    from turnout._helper.tokenizer import ModelTokenizer

PROTOCOL = 4


class _Requests:
    """Each method imports what it needs, so that only that must be installed."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say

    def fetch(self, id: str, part: str) -> list[int]:
        from turnout._helper.hub import fetch

        return list(os.fsencode(fetch(id, part)))

    def fetch_files(self, id: str, names: list[str]) -> list[int]:
        from turnout._helper.hub import fetch_files

        return list(os.fsencode(fetch_files(id, names)))

    def load_tracker(self, name: str) -> None:
        from turnout._helper.trackers import load

        self._tracker = load(name, self._say)

    def track(self, request: dict[str, Any]) -> object:
        return getattr(self._tracker, request.pop("action"))(**request)

    def open(self, files: dict[str, str], model_type: str, date: str, rules: int) -> None:
        """`rules` is 1 for a run that must get the tokens that it got under those rules."""
        self._files, self._model_type, self._date, self._rules = files, model_type, date, rules
        vars(self).pop("tokenizer", None)

    @functools.cached_property
    def tokenizer(self) -> "ModelTokenizer":
        from turnout._helper.tokenizer import ModelTokenizer

        return ModelTokenizer(self._files, self._model_type, self._date)

    def prepare(
        self, source: list[int], target: list[int], columns: list[str], origin: dict[str, str]
    ) -> None:
        if self._rules == 1:
            from turnout._helper import rules_v1

            tokenizer = rules_v1.Tokenizer(self._files, self._model_type, self._date)
            rules_v1.prepare(_path(source), _path(target), tokenizer, columns, origin)
        else:
            from turnout._helper.prepare import prepare

            prepare(_path(source), _path(target), self.tokenizer, columns, origin)

    def portable(self, model_type: str) -> dict[str, str]:
        from turnout._helper.tokenizer_files import portable

        return portable(self._files, self._model_type, model_type)

    def adopt(self, files: dict[str, str], source_type: str, model_type: str) -> dict[str, object]:
        from turnout._helper.tokenizer_files import adopt

        return adopt(files, source_type, model_type)

    def open_prompts(self, source: list[int], records: list[str], form: dict[str, Any]) -> None:
        from turnout._helper.prompts import PromptEncoder

        encoder = PromptEncoder(self.tokenizer, **form)
        self._prompts = encoder.of_file(_path(source)) if source else encoder.of_json(records)

    def next_prompt(self) -> dict[str, Any] | None:
        return next(self._prompts, None)

    def split_reply(self, ids: list[int]) -> tuple[str, str]:
        from turnout._helper.prompts import split_reply

        return split_reply(self.tokenizer.decode(ids), self.tokenizer)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def end_tokens(self, as_chat: bool) -> list[int]:
        tokenizer = self.tokenizer
        if not as_chat:
            return tokenizer.end_tokens
        ends = dict.fromkeys((tokenizer.dialect().end_of_turn, tokenizer.dialect().end_of_call))
        return tokenizer.end_tokens + [token for end in ends for token in tokenizer.ids_of(end)]


def _path(letters: list[int]) -> Path:
    return Path(os.fsdecode(bytes(letters)))


def _answer(requests: _Requests, request: dict[str, Any]) -> tuple[str, object]:
    try:
        return "result", getattr(requests, request.pop("do"))(**request)
    except InputError as error:
        return "refusal", str(error)
    except ModuleNotFoundError as error:
        return (
            "refusal",
            f"this needs the Python package {error.name}; run: {sys.executable} -m pip "
            "install transformers jinja2 huggingface_hub ijson pyarrow",
        )
    except Exception as error:
        return "failure", f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def _signals_unwind() -> Iterator[None]:
    """So that temporary files are removed. Later on, an exception would be printed."""

    def handle(handler: Callable[..., None] | signal.Handlers) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) is not signal.SIG_IGN:  # A tracker's process ignores them.
                signal.signal(number, handler)

    try:
        handle(lambda *_: sys.exit(1))
        yield
    finally:
        handle(signal.SIG_DFL)


def serve() -> None:
    """Answers each line on standard input, which is a socket, until it closes."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # transformers would take seconds to import PyTorch, and then say that it cannot find it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_VERBOSITY"] = "critical"
    warnings.simplefilter("ignore")
    sending = threading.Lock()
    with socket.socket(fileno=0) as engine, engine.makefile("rb") as lines:

        def send(key: str, value: object) -> None:
            line = json.dumps({key: value}, ensure_ascii=False).encode(errors="replace") + b"\n"
            try:
                with sending:
                    engine.sendall(line)
            except OSError:
                sys.exit(1)

        send("protocol", PROTOCOL)
        progress.listen(lambda state: send("progress", state))
        requests = _Requests(lambda message: send("message", message))
        for line in lines:
            with _signals_unwind():
                answer = _answer(requests, json.loads(line))
            send(*answer)
