"""The bytes and the text of a file."""

import codecs
import contextlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from turnout._helper.progress import open_with_bar

# Arrow's own allocator reserves a gigabyte of address space, which no limit on memory could see
# into. It is chosen when pyarrow is first imported.
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")

# A record, and where it is: "line 3" or "row 3".
Placed = tuple[str, Any]

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_UNDECODED = re.compile("[\0\udc80-\udcff]")


class FaultAt(Exception):
    """What is wrong at a place in the file that is being read."""

    def __init__(self, place: str, cause: object) -> None:
        super().__init__(f"{place}: {cause}")


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedReader]:
    with open_with_bar(path, "tokenising") as file:
        if compression := COMPRESSIONS.get(path.suffix.lower()):
            import pyarrow

            yield io.BufferedReader(pyarrow.CompressedInputStream(file, compression))
        else:
            yield file


def _is_text(piece: str) -> bool:
    """Several times as fast as searching for what is not."""
    try:
        return b"\0" not in piece.encode()
    except UnicodeError:
        return False


def line_pieces(path: Path, longest: int) -> Iterator[str]:
    """Lines, and a longer one in pieces. Each ends in a plain newline, if in anything."""
    number, column = 1, 1
    try:
        with unpacked(path) as file:
            is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8", "surrogateescape")
            while piece := text.readline(longest):
                if not _is_text(piece) and (bad := _UNDECODED.search(piece)):
                    raise FaultAt(
                        f"line {number}",
                        f"byte 0x{ord(bad[0]) & 0xFF:02x} in column {column + bad.start()} is not "
                        "UTF-8 text; save the file as UTF-8 or, if it is not text, end its name "
                        "in what it is: .gz, .zst, .parquet or .arrow",
                    )
                if number == 1 and piece.startswith("version https://git-lfs"):
                    raise FaultAt("line 1", "this is a Git LFS pointer; run 'git lfs pull'")
                # Joined files have a mark at each seam.
                yield piece.lstrip("\ufeff") if column == 1 else piece
                number, column = (
                    (number + 1, 1) if piece[-1] == "\n" else (number, column + len(piece))
                )
    except (UnicodeError, OSError) as error:
        raise damage(f"after line {number - 1}", "what its name says", error) from error


def joined(pieces: Iterator[str], least: int) -> Iterator[str]:
    """As few pieces at a time as have `least` characters, and then the rest."""
    held: list[str] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= least:
            yield "".join(held)
            held, size = [], 0
    if held:
        yield "".join(held)


def damage(place: str, kind: str, error: Exception) -> Exception:
    """pyarrow raises OSError for wrong contents too, but only the system's has a number."""
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, error.filename)
    cause = " ".join(str(error).split())
    return FaultAt(place, f"it is truncated, damaged or not {kind} ({cause}); copy it again")
