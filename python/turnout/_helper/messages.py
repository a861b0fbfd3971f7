"""What a message means, whichever convention it was written in."""

import contextlib
import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

from turnout._core import InputError
from turnout._helper.marks import take_marks

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}


@dataclass
class Message:
    role: str
    content: str
    is_trained: bool = False
    reasoning: str = ""
    frame: tuple[str, str] | None = None  # What was around the reasoning, if it was in the content.
    calls: list[dict[str, Any]] = field(default_factory=list)
    others: dict[str, Any] = field(default_factory=dict)  # A template may read these too.
    is_data: bool = False  # The content is the JSON of a result that was not given as text.
    is_marked: bool = False  # It asks to be trained in so many words.

    @property
    def whole_text(self) -> str:
        return self.framed(self.reasoning) + self.content

    def framed(self, reasoning: str) -> str:
        return reasoning and reasoning.join(self.frame or ("<think>\n", "\n</think>\n\n"))


def excerpt(value: Any) -> str:
    return json.dumps(value, default=str)[:60]


def fields_of(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{what} must be an object, not {excerpt(value)}")
    fields = {
        key.strip().lower(): None if isinstance(item, float) and math.isnan(item) else item
        for key, item in value.items()  # pandas writes NaN for a missing value.
    }
    if len(fields) < len(value):
        raise InputError(f"{what} has two keys that differ only in case or spaces; remove one")
    return fields


def parsed(value: Any) -> Any:
    """A table holds a list or an object as its JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _parts(value: Any, name: str) -> tuple[str, str, dict[str, bool]]:
    """The text, the reasoning, and the marks that all of its parts agree on."""
    if value is None or isinstance(value, str):
        return value or "", "", {}
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value), "", {}
    refusal = InputError(f"{name} must be text, not {excerpt(value)}")
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise refusal
    texts: list[str] = []
    thoughts: list[str] = []
    marks = []
    for part in (fields_of(part, name) for part in value):
        kind = part.get("type") or "text"
        text = next((part[key] for key in (str(kind), "text") if part.get(key) is not None), None)
        if not isinstance(text, str) or kind not in ("text", *REASONING_KEYS):
            raise refusal
        (texts if kind == "text" else thoughts).append(text)
        marks.append(take_marks(part, f"a part of {name}"))
    merged = {key: flag for each in marks for key, flag in each.items()}
    wanted = {all(each.values()) for each in marks}
    if len(wanted) > 1:
        raise InputError(
            f"'{next(iter(merged))}' marks only some parts of {name} for training; a message is "
            "trained whole or not at all, so mark the message, or make two of it"
        )
    return "".join(texts), "".join(thoughts), merged


def text_of(value: Any, name: str) -> str:
    text, reasoning, marks = _parts(value, name)
    if reasoning or not all(marks.values()):
        raise InputError(f"{name} must be plain text, but its parts have reasoning or marks")
    return text


def _calls(value: Any, name: str) -> list[dict[str, Any]]:
    """In OpenAI's layout, with the arguments as they were given."""
    value, calls = parsed(value), []
    for call in value if isinstance(value, list) else [value]:
        if isinstance(call, dict) and call.get("function") is None:
            flat = {key: item for key, item in call.items() if key not in ("id", "type")}
            call = {key: call[key] for key in call.keys() - flat.keys()}
            call = dict(sorted(call.items())) | {"type": "function", "function": flat}
        function = call["function"] if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"a tool call of {name} must be the JSON of a call, with its name")
        call, function = dict(call), dict(function)
        for fields in (call, function):
            for mark, flag in take_marks(fields, f"a tool call of {name}").items():
                if not flag:
                    raise InputError(f"'{mark}' marks a tool call of {name}; mark the message")
        if function.get("arguments") in (None, ""):
            others = (
                function.pop(key) for key in ("parameters", "args", "input") if key in function
            )
            function["arguments"] = next(others, None) or {}
        calls.append(call | {"function": function, "type": call.get("type") or "function"})
    return calls


def _lift_reasoning(message: Message) -> None:
    """Where the prompt opened the reasoning, only its end is in the reply, on a line of its own."""
    before, closer, after = message.content.partition("</think>")
    opener = re.match(r"\s*<think>\n*", before)
    is_closed = "<think>" not in before and (before.endswith("\n") or after.startswith("\n"))
    if closer and (opener or is_closed):
        start = opener[0] if opener else ""
        reasoning, content = before[len(start) :].rstrip("\n"), after.lstrip("\n")
        if reasoning.strip():
            end = message.content[len(start) + len(reasoning) : len(message.content) - len(content)]
            message.reasoning, message.content, message.frame = reasoning, content, (start, end)


def _add_reasoning(message: Message, given: list[str], name: str) -> None:
    if "</think>" in message.content:
        _lift_reasoning(message)
    thoughts = [each for each in (message.reasoning, *given) if each.strip()]
    if len({each.strip() for each in thoughts}) > 1:
        raise InputError(f"{name} has two different texts of reasoning; keep one")
    message.reasoning = thoughts[0] if thoughts else ""


def _is_data(result: Any) -> bool:
    """A tool may return any JSON. Only a list of text parts is content."""
    return isinstance(result, dict) or (
        isinstance(result, list)
        and not (result and all(isinstance(p, dict) and p.get("type") == "text" for p in result))
    )


def read_message(value: Any, name: str) -> Message:
    fields = {key: item for key, item in fields_of(value, name).items() if item is not None}
    given = fields.pop("role", None) or fields.pop("from", None)
    if given == "function_call":  # ShareGPT's, whose value is the calls as JSON.
        given, fields["tool_calls"] = (
            "assistant",
            fields.pop("value", None) or fields.pop("content", "?"),
        )
    role = _ROLES.get(str(given).strip().lower())
    if role is None:
        raise InputError(
            f"the role of {name} is {'missing' if given is None else repr(given)}; it must be "
            "system, user, assistant or tool"
        )
    key = next((key for key in ("content", "value", "text") if key in fields), None)
    if key is None and not fields.keys() & {"tool_calls", "function_call", *REASONING_KEYS}:
        raise InputError(f"{name} has no content")
    value = fields.pop(key) if key else None
    is_data = role in ("tool", "ipython") and _is_data(value)
    if is_data:
        value = json.dumps(value, ensure_ascii=False, default=str)
    content, thought, marks = _parts(value, f"the content of {name}")
    message = Message(role, content, others=fields, is_data=is_data)
    if not fields and not marks and not thought and "</think>" not in content:
        message.is_trained = role == "assistant" and bool(content.strip())
        return message

    own_marks = take_marks(fields, name)
    is_wanted = all(marks.values()) and all(own_marks.values())
    # A weight of 1 changes nothing, so it is no request.
    requests = [mark for mark, flag in (marks | own_marks).items() if flag and "weight" not in mark]
    for calls_key in ("tool_calls", "function_call"):
        if calls := parsed(fields.pop(calls_key, None)):
            message.calls += _calls(calls, name)
    thoughts = [thought, *(text_of(fields.pop(key, None), key) for key in REASONING_KEYS)]
    if role == "assistant":
        _add_reasoning(message, thoughts, name)
        says_something = bool(message.content.strip() or message.calls or message.reasoning)
        message.is_trained, message.is_marked = is_wanted and says_something, bool(requests)
    elif is_wanted and requests:
        raise InputError(
            f"'{requests[0]}' asks to train {name}, which is the {role}'s; only replies are "
            "trained, so remove the mark, or give the chat as a text"
        )
    elif message.calls or any(thoughts):
        raise InputError(f"{name} has tool calls or reasoning, so its role must be assistant")
    return message
