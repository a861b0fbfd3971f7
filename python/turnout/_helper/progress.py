"""Telling the engine how far a request has come. The engine draws the bar."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

_MOST_BYTES_BETWEEN_REPORTS = 1 << 20
_listeners: list[Callable[[dict[str, object]], None]] = []


def listen(listener: Callable[[dict[str, object]], None]) -> None:
    _listeners.append(listener)


def report(task: str, done: int, total: int) -> None:
    """In bytes. A request has one bar, which its first report names. Any thread may call this."""
    for listener in _listeners:
        listener({"task": task, "done": done, "total": total})


class _ReportingFile(io.FileIO):
    """Counts the bytes that are read, because Parquet and Arrow are not read in order."""

    def __init__(self, path: Path, task: str) -> None:
        super().__init__(os.fspath(path))
        self._task, self._size = task, os.fstat(self.fileno()).st_size
        self._done = self._due = 0

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self._done += count
        if self._done >= self._due:
            self._due = self._done + min(self._size // 1000, _MOST_BYTES_BETWEEN_REPORTS)
            report(self._task, self._done, self._size)
        return count


def open_with_bar(path: Path, verb: str) -> io.BufferedReader:
    return io.BufferedReader(_ReportingFile(path, f"{verb} {path.name}"))
