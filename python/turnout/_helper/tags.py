"""Numbers put in a chat's texts, to see where a template writes them and to hide things from it.

A tag is all digits, so that `tojson`, `trim` and `upper` leave it alone. It starts with a number
that each process draws anew, so that no text can hold one. None is left in what is tokenised.
"""

import enum
import re
import secrets
from typing import Any

# Its first digit is not repeated, so that digits before a tag cannot shift a match.
_SECRET = "9" + "".join(secrets.choice("012345678") for _ in range(17))
TAG_LENGTH = len(_SECRET) + 11


class Kind(enum.IntEnum):
    REASONING = 0
    CONTENT = 1
    CALL = 2
    TOOL = 3
    DOCUMENT = 4
    # These replace text, where the others only mark a place.
    STAND_IN = 5
    BLANK = 6


PLACE = re.compile(rf"{_SECRET}[0-4]\d{{10}}")


def tag(kind: Kind, owner: int = 0, number: int = 0) -> str:
    return f"{_SECRET}{kind:d}{owner:05}{number % 100_000:05}"


def kind_of(tag: str) -> Kind:
    return Kind(int(tag[len(_SECRET)]))


def untagged(text: str) -> str:
    return PLACE.sub("", text)


class StandIns:
    """Replaces each of some strings by a tag, and back."""

    def __init__(self, strings: list[str], family: int) -> None:
        self.tags = {each: tag(Kind.STAND_IN, family, i) for i, each in enumerate(strings)}
        self._strings = {stand_in: each for each, stand_in in self.tags.items()}
        self._any_string = any_of(strings)
        self._prefix = tag(Kind.STAND_IN, family)[:-5]

    def hide(self, value: Any) -> Any:
        """Replaces each of the strings by its tag, in a text or throughout a JSON value."""
        if isinstance(value, str):
            return self._any_string.sub(lambda found: self.tags[found[0]], value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list) else value

    def are_in(self, text: str) -> bool:
        return self._prefix in text

    def restore(self, text: str) -> str:
        if not self.are_in(text):
            return text
        return re.sub(rf"{self._prefix}\d{{5}}", lambda found: self._strings[found[0]], text)


def any_of(strings: list[str]) -> re.Pattern[str]:
    """Prefers the longest, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")
