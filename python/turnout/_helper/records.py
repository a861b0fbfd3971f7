"""What a record means: a text, a chat, or a preference pair."""

import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from turnout._core import InputError
from turnout._helper.limits import MOST_MESSAGES
from turnout._helper.marks import take_marks
from turnout._helper.messages import (
    REASONING_KEYS,
    Message,
    excerpt,
    fields_of,
    parsed,
    read_message,
    text_of,
)
from turnout._helper.preferences import (
    as_reply,
    is_surely_a_pair,
    split_chats,
    split_texts,
    starts_with_prompt,
    without_own_reply,
)

_CHATS = ("messages", "conversations", "conversation")
# The fields that each kind of record is known by, tried in this order.
_KINDS = [
    *({"messages": name} for name in _CHATS),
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
_REPLIES = {"chosen": "chosen", "rejected": "rejected"}
_PAIR_KINDS = [
    *(
        {"prompt": name} | _REPLIES
        for name in ("prompt", "instruction", "question", "input", "query", *_CHATS)
    ),
    _REPLIES,
]
# A record with one of these fields lacks no reply.
_TARGETS = {
    name
    for kind in (*_KINDS, *_PAIR_KINDS)
    for part, name in kind.items()
    if part in ("completion", "text", "chosen")
}
_NO_REPLY = "no reply"  # The field that stands in where `columns` names only a prompt.
_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
_HISTORY = ("history", "chat_history")
# These follow a prompt, in this order. The first two may also be another version of it, such as a
# translation's source, so `columns` leaves them out.
_ALPACA = ("instruction", "input")
_MORE_PROMPT = (
    *(*_ALPACA, "context", "contexts", "passage", "passages", "background"),
    *("document", "article", "schema", "choices", "options"),
)
# Where a field for reasoning has one of these, it says whether the model reasoned.
_SWITCHES = {"on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high"}
_NEVER_DROPPED = {
    *(*_SYSTEM, *_HISTORY, *_MORE_PROMPT, *REASONING_KEYS),
    *("tools", "documents", "completion", "response", "prompt", "question", "query"),
}
_ONLY_IN_MESSAGES = {"functions", "function_calls", "tool_responses", "refusal", "images"}
_EMPTY: tuple[Any, ...] = (None, "", [], {})


@dataclass
class Chat:
    messages: list[Message]
    is_pair: bool = False  # A prompt and a completion, which need no template.
    tools: list[dict[str, Any]] = field(default_factory=list)
    documents: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # For the template.

    @property
    def replies(self) -> list[int]:
        """The messages to train on."""
        return [i for i, message in enumerate(self.messages) if message.is_trained]


class Preference(NamedTuple):
    """Two chats that differ only from their replies on."""

    chosen: Chat
    rejected: Chat
    is_verbatim: bool  # They were whole texts, which take no template and no separator.


@dataclass
class Excluded:
    """A record that asks not to be trained."""

    mark: str


class RecordReader:
    def __init__(self, columns: list[str], needs_reply: bool = True) -> None:
        """Unless it `needs_reply`, a prompt may come alone, and is read with an empty one."""
        self._needs_reply = needs_reply
        self.unused: set[str] = set()
        self.appended: set[str] = set()  # To prompts.
        pairs = [column.lower().partition("=") for column in columns]
        named = {part.strip(): name.strip() for part, _, name in pairs}
        is_repeated = len(named) < len(pairs)
        if not needs_reply and named.keys() == {"prompt"}:
            named["completion"] = _NO_REPLY
        if named and not (
            not is_repeated
            and all(named.values())
            and any(named.keys() == kind.keys() for kind in (*_KINDS, *_PAIR_KINDS))
        ):
            raise InputError(
                f"columns is '{','.join(columns)}'; it must be text=NAME, messages=NAME, "
                "prompt=NAME,completion=NAME, or chosen=NAME,rejected=NAME with any prompt=NAME"
            )
        self._named = named

    def read(self, record: Any) -> str | Chat | Preference | Excluded:
        if isinstance(record, str):
            return record
        fields = fields_of({"messages": record} if isinstance(record, list) else record, "a record")
        if not self._needs_reply:
            fields |= self._missing_reply(fields)
        kind = self._kind_of(fields)
        parts = {part: fields[name] for part, name in kind.items()}
        fields = {
            name: value
            for name, value in fields.items()
            if name not in kind.values() and value not in _EMPTY
        }
        is_classed = "text" in parts  # A text's labels are its classes.
        for name in [name for name in fields if _is_metadata(name, fields[name], is_classed)]:
            del fields[name]
            self.unused.add(name)
        for mark, is_wanted in take_marks(
            fields, "the record", only_known=bool(self._named)
        ).items():
            if not is_wanted:
                return Excluded(mark)
        result: str | Chat | Preference
        if "text" in parts:
            result = text_of(parts["text"], kind["text"])
        elif "chosen" in parts:
            result = self._preference(parts, kind, fields)
        elif "messages" in parts:
            result = Chat(_messages(parts["messages"], kind["messages"]))
            _add_context(result, fields)
        else:
            result = _exchange(parts, kind, fields)
            self._complete(result, parts["prompt"], kind["prompt"], fields)
        if not self._named:
            _refuse_dropped(
                result.chosen if isinstance(result, Preference) else result, kind, fields
            )
        self.unused.update(fields)
        return result

    def _missing_reply(self, fields: dict[str, Any]) -> dict[str, str]:
        if self._named.get("completion") == _NO_REPLY:
            if self._named["prompt"] not in fields:
                raise InputError(f"it has no field '{self._named['prompt']}'; fix columns")
            return {_NO_REPLY: ""}
        replies = [kind["completion"] for kind in _KINDS if kind.get("prompt") in fields]
        return {replies[0]: ""} if replies and _TARGETS.isdisjoint(fields) else {}

    def _complete(self, chat: Chat, prompt: Any, source: str, fields: dict[str, Any]) -> None:
        if not _holds_messages(prompt):
            self._extend_prompt(chat.messages[0], source, fields)
        _add_context(chat, fields)

    def _preference(
        self, parts: dict[str, Any], kind: dict[str, str], fields: dict[str, Any]
    ) -> Preference:
        chosen, rejected = (as_reply(parts[side]) for side in _REPLIES)
        source, prompt = kind.get("prompt", "prompt"), parts.get("prompt")
        is_verbatim = False
        if starts_with_prompt(chosen) and starts_with_prompt(rejected):
            # Data sets often repeat the prompt, or all of the chosen chat, in a field of its own.
            given = as_reply(prompt)
            if prompt and not (isinstance(given, list) and given == chosen[: len(given)]):
                fields["prompt"] = prompt
            prompt, chosen, rejected = split_chats(chosen, rejected)
        elif "prompt" not in parts:
            if not (isinstance(chosen, str) and isinstance(rejected, str)):
                raise InputError(
                    "chosen and rejected have no prompt; begin both with it, or give it as 'prompt'"
                )
            prompt, chosen, rejected = split_texts(chosen, rejected)
            is_verbatim = True
        elif starts_with_prompt(chosen) or starts_with_prompt(rejected):
            raise InputError("only one of chosen and rejected has a prompt in it; make them alike")
        elif source in _CHATS or _holds_messages(prompt):
            prompt = without_own_reply(as_reply(prompt), chosen)

        def chat_with(side: str, reply: Any, context: dict[str, Any]) -> Chat:
            names = {"prompt": source, "completion": kind[side]}
            chat = _exchange({"prompt": prompt, "completion": reply}, names, {})
            if not is_verbatim:
                self._complete(chat, prompt, source, context)
            return chat

        other = chat_with("rejected", rejected, dict(fields))
        return Preference(chat_with("chosen", chosen, fields), other, is_verbatim)

    def _extend_prompt(self, prompt: Message, source: str, fields: dict[str, Any]) -> None:
        for name in (name for name in _MORE_PROMPT if name in fields):
            is_alpaca = source == "instruction" and name in ("input", "context")
            value = fields[name]
            lines = value if isinstance(value, list) else [value]
            is_text = all(isinstance(line, str | int | float) for line in lines)
            if not is_text or (name in _ALPACA and not is_alpaca and self._named):
                continue
            del fields[name]
            more = "\n".join(text_of(line, name) for line in lines)
            if is_alpaca or more.strip() not in prompt.content:
                prompt.content += f"\n\n{more}"
                self.appended |= set() if is_alpaca else {name}

    def starts_with_record(self, text: str) -> bool:
        if start := re.match(r'\s*\[?\s*(?=\{\s*")', text):
            with contextlib.suppress(ValueError, RecursionError, InputError):
                first, _ = json.JSONDecoder().raw_decode(text, start.end())
                return bool(self._kind_of(fields_of(first, "a record")))
        return False

    def _kind_of(self, fields: dict[str, Any]) -> dict[str, str]:
        kinds = _PAIR_KINDS if is_surely_a_pair(fields) else _KINDS + _PAIR_KINDS
        kinds = [self._named] if self._named else kinds
        present = [kind for kind in kinds if all(name in fields for name in kind.values())]
        if not present:
            wanted = (
                " and ".join(self._named.values())
                or "messages; prompt and completion; chosen and rejected; or text"
            )
            has = ", ".join(repr(name[:40]) for name in list(fields)[:12]) or "no fields"
            raise InputError(
                f"it has {has}, but needs {wanted}. Name other fields as in --columns "
                "prompt=NAME,completion=NAME"
            )
        # In a table, a row has every column, and those of other kinds are empty.
        return next((kind for kind in present if _is_filled(kind, fields)), present[0])


def _is_filled(kind: dict[str, str], fields: dict[str, Any]) -> bool:
    if kind == _REPLIES:  # An empty prompt is still one, and the replies do not begin with another.
        return all(fields.get(each["prompt"]) != "" for each in _PAIR_KINDS[:-1])
    if "chosen" in kind:
        return bool(parsed(fields[kind["prompt"]]))
    return any(parsed(fields[name]) for name in kind.values())


def _is_metadata(name: str, value: Any, is_classed: bool) -> bool:
    if name in REASONING_KEYS:
        return isinstance(value, int | float) or str(value).strip().lower() in _SWITCHES
    return is_classed and name in ("label", "labels")


def require_read(chat: Chat, reads: Callable[[str], bool]) -> set[str]:
    """Refuses text for the prompt that the template has no name for. Returns the other fields that
    it has no name for."""
    unread = set()
    for name, value in chat.variables.items():
        if value not in _EMPTY and not reads(name):
            if not isinstance(value, bool) and name != "reasoning_effort":
                raise InputError(
                    f"the chat template does not read '{name[:40]}' of chat_template_kwargs; move "
                    "it into a message, or remove it"
                )
            unread.add(name)
    for number, message in enumerate(chat.messages, 1):
        if message.is_trained and message.others.get("tool_responses") not in _EMPTY:
            raise InputError(
                f"message {number} is a reply, so its 'tool_responses' would be trained; give each "
                "result a message of its own, with the role tool"
            )
        for name, value in message.others.items():
            if value not in _EMPTY and not reads(name):
                if name in _NEVER_DROPPED or name in _ONLY_IN_MESSAGES:
                    raise InputError(
                        f"the chat template does not read '{name}' of message {number}; move it "
                        "into the message's content, or remove it"
                    )
                unread.add(name)
    return unread


def _refuse_dropped(result: str | Chat, kind: dict[str, str], fields: dict[str, Any]) -> None:
    """Data sets often repeat a part of the chat in a field of its own, or all of it as one
    formatted text, which loses nothing."""
    for name in sorted(fields.keys() & _NEVER_DROPPED):
        value = fields[name]
        texts = [result] if isinstance(result, str) else [m.whole_text for m in result.messages]
        is_repeat = isinstance(value, str) and (
            any(value.strip() in text for text in texts)
            or (
                len(texts) > 1
                and all(part.strip() in value for text in texts for part in text.split("\n\n"))
            )
        )
        if not is_repeat:
            used = " and ".join(map(repr, kind.values()))
            columns = ",".join(f"{part}={column}" for part, column in kind.items())
            raise InputError(
                f"it has '{name}' beside {used}, and turnout cannot tell where that belongs; "
                f"write it into {used}, or leave it out with --columns {columns}"
            )


def _require_few(count: int, name: str) -> None:
    if count > MOST_MESSAGES:
        raise InputError(
            f"{name} has {count} messages, above the limit of {MOST_MESSAGES}; split the chat"
        )


def _messages(value: Any, name: str) -> list[Message]:
    value = parsed(value) or []
    if not isinstance(value, list):
        raise InputError(f"{name} must be a list of messages, not {excerpt(value)}")
    _require_few(len(value), name)
    return [read_message(each, f"message {number}") for number, each in enumerate(value, 1)]


def _as_prompt(messages: list[Message]) -> list[Message]:
    for message in messages:
        message.is_trained &= message.is_marked
    return messages


def _exchange(parts: dict[str, Any], kind: dict[str, str], fields: dict[str, Any]) -> Chat:
    """Each side is text, or a list of messages."""

    def side(part: str, role: str, keys: tuple[str, ...] = ()) -> list[Message]:
        value = parts[part]
        if _holds_messages(value):
            return _messages(value, kind[part])
        message = {"role": role, "content": text_of(value, kind[part])}
        reasoning = {key: fields.pop(key) for key in keys if key in fields}
        return [read_message(message | reasoning, kind[part])]

    prompt, completion = side("prompt", "user"), side("completion", "assistant", REASONING_KEYS)
    is_pair = not _holds_messages(parts["prompt"]) and not _holds_messages(parts["completion"])
    return Chat(_as_prompt(prompt) + completion, is_pair)


def _holds_messages(value: Any) -> bool:
    """A text may be the JSON of something else, and stays text."""
    if isinstance(value, list):
        return True
    items = parsed(value)
    return (
        isinstance(items, list)
        and bool(items)
        and all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in items)
    )


