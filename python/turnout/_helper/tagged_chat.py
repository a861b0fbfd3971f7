"""A chat in the form that its template reads, with a tag on each text that must not be lost."""

import dataclasses
import enum
import itertools
import json
import re
from typing import Any

from turnout._core import InputError
from turnout._helper.dialect import EMPTY_THOUGHT, THINKING, Dialect
from turnout._helper.encoding import Span
from turnout._helper.messages import Message, excerpt, parsed
from turnout._helper.records import Chat
from turnout._helper.tags import Kind, StandIns, tag

# Templates cut a reply at these, which is right only once it is history.
THINK_TAGS = StandIns(["<think>", "</think>"], 1)


class Tagging(enum.Enum):
    NONE = enum.auto()
    AT_EDGES = enum.auto()
    IN_MIDDLE = enum.auto()  # For a template that looks at how a text starts or ends.


def with_known_roles(chat: Chat, dialect: Dialect) -> tuple[Chat, int]:
    """Instructions that the template has no role for open the user's first message. Also returns
    how many messages fewer there are."""
    messages = [
        dataclasses.replace(message, role="system")
        if message.role == "developer" and "developer" not in dialect.roles
        else message
        for message in chat.messages
    ]
    roles = [message.role for message in messages[:2]]
    if "system" in dialect.roles or roles != ["system", "user"]:
        return dataclasses.replace(chat, messages=messages), 0
    system, user, *rest = messages
    content = "\n\n".join(filter(None, (system.content, user.content)))
    return dataclasses.replace(
        chat, messages=[dataclasses.replace(user, content=content), *rest]
    ), 1


def with_reasoning_apart(chat: Chat, dialect: Dialect) -> Chat:
    """A reply may hold its reasoning as the model wrote it, between the model's own tokens. An
    empty <think> is another model's, which this one is not to learn."""
    if not dialect.notation:
        return chat
    opener, closer = map(re.escape, dialect.notation)

    def apart(message: Message) -> Message:
        if message.role != "assistant" or message.reasoning:
            return message
        if _is_empty_thought(message):
            content = message.content.partition("</think>")[2].lstrip("\n")
            return dataclasses.replace(message, content=content)
        if not (found := re.match(rf"\s*{opener}(.*?){closer}", message.content, re.DOTALL)):
            return message
        content = message.content[found.end() :]
        return dataclasses.replace(message, reasoning=found[1].strip(), content=content)

    messages = list(map(apart, chat.messages))
    for number, message in enumerate(messages, 1):
        if message.is_trained and not (message.whole_text.strip() or message.calls):
            raise InputError(f"message {number} has only empty reasoning; remove it")
    return dataclasses.replace(chat, messages=messages)


def with_call_ids(chat: Chat, dialect: Dialect) -> Chat:
    """Templates find a result's call by its id, and take all missing ids for the same. A model that
    writes ids of its own choosing is not taught made-up ones."""
    if dialect.writes_ids and not dialect.names_calls_by_id:
        return chat
    numbers = itertools.count()
    waiting: list[tuple[dict[str, Any], Any]] = []  # Each call as it was given, and its id.

    def id_of(call: dict[str, Any]) -> Any:
        given, start = call.get("id"), f"functions.{call['function']['name']}:"
        # Kimi's parsers read the function's name from the id.
        is_usable = str(given).startswith(start) if dialect.names_calls_by_id else given is not None
        number = next(numbers)
        return given if is_usable else f"{start}{number}"

    def rank(call: dict[str, Any], result: dict[str, Any]) -> tuple[bool, bool]:
        has_id = "tool_call_id" in result and call.get("id") == result["tool_call_id"]
        return has_id, call["function"]["name"] == result.get("name")

    def linked(message: Message) -> Message:
        if message.calls:
            waiting[:] = [(call, id_of(call)) for call in message.calls]
            return dataclasses.replace(message, calls=[call | {"id": key} for call, key in waiting])
        if message.role != "tool" or not waiting:
            return message
        best = max(range(len(waiting)), key=lambda i: rank(waiting[i][0], message.others))
        call, key = waiting[best]
        if call.get("id") is not None and message.others.get("tool_call_id") not in (
            None,
            call["id"],
        ):
            return message  # It answers an earlier call.
        del waiting[best]
        return dataclasses.replace(message, others=message.others | {"tool_call_id": key})

    return dataclasses.replace(chat, messages=list(map(linked, chat.messages)))


