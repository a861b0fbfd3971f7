"""The records of a JSON file, wherever its lines break.

ijson finds where each record ends and counts its values, and `json` then decodes it. ijson's own
values would not do: it respells 1e-05, and turns half of a surrogate pair into another character.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import ijson

from turnout._core import InputError
from turnout._helper.limits import (
    DEEPEST_NESTING,
    LONGEST_RECORD,
    MOST_VALUES,
    TOO_DEEP,
    TOO_LONG,
    TOO_MANY_VALUES,
)
from turnout._helper.lines import FaultAt, Placed, joined

_BLOCK_CHARACTERS = 1 << 16
_ONES, _MANY_ONES = bytes.maketrans(b"023456789", b"1" * 9), re.compile(b"1" * 8 + b"+")
_UNFINISHED = "\\NaInfity"  # A block that ends in these may have cut a word or an escape in two.
_SPACE, _LIST_END = re.compile(r"\s*"), re.compile(r"[\s\[]*\]?")
# What comes before a record: outside a list, as a list's first, and as a later one.
_ALONE, _FIRST, _LATER = _SPACE, re.compile(r"\s*\[?\s*"), re.compile(r"[\s,]*")
_LIST_OF_TEXTS = 'a record is a list of texts; name them, as in {"prompt": ..., "completion": ...}'


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InputError(f"the key {name[:200]!r} appears twice; remove one")
    return fields


class WrittenNumber(float):
    """As text it stays as it was written: 1.10 is not 1.1."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


DECODER = json.JSONDecoder(object_pairs_hook=without_repeats, parse_float=WrittenNumber)


class _Unread:
    """The text that ijson has been given, from the end of the last record."""

    def __init__(self) -> None:
        self.text, self.at, self.line = "", 0, 1
        self.gap = _ALONE
        self._dropped = 0  # Characters of the text's first line.
        self._later: list[str] = []  # Joining each block to a long record would be quadratic.

    def events(self, pieces: Iterator[str]) -> Iterator[list[tuple[str, Any]]]:
        events = ijson.sendable_list()
        parser, kept = ijson.basic_parse_coro(events, multiple_values=True), ""
        # A last space finishes a number, and a word that was kept back.
        for block in itertools.chain(joined(pieces, _BLOCK_CHARACTERS), " "):
            if len(self.text) - self.at + sum(map(len, self._later)) > LONGEST_RECORD:
                self.skip(_SPACE)
                if len(self.text) - self.at > LONGEST_RECORD + _BLOCK_CHARACTERS:
                    raise InputError(TOO_LONG)
            self._later.append(block)
            block = kept + block
            kept = block[-16:][len(block[-16:].rstrip(_UNFINISHED)) :]
            try:
                if block != kept:  # To ijson, no bytes are the end of the file.
                    parser.send(_outline(block.removesuffix(kept)))
            except (ijson.JSONError, ArithmeticError) as error:
                yield events
                raise self._fault() from error
            yield events
            events.clear()
        self.skip(_SPACE)
        if self.at < len(self.text) or self.gap is not _ALONE:
            raise self._fault()

    def skip(self, gap: re.Pattern[str]) -> None:
        if self._later:
            self._dropped = self._column(self.at) - 1
            self.text, self.at, self._later = "".join([self.text[self.at :], *self._later]), 0, []
        if found := gap.match(self.text, self.at):
            self.line += found[0].count("\n")
            self.at = found.end()

    def record(self) -> Placed:
        self.skip(self.gap)
        place, start = f"line {self.line}", self.at
        try:
            value, self.at = DECODER.raw_decode(self.text, start)
        except (InputError, ValueError) as error:
            self.gap = _ALONE
            raise self._fault() from error
        if self.at - start > LONGEST_RECORD:
            raise FaultAt(place, TOO_LONG)
        self.line += self.text.count("\n", start, self.at)
        return place, value

    def peek(self) -> Any:
        self.skip(_SPACE)
        before = self.at, self.line
        _, value = self.record()
        self.at, self.line = before
        return value

    def _column(self, at: int) -> int:
        newline = self.text.rfind("\n", 0, at)
        return at - newline + (self._dropped if newline < 0 else 0)

    def _fault(self) -> FaultAt:
        """In the words of `json`, since ijson does not say where."""
        self.skip(_SPACE)
        context = "[[]" if self.gap is _LATER else ""
        try:
            DECODER.raw_decode(context + self.text[self.at :].rstrip(" \n"))
            cause: object = "this is not valid JSON"
        except json.JSONDecodeError as error:
            at = self.at + error.pos - len(context)
            line = self.line + error.lineno - 1
            self.skip(self.gap)
            start = f", in what starts in line {self.line}" if self.line < line else ""
            found = self.text[at : at + 20].partition("\n")[0].strip()
            cause = error.msg.removesuffix(" at") + (f" at {found!r}" if found else "")
            cause = f"{cause}, column {self._column(at)}"
            return FaultAt(f"line {line}", f"this is not valid JSON ({cause}){start}")
        except (InputError, ValueError, RecursionError) as error:
            cause = error
        self.skip(self.gap)
        return FaultAt(f"line {self.line}", cause)


def _outline(text: str) -> bytes:
    """The same structure, without what ijson refuses, or the 4,301 digits on which it crashes."""
    shown = _MANY_ONES.sub(b"1", text.encode("ascii", "replace").translate(_ONES))
    return shown.replace(b"\\u", b"\\n").replace(b"NaN", b"null").replace(b"Infinity", b"1")


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(key.strip().lower() in ("role", "from") for key in value)


def json_records(pieces: Iterator[str]) -> Iterator[Placed]:
    """A list of messages is one chat. Any other list that stands alone is a list of records."""
    unread = _Unread()
    depth = outside = values = 0  # `outside` is the depth between records.
    texts_at = ""  # Where a list held plain texts.
    try:
        for events in unread.events(pieces):
            for event, _ in events:
                if event == "map_key":
                    continue
                if texts_at and depth == 0:
                    raise FaultAt(texts_at, _LIST_OF_TEXTS)
                if event == "end_map" or event == "end_array":
                    depth -= 1
                elif (values := values + 1) > MOST_VALUES:
                    raise InputError(TOO_MANY_VALUES)
                elif event == "start_map" or event == "start_array":
                    if depth == 0 and event == "start_array":
                        unread.gap, depth, outside, values = _FIRST, 1, 1, 0
                        continue
                    if (depth := depth + 1) > outside + DEEPEST_NESTING:
                        raise InputError(TOO_DEEP)
                if depth == outside:
                    if unread.gap is _FIRST and _is_message(unread.peek()):
                        unread.gap, outside = _ALONE, 0
                        continue
                    place, record = unread.record()
                    yield place, record
                    unread.gap, values = _LATER if outside else _ALONE, 0
                    if outside and event == "string":
                        texts_at = texts_at or place
                elif depth < outside:
                    unread.skip(_LIST_END)
                    unread.gap, outside = _ALONE, 0
    except InputError as error:
        unread.skip(unread.gap)
        raise FaultAt(f"line {unread.line}", error) from error
