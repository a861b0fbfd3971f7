"""What a record means: a text, or a chat."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from turnout._core import InputError
from turnout._helper.limits import MOST_MESSAGES

Message = dict[str, Any]

# The fields that each kind of record is known by, tried in this order.
_KINDS = [
    *({"messages": name} for name in ("messages", "conversations", "conversation")),
    *(
        {"prompt": prompt, "completion": reply}
        for prompt, reply in [
            ("prompt", "completion"),
            ("prompt", "response"),
            ("instruction", "output"),
            ("instruction", "response"),
            ("question", "answer"),
            ("input", "output"),
        ]
    ),
    {"text": "text"},
    {"text": "content"},
]
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}


@dataclass
class Chat:
    messages: list[Message]
    replies: list[int]  # The messages to train on.
    tools: Any = None
    is_pair: bool = False  # A prompt and a completion, which need no template.


class RecordReader:
    def __init__(self, columns: list[str]) -> None:
        self.unused: set[str] = set()
        pairs = [column.lower().partition("=") for column in columns]
        named = {part.strip(): name.strip() for part, _, name in pairs}
        if named and not (
            len(named) == len(pairs)
            and all(named.values())
            and any(named.keys() == kind.keys() for kind in _KINDS)
        ):
            raise InputError(
                f"columns is '{','.join(columns)}'; it must be text=NAME, messages=NAME, or "
                "prompt=NAME,completion=NAME"
            )
        self._kinds = [named] if named else _KINDS

    def read(self, record: Any) -> str | Chat:
        if isinstance(record, str):
            return record
        fields = _fields({"messages": record} if isinstance(record, list) else record, "a record")
        kind = self._kind_of(fields)
        parts = {part: fields.pop(name) for part, name in kind.items()}
        result: str | Chat
        if "text" in parts:
            result = _text(parts["text"], kind["text"])
        else:
            result = (
                _chat(parts["messages"], kind["messages"])
                if "messages" in parts
                else _exchange(parts, kind, fields)
            )
            _add_context(result, fields)
        self.unused.update(name for name, value in fields.items() if value not in (None, ""))
        return result

    def _kind_of(self, fields: dict[str, Any]) -> dict[str, str]:
        present = [kind for kind in self._kinds if all(name in fields for name in kind.values())]
        if not present:
            wanted = (
                "messages; prompt and completion; or text"
                if self._kinds is _KINDS
                else " and ".join(self._kinds[0].values())
            )
            has = ", ".join(repr(name[:40]) for name in list(fields)[:12]) or "no fields"
            raise InputError(
                f"it has {has}, but needs {wanted}. Name other fields as in --columns "
                "prompt=NAME,completion=NAME"
            )
        # In a table, a row has every column, and those of other kinds are empty.
        return next(
            (kind for kind in present if any(_parsed(fields[name]) for name in kind.values())),
            present[0],
        )


def _excerpt(value: Any) -> str:
    return json.dumps(value, default=str)[:60]


def _fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{what} must be an object, not {_excerpt(value)}")
    fields = {key.strip().lower(): item for key, item in value.items()}
    if len(fields) < len(value):
        raise InputError(f"{what} has two keys that differ only in case or spaces; remove one")
    return fields


def _text(value: Any, name: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        parts = [_fields(part, name) for part in value]
        if all(
            part.get("type", "text") == "text" and isinstance(part.get("text"), str)
            for part in parts
        ):
            return "".join(part["text"] for part in parts)
    raise InputError(f"{name} must be text, not {_excerpt(value)}")


def _parsed(value: Any) -> Any:
    """A table holds a list as its JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _calls(value: Any, name: str) -> list[Any]:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        calls = json.loads(value)
        calls = calls if isinstance(calls, list) else [calls]
        if all(isinstance(call, dict) and "name" in call for call in calls):
            return [{"type": "function", "function": call} for call in calls]
    raise InputError(f"the value of {name} must be the JSON of a call, with its name")


def _message(value: Any, name: str) -> tuple[Message, bool]:
    """The message, and whether it is to be trained on."""
    fields = {key: item for key, item in _fields(value, name).items() if item is not None}
    given = fields.pop("role", None) or fields.pop("from", None)
    if given == "function_call":  # ShareGPT's, whose value is the calls as JSON.
        given, fields["tool_calls"] = "assistant", _calls(fields.pop("value", None), name)
    role = _ROLES.get(str(given).strip().lower())
    if role is None:
        raise InputError(
            f"the role of {name} is {'missing' if given is None else repr(given)}; it must be "
            "system, user, assistant or tool"
        )
    key = next((key for key in ("content", "value", "text") if key in fields), None)
    if key is None and "tool_calls" not in fields:
        raise InputError(f"{name} has no content")
    content = "" if key is None else _text(fields.pop(key), f"the content of {name}")
    weight = fields.pop("weight", 1)
    if weight not in (0, 1):
        raise InputError(f"the weight of {name} is {weight!r}; it must be 0 or 1")
    says_something = bool(content.strip() or fields.get("tool_calls"))
    return {
        "role": role,
        "content": content,
        **fields,
    }, role == "assistant" and weight == 1 and says_something


def _chat(value: Any, name: str) -> Chat:
    value = _parsed(value) or []
    if not isinstance(value, list):
        raise InputError(f"{name} must be a list of messages, not {_excerpt(value)}")
    if len(value) > MOST_MESSAGES:
        raise InputError(
            f"{name} has {len(value)} messages, above the limit of {MOST_MESSAGES}; split the chat"
        )
    read = [_message(each, f"message {number}") for number, each in enumerate(value, 1)]
    return Chat(
        [message for message, _ in read], [i for i, (_, is_reply) in enumerate(read) if is_reply]
    )


def _exchange(parts: dict[str, Any], kind: dict[str, str], fields: dict[str, Any]) -> Chat:
    """Each side is text, or a list of messages."""

    def side(part: str, role: str) -> Chat:
        value = parts[part]
        if isinstance(value, list):
            return _chat(value, kind[part])
        return _chat([{"role": role, "content": _text(value, kind[part])}], kind[part])

    prompt, completion = side("prompt", "user"), side("completion", "assistant")
    is_pair = not any(isinstance(value, list) for value in parts.values())
    for name in ("input", "context") if is_pair and kind["prompt"] == "instruction" else ():
        if more := _text(fields.pop(name, None), name):
            prompt.messages[0]["content"] += f"\n\n{more}"
    return Chat(
        prompt.messages + completion.messages,
        [len(prompt.messages) + i for i in completion.replies],
        is_pair=is_pair,
    )


def _add_context(chat: Chat, fields: dict[str, Any]) -> None:
    chat.tools = _parsed(fields.pop("tools", None)) or None
    if not isinstance(chat.tools, list | None):
        raise InputError("tools must be a list")
    if fields.get("system") and not any(message["role"] == "system" for message in chat.messages):
        chat.messages.insert(
            0, {"role": "system", "content": _text(fields.pop("system"), "system")}
        )
        chat.replies = [i + 1 for i in chat.replies]
        chat.is_pair = False
