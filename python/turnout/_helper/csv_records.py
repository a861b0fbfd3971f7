"""The rows of a CSV or TSV file."""

import csv
import itertools
import re
from collections.abc import Iterator

from turnout._core import InputError
from turnout._helper.json_records import without_repeats
from turnout._helper.limits import LONGEST_RECORD, MOST_VALUES, TOO_LONG, TOO_MANY_VALUES
from turnout._helper.lines import FaultAt, Placed

_DELIMITERS = "\t,;|"
_SNIFFED_CHARACTERS = 1024  # The sniffer's time is quadratic.


def _delimiter_in(header: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(_DELIMITERS, key=header.count, reverse=True)
    try:
        return sniffer.sniff(header[:_SNIFFED_CHARACTERS], _DELIMITERS).delimiter
    except csv.Error:  # There is one column.
        return ","


def csv_records(pieces: Iterator[str]) -> Iterator[Placed]:
    number, first, size = 0, 1, 0  # The last line read, and this row's first line and length.

    def whole_lines() -> Iterator[str]:
        nonlocal number, size
        line = ""
        for piece in pieces:
            if (size := size + len(piece)) > LONGEST_RECORD:
                raise InputError(f"{TOO_LONG}, or close its quotes")
            line += piece
            if piece.endswith("\n"):
                number += 1
                yield line
                line = ""
        yield line

    csv.field_size_limit(LONGEST_RECORD)
    lines, header, delimiter = whole_lines(), "", ""
    names: list[str] = []
    try:
        for header in lines:
            if hint := re.fullmatch(r'"?sep=([^"\n])"?\s*', header):  # Excel reads and writes it.
                delimiter = hint[1]
            elif header.strip():
                break
            first += 1
        delimiter = delimiter or _delimiter_in(header)
        # A text may start with a space, unless the header shows that all fields do.
        is_spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0
        lines_of_rows = itertools.chain([header], lines)
        for row in csv.reader(
            lines_of_rows, delimiter=delimiter, skipinitialspace=is_spaced, strict=True
        ):
            if len(row) > MOST_VALUES:
                raise InputError(TOO_MANY_VALUES)
            if not names:
                names = [name.strip() or f"column {i}" for i, name in enumerate(row, 1)]
                without_repeats([(name.lower(), None) for name in names])
            elif any(map(str.strip, row)):
                if len(row) != len(names):
                    raise InputError(
                        f"it has {len(row)} fields, but the header has {len(names)}; put text "
                        f"with {delimiter!r} or a line break in double quotes, and nothing above "
                        "the header"
                    )
                yield f"line {first}", dict(zip(names, row, strict=True))
            first, size = number + 1, 0
    except csv.Error as error:
        cause = str(error).replace("\t", "\\t")
        raise FaultAt(
            f"line {first}",
            f"its quotes do not match ({cause}); within quotes, write a quote twice",
        ) from error
    except InputError as error:
        raise FaultAt(f"line {first}", error) from error