class TaggedChat:
    def __init__(self, chat: Chat, dialect: Dialect, tagging: Tagging) -> None:
        self._chat, self._dialect, self._tagging = chat, dialect, tagging
        self._hide = dialect.markers.hide
        self.tags: list[list[str]] = [[] for _ in chat.messages]
        self.leads: dict[str, str] = {}  # The part of a text that comes before its first tag.
        self.context_tags: list[str] = []
        self.history = [self._message(i, False) for i in range(len(chat.messages))]
        self.variables = self._variables()

    def written_to(self, reply: int) -> tuple[str, list[Span]]:
        """The chat with that reply as its last message, and what the template marks in it."""
        message, dialect = self._chat.messages[reply], self._dialect
        text, marked = dialect.template.render_marked(self._ending_in(reply), self.variables)
        if dialect.empties_reasoning and message.reasoning and not message.calls:
            before, empty, after = text.rpartition(EMPTY_THOUGHT)
            if empty and "</think>" not in after:  # A variable may have asked to keep it.
                reasoning = self._tagged(message.reasoning, Kind.REASONING, reply, [])
                return f"{before}<think>{reasoning}</think>{after}", []
        return text, marked

    def _ending_in(self, reply: int) -> list[dict[str, Any]]:
        message = self._chat.messages[reply]
        is_as_history = not message.reasoning and "think>" not in message.content
        return [
            *self.history[:reply],
            self.history[reply] if is_as_history else self._message(reply, True),
        ]

    def _tagged(self, text: str, kind: Kind, owner: int, tags: list[str]) -> str:
        text = str(self._hide(text))
        # Outer spaces and an empty <think> stay outside, for the template to trim.
        rest = text.partition("</think>")[2] if _starts_with_empty_thought(text) else text
        core = rest.strip()
        if self._tagging is Tagging.NONE or not core:
            return text
        start = len(text) - len(rest.lstrip())
        end = start + len(core)
        if self._tagging is Tagging.IN_MIDDLE:
            start = end = start + _middle(core)
        first, last = tag(kind, owner, 0), tag(kind, owner, 1)
        tags += first, last
        self.leads[first] = text[:start]
        return f"{text[:start]}{first}{text[start:end]}{last}{text[end:]}"

    def _tagged_data(self, value: Any, owner: int, tags: list[str]) -> Any:
        """The tag goes on the first key or text. A list of numbers has no place for one."""
        if isinstance(value, str):
            return self._tagged(value, Kind.CONTENT, owner, tags)
        if isinstance(value, dict) and value:
            (key, item), *rest = value.items()
            return dict([(self._tagged(key, Kind.CONTENT, owner, tags), item), *rest])
        if isinstance(value, list) and value:
            return [self._tagged_data(value[0], owner, tags), *value[1:]]
        return value

    def _named(self, function: dict[str, Any], mark: str, tags: list[str]) -> dict[str, Any]:
        if self._tagging is Tagging.NONE or not isinstance(function.get("name"), str):
            return function
        tags.append(mark)
        return function | {"name": function["name"] + mark}

    def _message(self, index: int, is_last: bool) -> dict[str, Any]:
        message = self._chat.messages[index]
        tags = self.tags[index] = []
        reasoning = message.reasoning and self._tagged(
            message.reasoning, Kind.REASONING, index, tags
        )
        if message.is_data and self._dialect.encodes_results:
            content = self._tagged_data(self._hide(json.loads(message.content)), index, tags)
        else:
            content = self._tagged(message.content, Kind.CONTENT, index, tags)
        fields: dict[str, Any] = {"role": message.role, "content": content}
        if message.others:
            fields = self._hide(message.others) | fields
        if reasoning:
            fields |= self._with_reasoning(message, reasoning, content, is_last)
        if is_last and isinstance(fields["content"], str) and not _is_empty_thought(message):
            fields["content"] = THINK_TAGS.hide(fields["content"])
        if message.calls:
            calls = [self._call(call, index, i) for i, call in enumerate(message.calls)]
            beside = fields["content"] or self._dialect.calls.no_content
            return fields | {"content": beside, "tool_calls": calls}
        return fields

    def _with_reasoning(
        self, message: Message, reasoning: str, content: str, is_last: bool
    ) -> dict[str, Any]:
        """Returns no fields where the template would not write it."""
        dialect = self._dialect
        if dialect.reasoning_key:
            return {dialect.reasoning_key: reasoning}
        if dialect.empties_reasoning:
            return {}
        if dialect.takes_reasoning_part:
            part = {"type": "thinking", "thinking": reasoning}
            return {"content": [part, {"type": "text", "text": content}]}
        if message.frame or (dialect.takes_think_tags and (is_last or dialect.keeps_think_tags)):
            return {"content": message.framed(reasoning) + content}
        return {}

    def _call(self, call: dict[str, Any], index: int, number: int) -> dict[str, Any]:
        form, arguments = self._dialect.calls, call["function"]["arguments"]
        if not form.takes_object and not form.takes_text:
            if parsed(arguments):
                raise InputError(
                    "the chat template leaves out the arguments of tool calls; give one that "
                    "writes them as chat_template"
                )
        elif isinstance(arguments, str) and not form.takes_text:
            arguments = parsed(arguments)
            if not isinstance(arguments, dict):
                raise InputError(
                    f"the arguments of a tool call must be a JSON object, not {excerpt(arguments)}"
                )
        elif not isinstance(arguments, str) and not form.takes_object:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        call = self._hide(call | {"function": call["function"] | {"arguments": arguments}})
        mark = tag(Kind.CALL, index, number)
        function = self._named(call["function"], mark, self.tags[index])
        if self._dialect.names_calls_by_id and self._tagging is not Tagging.NONE:
            call["id"] += mark
        if form.is_nested:
            return {**call, "function": function}
        return {key: call[key] for key in call if key not in ("type", "function")} | function

    def _tool(self, tool: dict[str, Any], number: int) -> dict[str, Any]:
        mark = tag(Kind.TOOL, 0, number)
        if isinstance(tool.get("function"), dict):
            function = _with_schema(tool["function"])
            return tool | {"function": self._named(function, mark, self.context_tags)}
        tool = self._named(_with_schema(tool), mark, self.context_tags)
        return tool if self._dialect.takes_flat_tools else {"type": "function", "function": tool}

    def _document(self, document: dict[str, Any], number: int) -> dict[str, Any]:
        texts = [key for key, value in document.items() if isinstance(value, str)]
        if not texts:
            return document
        key = "text" if "text" in texts else max(texts, key=lambda key: len(document[key]))
        text = self._tagged(document[key], Kind.DOCUMENT, number % 100_000, self.context_tags)
        return document | {key: text}

    def _variables(self) -> dict[str, Any]:
        chat = self._chat
        # A reply with reasoning was generated with reasoning switched on.
        reasons = any(message.reasoning and message.is_trained for message in chat.messages)
        is_chosen = chat.variables.keys() & THINKING.keys()
        variables: dict[str, Any] = (
            dict(self._dialect.thinking) if reasons and not is_chosen else {}
        )
        if chat.variables:
            variables |= self._hide(chat.variables)
        if chat.tools:
            variables["tools"] = [self._tool(t, i) for i, t in enumerate(self._hide(chat.tools))]
        if chat.documents:
            documents = enumerate(self._hide(chat.documents))
            variables["documents"] = [self._document(each, i) for i, each in documents]
        return variables


def _is_empty_thought(message: Message) -> bool:
    """Such a reply has no reasoning to lose, and the template writes that in its own way."""
    return not message.reasoning and _starts_with_empty_thought(message.content)


def _starts_with_empty_thought(text: str) -> bool:
    before, closer, _ = text.partition("</think>")
    return bool(closer) and before.strip() in ("", "<think>")


def _with_schema(function: dict[str, Any]) -> dict[str, Any]:
    """Templates read it as an object under `parameters`. Anthropic calls it `input_schema`."""
    return {
        "parameters" if key == "input_schema" and "parameters" not in function else key: (
            parsed(value) if key in ("parameters", "input_schema") else value
        )
        for key, value in function.items()
    }


def _middle(text: str) -> int:
    """At a space if there is one, so as not to break a word that the template looks for."""
    half = len(text) // 2
    for space in (text.find(" ", half), text.rfind(" ", 0, half), text.find("\n")):
        if space > 0:
            return space
    return (len(text) + 1) // 2
