"""The text of a file, however it was packed and encoded."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

# A record, and where it is: "line 3" or "row 3".
Placed = tuple[str, Any]

_PIECE_CHARACTERS = 1 << 22
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive or an office document; extract it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
    b"\xfd7zXZ": "compressed with xz; unpack it",
    b"BZh91AY": "compressed with bzip2; unpack it",
    b"%PDF-": "a PDF; extract its text",
    b"PAR1\x15": "Parquet; name it .parquet",
    b"version https://git-lfs": "a Git LFS pointer; run 'git lfs pull'",
}


class FaultAt(Exception):
    """What is wrong at a place in the file that is being read."""

    def __init__(self, place: str, cause: object) -> None:
        super().__init__(f"{place}: {cause}")


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        yield (
            cast(IO[bytes], gzip.GzipFile(fileobj=file))
            if file.peek(2)[:2] == b"\x1f\x8b"
            else file
        )


def _encoding_of(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    for signature, kind in _OTHER_KINDS.items():
        if start.startswith(signature):
            raise FaultAt("line 1", f"this is {kind}")
    # With no mark, UTF-16 shows by the zero in every other byte of Latin text.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 8, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def line_pieces(path: Path) -> Iterator[str]:
    """Lines, and a very long one in pieces. Each ends in a plain newline, if in anything."""
    number, column = 1, 1
    try:
        with unpacked(path) as file:
            encoding = _encoding_of(file.read(4096))
            file.seek(0)
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            while piece := text.readline(_PIECE_CHARACTERS):
                if bad := _UNDECODED.search(piece):
                    raise FaultAt(
                        f"line {number}",
                        f"byte 0x{ord(bad[0]) & 0xFF:02x} in column {column + bad.start()} is not "
                        "UTF-8 text; save the file as UTF-8",
                    )
                # Joined files have a mark at each seam.
                yield piece.lstrip("\ufeff") if column == 1 else piece
                number, column = (
                    (number + 1, 1) if piece[-1] == "\n" else (number, column + len(piece))
                )
    except (UnicodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise FaultAt(
            f"after line {number - 1}", f"it is truncated or damaged ({error}); copy it again"
        ) from error
