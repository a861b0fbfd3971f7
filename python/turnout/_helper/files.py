"""The records of a file, by the kind that its name gives."""

from collections.abc import Iterator
from pathlib import Path

from turnout._helper.csv_records import csv_records
from turnout._helper.json_records import json_records
from turnout._helper.lines import COMPRESSIONS, Placed, joined, line_pieces

_DOCUMENT_CHARACTERS = 1 << 22
_PIECE_CHARACTERS = 1 << 20
_ARROW, _JSON, _CSV = (".parquet", ".arrow"), (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")


def _kind_of(path: Path) -> str:
    return Path(path.stem if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def holds_records(path: Path) -> bool:
    """Any other file is plain text."""
    return _kind_of(path) in (*_ARROW, *_JSON, *_CSV)


def read_records(path: Path, keeps_nulls: bool = False) -> Iterator[Placed]:
    """`keeps_nulls` gives Parquet's rows as pyarrow does, for runs that were begun with those."""
    kind = _kind_of(path)
    if kind in _ARROW:
        from turnout._helper.arrow_records import arrow_records

        is_parquet = kind == ".parquet"
        return arrow_records(path, is_parquet, keeps_nulls and is_parquet)
    if kind in _JSON:
        return json_records(line_pieces(path, _PIECE_CHARACTERS))
    if kind in _CSV:
        return csv_records(line_pieces(path, _PIECE_CHARACTERS))
    return _documents(line_pieces(path, _DOCUMENT_CHARACTERS))


def _documents(pieces: Iterator[str]) -> Iterator[Placed]:
    line = 1
    for text in joined(pieces, _DOCUMENT_CHARACTERS):
        yield f"line {line}", text
        line += text.count("\n")
