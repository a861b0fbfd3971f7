"""A quick way for ordinary chats, which a template writes alike but for their texts."""

from typing import NamedTuple

from turnout._core import InputError
from turnout._helper.chat import samples_of
from turnout._helper.dialect import Dialect
from turnout._helper.messages import Message
from turnout._helper.records import Chat
from turnout._helper.tags import Kind, any_of, tag
from turnout._helper.template import OverLimit, RefusedByTemplate, bounded

_MOST_LAYOUTS = 256
_MOST_MESSAGES = 64

_Shape = tuple[tuple[str, bool], ...]  # Each message's role, and whether it is trained.


class _Layout(NamedTuple):
    pieces: list[list[str]]  # A sample's, each cut where a message's text goes.
    written: list[str]  # The template's own text, cut likewise. It may lack a token of the sample.


def _is_ordinary(message: Message) -> bool:
    is_text = not (message.calls or message.reasoning or message.others)
    return is_text and bool(message.content[:1].strip()) and "think>" not in message.content


def _filled(pieces: list[list[str]], texts: list[str]) -> list[str]:
    each = iter(texts)
    return [first + "".join(next(each) + cut for cut in rest) for first, *rest in pieces]


class Layouts:
    """Finding replies takes several renderings. A chat that a layout fits takes one, to check."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._layouts: dict[_Shape, _Layout | None] = {}

    def samples_of(self, chat: Chat) -> list[list[str]]:
        notation = self._dialect.notation
        is_ordinary = (
            len(chat.messages) <= _MOST_MESSAGES
            and not (chat.tools or chat.documents or chat.variables)
            and all(map(_is_ordinary, chat.messages))
            and not (notation and any(notation[0] in each.content for each in chat.messages))
        )
        pieces = self._fitted(chat.messages) if is_ordinary else None
        return [pieces] if pieces else samples_of(chat, self._dialect)

    def _fitted(self, messages: list[Message]) -> list[str] | None:
        shape = tuple((message.role, message.is_trained) for message in messages)
        if shape not in self._layouts and len(self._layouts) < _MOST_LAYOUTS:
            self._layouts[shape] = self._layout_of(shape)
        if not (layout := self._layouts.get(shape)):
            return None
        texts = [self._dialect.markers.hide(message.content) for message in messages]
        given = [
            {"role": role, "content": text} for (role, _), text in zip(shape, texts, strict=True)
        ]
        try:
            with bounded(len(texts), sum(map(len, texts))):
                written = self._dialect.template.render(given, {})
        except RefusedByTemplate:
            return None
        for each in (texts, [text.rstrip() for text in texts]):
            if _filled([layout.written], each) == [written]:
                return _filled(layout.pieces, each)
        return None

    def _layout_of(self, shape: _Shape) -> _Layout | None:
        blanks = [tag(Kind.BLANK, i) for i in range(len(shape))]
        messages = [
            Message(role, blank, flag) for (role, flag), blank in zip(shape, blanks, strict=True)
        ]
        try:
            samples = samples_of(Chat(messages), self._dialect)
            with bounded(len(messages)):
                given = [{"role": each.role, "content": each.content} for each in messages]
                written = self._dialect.template.render(given, {})
        except OverLimit:
            raise
        except InputError:
            return None  # The chat itself gives the better message.
        any_blank = any_of(blanks)
        texts = "".join(samples[0]), written
        if len(samples) > 1 or any(any_blank.findall(text) != blanks for text in texts):
            return None
        return _Layout([any_blank.split(piece) for piece in samples[0]], any_blank.split(written))
