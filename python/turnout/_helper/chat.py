"""Rendering chats as transformers does, and finding the replies in the result."""

import datetime
import json
import re
from collections.abc import Callable
from os.path import commonprefix
from typing import Any, ClassVar

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from turnout._core import InputError
from turnout._helper.records import Chat, Message

Span = tuple[int, int]

# Noncharacters, which Unicode keeps out of text.
_STAND_IN, _MARK = "\ufdd0\ufdd1\ufdd0", "\ufdd1\ufdd2\ufdd1"


class _GenerationTag(ext.Extension):
    """Templates may mark their replies with {% generation %}."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_marked"), [], [], body).set_lineno(line)

    def _marked(self, caller: Callable[[], str]) -> str:
        return _MARK + caller() + _MARK


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(
        self, source: str, variables: dict[str, str], date: str, added_tokens: list[str]
    ) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            variables,
            documents=None,
            raise_exception=_raise,
            strftime_now=datetime.date.fromisoformat(date).strftime,
        )
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"line {error.lineno} of the chat template is not valid: {error}"
            ) from error
        self._added_token = re.compile(
            "|".join(re.escape(token) for token in added_tokens if token.strip()) or "$^"
        )
        self._closing, self._opens_replies = "", False
        question = [{"role": "user", "content": "?"}]
        try:
            self._closing = self.render(
                [*question, {"role": "assistant", "content": _STAND_IN}]
            ).partition(_STAND_IN)[2]
            self._opens_replies = self.render(question, opens_reply=True) != self.render(question)
        except InputError:
            pass  # It needs more than these messages, so only the replies' own text can be found.

    def render(self, messages: list[Message], tools: Any = None, opens_reply: bool = False) -> str:
        return self._render_marked(messages, tools, opens_reply).replace(_MARK, "")

    def _render_marked(self, messages: list[Message], tools: Any, opens_reply: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, add_generation_prompt=opens_reply
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise InputError(f"the chat template refuses it: {error}") from error

    def render_with_replies(self, chat: Chat) -> tuple[str, list[Span]]:
        pieces = self._render_marked(chat.messages, chat.tools).split(_MARK)
        text = "".join(pieces)
        # Marks do not say whose they are, so they serve only if every reply is wanted.
        if len(pieces) > 1 and len(chat.replies) == sum(
            message["role"] == "assistant" for message in chat.messages
        ):
            return text, [
                (len("".join(pieces[:i])), len("".join(pieces[: i + 1])))
                for i in range(1, len(pieces), 2)
            ]
        return text, [self._span_of(chat, reply, text) for reply in chat.replies]

    def _span_of(self, chat: Chat, reply: int, text: str) -> Span:
        """A reply is what changes when it is replaced. Searching for it could find the question."""
        earlier = chat.messages[:reply]
        replaced = [
            *earlier,
            {"role": "assistant", "content": _STAND_IN},
            *chat.messages[reply + 1 :],
        ]
        before, found, after = self.render(replaced, chat.tools).partition(_STAND_IN)
        if not found:
            raise InputError(f"the chat template leaves out message {reply + 1}")
        start = _shared_length(before, text)
        end = max(len(text) - _shared_length(after[::-1], text[::-1]), start)
        # The model must also write whatever follows the opening that it is given.
        if earlier and self._opens_replies:
            opening = self.render(earlier, chat.tools, opens_reply=True)
            start = len(opening) if text.startswith(opening) and len(opening) <= end else start
        # It stops at the token that ends its turn.
        closing = text[end : end + _shared_length(self._closing, text[end:])]
        stop = self._added_token.search(closing)
        return start, end + (stop.end() if stop else len(closing))


def _shared_length(first: str, second: str) -> int:
    return len(first) if second.startswith(first) else len(commonprefix([first, second]))
