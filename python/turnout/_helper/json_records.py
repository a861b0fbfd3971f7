"""The records of a JSON file, read one at a time wherever its lines break."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

from turnout._core import InputError
from turnout._helper.limits import (
    DEEPEST_NESTING,
    LONGEST_RECORD,
    MOST_VALUES,
    TOO_DEEP,
    TOO_LONG,
    TOO_MANY_VALUES,
)
from turnout._helper.lines import FaultAt, Placed

_SPACE = re.compile(r"\s*")
_READ_AHEAD = 1 << 16
# An error so near the end of what has been read may be a word or an escape that was cut.
_LONGEST_WORD = 16


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InputError(f"the key {name[:200]!r} appears twice; remove one")
    return fields


class _WrittenNumber(float):
    """As text it stays as it was written: 1.10 is not 1.1."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats, parse_float=_WrittenNumber)


def _excess_of(value: Any) -> str:
    """The limit on nesting or on values that it passes, if any."""
    level, values = [value], 1
    for _ in range(DEEPEST_NESTING):
        level = [
            item
            for each in level
            if isinstance(each, dict | list)
            for item in (each.values() if isinstance(each, dict) else each)
        ]
        if (values := values + len(level)) > MOST_VALUES:
            return TOO_MANY_VALUES
        if not level:
            return ""
    return TOO_DEEP if any(isinstance(each, dict | list) for each in level) else ""


def _excess_of_unfinished(text: str) -> str:
    if len(text) > LONGEST_RECORD:
        return TOO_LONG
    outside_quotes = text.replace("\\\\", "").replace('\\"', "").split('"')[::2]
    marks = sum(part.count(",") + part.count("[") for part in outside_quotes)
    # An empty list is one value, with a bracket and a comma.
    return TOO_MANY_VALUES if marks > 2 * MOST_VALUES else ""


class _Cursor:
    """A place in the file, which holds little more of it than the next value."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._text, self._at = "", 0
        self.line, self._column, self.passed = 1, 1, 0

    def _read_more(self) -> bool:
        held = [self._text[self._at :]]
        wanted = min(max(len(held[0]), _READ_AHEAD), LONGEST_RECORD + 1 - len(held[0]))
        for piece in self._pieces:
            held.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        if len(held) > 1:
            self._text, self._at = "".join(held), 0
        return len(held) > 1

    def _move_to(self, end: int) -> None:
        newline = self._text.rfind("\n", self._at, end)
        self._column = self._column + end - self._at if newline < 0 else end - newline
        self.line += self._text.count("\n", self._at, end)
        self.passed += end - self._at
        self._at = end

    def peek(self) -> str:
        """The next character that is not a space; none at the end."""
        while True:
            self._move_to(cast(re.Match[str], _SPACE.match(self._text, self._at)).end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        if is_next := self.peek() == mark:
            self._move_to(self._at + 1)
        return is_next

    def invalid(self, cause: str, first_line: int) -> FaultAt:
        start = "" if self.line == first_line else f", in what starts in line {first_line}"
        return FaultAt(
            f"line {self.line}", f"this is not valid JSON ({cause}, column {self._column}){start}"
        )

    def record(self) -> Placed:
        self.peek()
        first_line = self.line
        place = f"line {first_line}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                is_open_text = error.msg.startswith("Unterminated")
                if is_open_text or error.pos > len(self._text) - _LONGEST_WORD:
                    if excess := _excess_of_unfinished(self._text[self._at :]):
                        raise FaultAt(place, excess) from None
                    if self._read_more():
                        continue
                self._move_to(max(min(error.pos, len(self._text.rstrip())), self._at))
                raise self.invalid(error.msg.removesuffix(" at"), first_line) from error
            except RecursionError as error:
                raise FaultAt(place, TOO_DEEP) from error
            except (InputError, ValueError) as error:
                raise FaultAt(place, error) from error
        if excess := TOO_LONG if end - self._at > LONGEST_RECORD else _excess_of(value):
            raise FaultAt(place, excess)
        self._move_to(end)
        return place, value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(key.strip().lower() in ("role", "from") for key in value)


def _items(cursor: _Cursor) -> Iterator[Placed]:
    """Of the list that has just been opened."""
    first_line = cursor.line
    if cursor.take("]"):
        return
    yield cursor.record()
    while cursor.take(","):
        yield cursor.record()
    if not cursor.take("]"):
        raise cursor.invalid("Expecting ',' or ']'", first_line)


def _records_of_list(cursor: _Cursor) -> Iterator[Placed]:
    """A list of messages is one chat. Any other is a list of records."""
    start, opened_at = f"line {cursor.line}", cursor.passed
    chat: list[Any] = []
    has_text = False
    for number, (place, item) in enumerate(_items(cursor)):
        if chat or (number == 0 and _is_message(item)):
            chat.append(item)
            if cursor.passed - opened_at > LONGEST_RECORD:
                raise FaultAt(start, TOO_LONG)
        else:
            has_text |= isinstance(item, str)
            yield place, item
    if chat:
        yield start, chat
    if has_text and cursor.peek():
        raise FaultAt(
            start,
            'a record is a list of texts; name them, as in {"prompt": ..., "completion": ...}',
        )


def json_records(pieces: Iterator[str]) -> Iterator[Placed]:
    cursor = _Cursor(pieces)
    while cursor.peek():
        if cursor.take("["):
            yield from _records_of_list(cursor)
        else:
            yield cursor.record()
