"""The records of a file, however it was saved."""

import codecs
import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from turnout._core import InputError

# A record, and where it is: "line 3" or "row 3".
Placed = tuple[str, Any]

_DOCUMENT_CHARACTERS = 1 << 22
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_SPACE = re.compile(r"\s*")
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


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(path: Path) -> Iterator[Placed]:
    kind = kind_of(path)
    if kind == ".parquet":
        return _parquet_rows(path)
    if kind in (".json", ".jsonl", ".ndjson"):
        return _json_records(_lines(path))
    if kind in (".csv", ".tsv"):
        return _table_rows(_lines(path))
    return _documents(_lines(path))


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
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


def _lines(path: Path) -> Iterator[str]:
    """Each ends in a plain newline, if in anything."""
    number = 0
    try:
        with _unpacked(path) as file:
            encoding = _encoding_of(file.read(4096))
            file.seek(0)
            for number, line in enumerate(
                io.TextIOWrapper(file, encoding, errors="surrogateescape"), 1
            ):
                if bad := _UNDECODED.search(line):
                    byte = ord(bad[0]) & 0xFF
                    raise FaultAt(
                        f"line {number}",
                        f"byte 0x{byte:02x} in column {bad.start() + 1} is not UTF-8 text; "
                        "save the file as UTF-8",
                    )
                yield line.lstrip("\ufeff")  # Joined files have a mark at each seam.
    except (UnicodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise FaultAt(
            f"after line {number}", f"it is truncated or damaged ({error}); copy it again"
        ) from error


def _documents(lines: Iterator[str]) -> Iterator[Placed]:
    held: list[str] = []
    size, first = 0, 1
    for number, line in enumerate(lines, 1):
        held.append(line)
        size += len(line)
        if size >= _DOCUMENT_CHARACTERS:
            yield f"line {first}", "".join(held)
            held, size, first = [], 0, number + 1
    if held:
        yield f"line {first}", "".join(held)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise InputError(f"the key {max(names, key=names.count)!r} appears twice; remove one")
    return fields


class _WrittenNumber(float):
    """As text it stays as it was written: 1.10 is not 1.1."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_WrittenNumber)


def _decode(text: str, at: int, line: int) -> tuple[Any, int]:
    """One value from `at`, which is in that line, and where the next may start."""
    try:
        value, end = _DECODER.raw_decode(text, at)
    except json.JSONDecodeError as error:
        place = line + text.count("\n", at, min(error.pos, len(text.rstrip())))
        cause = f"this is not valid JSON ({error.msg.removesuffix(' at')}, column {error.colno})"
        start = "" if place == line else f", in what starts in line {line}"
        raise FaultAt(f"line {place}", cause + start) from error
    except (InputError, ValueError, RecursionError) as error:
        raise FaultAt(f"line {line}", error) from error
    return value, _after_spaces(text, end)


def _after_spaces(text: str, at: int) -> int:
    return cast(re.Match[str], _SPACE.match(text, at)).end()


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(key.strip().lower() in ("role", "from") for key in value)


def _json_records(lines: Iterator[str]) -> Iterator[Placed]:
    """Lines of JSON are streamed. A list, or records of several lines, are read whole."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if line.lstrip()[0] == "[" or line.strip()[-1] in "{[,":
            yield from _json_values(line + "".join(lines), number)
            return
        yield from _json_values(line, number)


def _json_values(text: str, line: int) -> Iterator[Placed]:
    at = _after_spaces(text, 0)
    while at < len(text):
        value, end = _decode(text, at, line)
        if isinstance(value, list) and not (value and _is_message(value[0])):
            if end < len(text) and any(isinstance(item, str) for item in value):
                raise FaultAt(
                    f"line {line}",
                    'a record is a list of texts; name them, as in {"prompt": ..., '
                    '"completion": ...}',
                )
            item_at, item_line = at, line
            for item in value:
                start = _after_spaces(text, item_at + 1)
                item_line += text.count("\n", item_at, start)
                yield f"line {item_line}", item
                item_at = _decode(text, start, item_line)[1]
                item_line += text.count("\n", start, item_at)
        else:
            yield f"line {line}", value
        line += text.count("\n", at, end)
        at = end


def _table_rows(lines: Iterator[str]) -> Iterator[Placed]:
    csv.field_size_limit(sys.maxsize)
    skipped, declared = 0, ""
    for header in lines:
        if hint := re.fullmatch(r'"?sep=(.)"?\s*', header):  # Excel reads and writes this.
            declared = hint[1]
        elif header.strip():
            break
        skipped += 1
    else:
        return
    delimiter = declared or max(",;\t|", key=re.sub('"[^"]*"', "", header).count)
    # A text may start with a space, unless the header shows that all fields do.
    is_spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0
    rows = csv.reader(
        itertools.chain([header], lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=is_spaced,
    )
    names: list[str] = []
    place = f"line {skipped + 1}"
    try:
        for row in rows:
            if not names:
                names = [name.strip() or f"column {i}" for i, name in enumerate(row, 1)]
                _without_repeats([(name.lower(), None) for name in names])
            elif any(cell.strip() for cell in row):
                if len(row) != len(names):
                    raise InputError(
                        f"it has {len(row)} fields, but the header has {len(names)}; put text "
                        f"with {delimiter!r} or a line break in double quotes"
                    )
                yield place, dict(zip(names, row, strict=True))
            place = f"line {skipped + rows.line_num + 1}"
    except csv.Error as error:
        cause = str(error).replace("\t", "\\t")
        raise FaultAt(
            place, f"its quotes do not match ({cause}); within quotes, write a quote twice"
        ) from error
    except InputError as error:
        raise FaultAt(place, error) from error


def _parquet_rows(path: Path) -> Iterator[Placed]:
    import pyarrow
    from pyarrow import parquet

    number = 0
    try:
        with _unpacked(path) as file:
            for batch in parquet.ParquetFile(file).iter_batches(1024):
                for row in batch.to_pylist():
                    number += 1
                    yield f"row {number}", row
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise FaultAt(
            f"after row {number}", f"it is not Parquet, or is damaged ({error}); copy it again"
        ) from error
