"""Tokenising texts of which only some spans are trained, in memory that does not grow with them."""

import bisect
from array import array
from collections.abc import Iterator
from typing import Any

from turnout._core import InputError
from turnout._helper.prepared_file import UNTRAINED

Span = tuple[int, int]

# tokenizers takes about 200 bytes for each character of the text that it is given.
WINDOW = 1 << 16
LONGEST_WINDOW = 1 << 20
_OVERLAP_SHARE = 32


def encode_all(
    tokenizer: Any, texts: list[tuple[str, list[Span] | None]]
) -> Iterator["array[int]"]:
    """Each text comes with its trained spans, or with None if all of it is trained."""
    short = iter(tokenizer.encode_batch([text for text, _ in texts if len(text) <= WINDOW]))
    for text, spans in texts:
        if len(text) > WINDOW:
            yield _encode_long(tokenizer, text, spans)
        elif spans is None:
            yield array("I", next(short).ids)
        else:
            yield array("I", _masked(next(short), spans, 0))


def _masked(encoding: Any, spans: list[Span], shift: int) -> list[int]:
    """A token is trained if any of it lies in a span. The encoding's text starts at `shift`."""
    ids, place = encoding.ids, encoding.token_to_chars
    tokens, numbers = [token | UNTRAINED for token in ids], range(len(ids))
    for start, end in spans:
        first = bisect.bisect_right(numbers, start - shift, key=lambda i: place(i)[1])
        last = bisect.bisect_left(numbers, end - shift, first, key=lambda i: place(i)[0])
        tokens[first:last] = ids[first:last]
    return tokens


def _between(encoding: Any, shift: int, start: int, end: int) -> tuple[int, list[tuple[int, ...]]]:
    """The first of the tokens that start between two places, and each with its own places."""
    ids, place = encoding.ids, encoding.token_to_chars
    first, last = (
        bisect.bisect_left(range(len(ids)), each - shift, key=lambda i: place(i)[0])
        for each in (start, end)
    )
    return first, [(ids[i], *(each + shift for each in place(i))) for i in range(first, last)]


def _is_settled(tokenizer: Any, encoding: Any, first: int, count: int) -> bool:
    """Whether text past these tokens cannot change those before them.

    Unigram takes the best split of a whole word, so a word's end can change its start.
    """
    if type(tokenizer.model).__name__ != "Unigram" or count == 0:
        return True
    return bool(encoding.token_to_word(first) != encoding.token_to_word(first + count - 1))


def _encode_long(tokenizer: Any, text: str, spans: list[Span] | None) -> "array[int]":
    """Windows overlap, and are joined where both have the same tokens, far from either's edge."""
    tokens = array("I")
    start, size, taken = 0, WINDOW, 0
    window = tokenizer.encode(text[:size])

    def take(last: int) -> None:
        near = [span for span in spans or [] if span[1] > start and span[0] < start + size]
        tokens.extend((window.ids if spans is None else _masked(window, near, start))[taken:last])

    while start + size < len(text):
        end, quarter = start + size, size // _OVERLAP_SHARE // 4
        # Starting at a token keeps the phase in a long run of digits, or of one letter.
        _, near = _between(window, start, end - 4 * quarter, end - 3 * quarter)
        restart = near[0][1] if near else end - 4 * quarter
        following = tokenizer.encode(text[restart : restart + WINDOW])
        last, ours = _between(window, start, end - 2 * quarter, end - quarter)
        first, theirs = _between(following, restart, end - 2 * quarter, end - quarter)
        is_settled = size >= LONGEST_WINDOW or _is_settled(tokenizer, window, last, len(ours))
        if ours and ours == theirs and is_settled:
            take(last)
            window, start, size, taken = following, restart, WINDOW, first
        elif size < LONGEST_WINDOW:
            size *= 2
            window = tokenizer.encode(text[start : start + size])
        else:
            raise InputError(
                f"it has more than the limit of {LONGEST_WINDOW} characters with no place at which "
                "the tokenizer starts afresh; break up that run of text"
            )
    take(len(window))
    return tokens
