"""Rendering chats as transformers does, and finding the replies in the result."""

import contextlib
import dataclasses
import datetime
import json
import re
from collections.abc import Callable
from os.path import commonprefix
from typing import Any, ClassVar, NamedTuple

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from turnout._core import InputError
from turnout._helper.records import Chat, Message

Span = tuple[int, int]

# Noncharacters, which Unicode keeps out of text.
_STAND_IN, _MARK = "\ufdd0\ufdd1\ufdd0", "\ufdd1\ufdd2\ufdd1"


class _Turn(NamedTuple):
    is_opened: bool  # The template writes the start of a reply for the model.
    closing: str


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
        self._source = source
        self._whole_forms: set[int] = set()
        self._turn: _Turn | None = None
        # If it needs more than one question, each chat's own messages serve.
        with contextlib.suppress(InputError):
            self._turn = self._turn_after([{"role": "user", "content": "?"}])

    def _turn_after(self, earlier: list[Message], tools: Any = None) -> _Turn:
        answered = self.render([*earlier, {"role": "assistant", "content": _STAND_IN}], tools)
        opened = earlier and self.render(earlier, tools, True) != self.render(earlier, tools)
        return _Turn(bool(opened), answered.partition(_STAND_IN)[2])

    @property
    def end_of_turn(self) -> str:
        stop = self._added_token.search(self._turn.closing if self._turn else "")
        return stop[0] if stop else ""

    def unread_keys(self, chat: Chat) -> set[str]:
        return {key for message in chat.messages for key in message if key not in self._source}

    def roles_left_out(self, chat: Chat, text: str) -> set[str]:
        """`text` is the chat, rendered. A message that is in it could be so by chance, so that is
        trusted only once a chat of the same form has been shown to lose nothing."""
        form = hash((bool(chat.tools), *((each["role"], *each) for each in chat.messages)))
        given = [each["content"].strip() for each in chat.messages if each["role"] != "assistant"]
        if form in self._whole_forms and all(content in text for content in given):
            return set()
        roles = self._roles_whose_marks_vanish(chat)
        if not roles and all(given):
            self._whole_forms.add(form)
        return roles

    def _roles_whose_marks_vanish(self, chat: Chat) -> set[str]:
        marks = {
            i: f"{_STAND_IN}{i}{_STAND_IN}"
            for i, message in enumerate(chat.messages)
            if message["role"] != "assistant" and message["content"].strip()
        }
        text = self.render(
            [
                message | {"content": message["content"] + marks[i]} if i in marks else message
                for i, message in enumerate(chat.messages)
            ],
            chat.tools,
        )
        return {chat.messages[i]["role"] for i, mark in marks.items() if mark not in text}

    def with_calls_shown(self, chat: Chat) -> Chat:
        """Some templates write tool calls only if the content is null, and others fail on null."""
        messages = list(chat.messages)
        for i, message in enumerate(chat.messages):
            if not message.get("tool_calls"):
                continue
            for content in [message["content"]] if message["content"] else ["", None]:
                messages[i] = message | {"content": content}
                if self._shows_calls(messages[: i + 1], chat.tools):
                    break
            else:
                raise InputError(
                    f"the chat template leaves out the tool calls of message {i + 1}; give one "
                    "that writes them as chat_template"
                )
        return dataclasses.replace(chat, messages=messages)

    def _shows_calls(self, messages: list[Message], tools: Any) -> bool:
        """Whether the calls of the last message make any difference."""
        *earlier, last = messages
        renamed = json.loads(
            json.dumps(last["tool_calls"], default=str).replace('"name": "', '"name": "x')
        )
        try:
            text = self.render(messages, tools)
        except InputError:
            if last["content"] is None:
                return False
            raise
        return text != self.render([*earlier, last | {"tool_calls": renamed}], tools)

    def render(self, messages: list[Message], tools: Any = None, opens_reply: bool = False) -> str:
        return self._render_marked(messages, tools, opens_reply).replace(_MARK, "")

    def _render_marked(self, messages: list[Message], tools: Any, opens_reply: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, add_generation_prompt=opens_reply
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, RecursionError) as error:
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
        turn = self._turn or self._turn_after(earlier, chat.tools)
        if earlier and turn.is_opened:
            opening = self.render(earlier, chat.tools, opens_reply=True)
            start = len(opening) if text.startswith(opening) and len(opening) <= end else start
        # It stops at the token that ends its turn.
        closing = text[end : end + _shared_length(turn.closing, text[end:])]
        stop = self._added_token.search(closing)
        return start, end + (stop.end() if stop else len(closing))


def _shared_length(first: str, second: str) -> int:
    return len(first) if second.startswith(first) else len(commonprefix([first, second]))
