"""Writing a prepared file. docs/formats.md describes it."""

import json
import os
import struct
from array import array
from typing import Any, BinaryIO

_VERSION = 1
_HEADER = struct.Struct("<8s5Q")
UNTRAINED = 1 << 31


class PreparedWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._ends = array("Q")
        self._tokens = 0
        file.write(bytes(_HEADER.size))

    def add(self, document: list[int]) -> None:
        self._file.write(array("I", document))
        self._tokens += len(document)
        self._ends.append(self._tokens)

    def finish(self, has_chats: bool, note: dict[str, Any]) -> None:
        text = json.dumps(note).encode()
        self._file.write(self._ends)
        self._file.write(text)
        self._file.seek(0)
        self._file.write(
            _HEADER.pack(b"turnout", _VERSION, has_chats, self._tokens, len(self._ends), len(text))
        )
        self._file.flush()
        os.fsync(self._file.fileno())