def _history(value: Any, name: str) -> list[Message]:
    """Messages, or Alpaca's pairs of a prompt and its reply."""
    value = parsed(value)
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = [
            {"role": role, "content": text}
            for pair in value
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return _as_prompt(_messages(value, name))


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = parsed(value) or []
    if isinstance(value, list):
        items = [
            {"text": item} if name == "documents" and isinstance(item, str) else parsed(item)
            for item in value
        ]
        if all(isinstance(item, dict) for item in items):
            return items
    raise InputError(f"{name} must be a list of objects, not {excerpt(value)}")


def _add_context(chat: Chat, fields: dict[str, Any]) -> None:
    if not fields:
        return
    variables = parsed(fields.pop("chat_template_kwargs", {}))
    if not isinstance(variables, dict):
        raise InputError(f"chat_template_kwargs must be an object, not {excerpt(variables)}")
    chat.variables = {name: value for name, value in variables.items() if value is not None}
    for name in ("enable_thinking", "reasoning_effort"):
        if name in fields:
            value = fields.pop(name)
            flag = {"true": True, "false": False}.get(str(value).lower(), value)
            chat.variables.setdefault(name, flag)
    for source in (fields, chat.variables):
        for name in ("tools", "functions"):
            chat.tools += _objects(source.pop(name, None), name)
        chat.documents += _objects(source.pop("documents", None), "documents")

    count = len(chat.messages)
    has_system = bool(chat.messages) and chat.messages[0].role in ("system", "developer")
    for name in _HISTORY:
        if name in fields:
            chat.messages[has_system:has_system] = _history(fields.pop(name), name)
    for name in _SYSTEM:
        if name in fields and not any(message.role == "system" for message in chat.messages):
            chat.messages.insert(0, Message("system", text_of(fields.pop(name), name)))
    _require_few(len(chat.messages), "the chat")
    chat.is_pair &= len(chat.messages) == count and not (
        chat.tools or chat.documents or chat.variables
    )
