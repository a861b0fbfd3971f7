"""The records of a file, however it was saved."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from turnout._core import InputError
from turnout._helper.json_records import json_records, without_repeats
from turnout._helper.limits import LONGEST_RECORD, TOO_LONG
from turnout._helper.lines import FaultAt, Placed, line_pieces, unpacked

_DOCUMENT_CHARACTERS = 1 << 22
_PARQUET_ROWS = 16  # They are decoded before their size is known.


def read_records(path: Path) -> Iterator[Placed]:
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind == ".parquet":
        return _parquet_rows(path)
    if kind in (".json", ".jsonl", ".ndjson"):
        return json_records(line_pieces(path))
    if kind in (".csv", ".tsv"):
        return _table_rows(_TableLines(line_pieces(path)))
    return _documents(line_pieces(path))


def _documents(pieces: Iterator[str]) -> Iterator[Placed]:
    held: list[str] = []
    size, first = 0, 1
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= _DOCUMENT_CHARACTERS:
            text = "".join(held)
            yield f"line {first}", text
            held, size, first = [], 0, first + text.count("\n")
    if held:
        yield f"line {first}", "".join(held)


class _TableLines:
    """Whole lines, of at most a record's length since `size` was last set to 0."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._number = pieces, 0
        self.size = 0

    def __iter__(self) -> "_TableLines":
        return self

    def __next__(self) -> str:
        self._number += 1
        line = ""
        for piece in self._pieces:
            self.size += len(piece)
            if self.size > LONGEST_RECORD:
                raise FaultAt(f"line {self._number}", f"{TOO_LONG}, or close its quotes")
            line += piece
            if piece.endswith("\n"):
                break
        if not line:
            raise StopIteration
        return line


def _table_rows(lines: _TableLines) -> Iterator[Placed]:
    csv.field_size_limit(LONGEST_RECORD)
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
                without_repeats([(name.lower(), None) for name in names])
            elif any(cell.strip() for cell in row):
                if len(row) != len(names):
                    raise InputError(
                        f"it has {len(row)} fields, but the header has {len(names)}; put text "
                        f"with {delimiter!r} or a line break in double quotes"
                    )
                yield place, dict(zip(names, row, strict=True))
            place = f"line {skipped + rows.line_num + 1}"
            lines.size = 0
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
        with unpacked(path) as file:
            for batch in parquet.ParquetFile(file).iter_batches(_PARQUET_ROWS):
                for row in batch.to_pylist():
                    number += 1
                    yield f"row {number}", row
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise FaultAt(
            f"after row {number}", f"it is not Parquet, or is damaged ({error}); copy it again"
        ) from error
