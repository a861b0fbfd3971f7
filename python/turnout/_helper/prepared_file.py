"""Writing a prepared file. docs/dev/formats.md describes it."""

import contextlib
import enum
import errno
import json
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from turnout._core import InputError
from turnout._helper.lines import FaultAt

_HEADER = struct.Struct("<8s5Q")
UNTRAINED = 1 << 31
_RECORD_GOES_ON = 1 << 62


class Kind(enum.IntEnum):
    DOCUMENTS = 0
    CHATS = 1
    PAIRS = 2  # Each record is a chosen chat and then a rejected one.


class PreparedWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._ends = array("Q")
        self._tokens = 0
        self._version = 1  # Earlier releases can read the file unless it needs more.
        file.write(bytes(_HEADER.size))

    def add(self, document: Sequence[int], continues_record: bool = False) -> None:
        if continues_record:
            self._ends[-1] |= _RECORD_GOES_ON
            self._version = 2
        self._file.write(document if isinstance(document, array) else array("I", document))
        self._tokens += len(document)
        self._ends.append(self._tokens)

    def finish(self, kind: int, note: dict[str, Any]) -> None:
        version = 3 if kind == Kind.PAIRS else self._version
        text = json.dumps(note).encode()
        self._file.write(self._ends)
        self._file.write(text)
        self._file.seek(0)
        counts = self._tokens, len(self._ends), len(text)
        self._file.write(_HEADER.pack(b"turnout", version, kind, *counts))
        self._file.flush()
        os.fsync(self._file.fileno())


@contextlib.contextmanager
def writing(source: Path, target: Path) -> Iterator[PreparedWriter]:
    """Names `source` in what goes wrong. The engine removes a target that is left unfinished."""
    try:
        with target.open("wb") as file:
            yield PreparedWriter(file)
    except FaultAt as fault:
        raise InputError(f"{source}, {fault}") from fault
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            f"{source}: tokenising it into {target.parent} failed ({error.strerror}); make room, "
            "or set TURNOUT_CACHE to another folder"
        ) from error
