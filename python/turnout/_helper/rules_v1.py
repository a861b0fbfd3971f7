"""How records became tokens under the first rules. Runs that began under them resume with them.

Frozen: any change to the tokens, even a correction, stops those runs from resuming. It checks
nothing, because the data was accepted once and the engine compares the tokens' fingerprint.
"""

import bisect
import contextlib
import datetime
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from os.path import commonprefix
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jinja2
import tokenizers
from jinja2 import ext, nodes, parser, sandbox

from turnout._core import InputError
from turnout._helper.files import read_records
from turnout._helper.prepared_file import UNTRAINED, writing

_Message = dict[str, Any]
_Span = tuple[int, int]

_KINDS = [
    *({"messages": name} for name in ("messages", "conversations", "conversation")),
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "prompt", "completion": "response"},
    {"prompt": "instruction", "completion": "output"},
    {"prompt": "instruction", "completion": "response"},
    {"prompt": "question", "completion": "answer"},
    {"prompt": "input", "completion": "output"},
    {"text": "text"},
    {"text": "content"},
]
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "observation"), "tool"),
}
_STAND_IN, _MARK = "\ufdd0\ufdd1\ufdd0", "\ufdd1\ufdd2\ufdd1"
_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, RecursionError)
_BATCH_CHARACTERS = 1 << 20


class _Chat(NamedTuple):
    messages: list[_Message]
    replies: list[int]
    tools: Any
    is_pair: bool


def _fields(value: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): item for key, item in value.items()}


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(_fields(part)["text"] for part in value)
    return "" if value is None else str(value)


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _message(value: dict[str, Any]) -> tuple[_Message, bool]:
    fields = {key: item for key, item in _fields(value).items() if item is not None}
    role = fields.pop("role", None) or fields.pop("from")
    if role == "function_call":
        calls = json.loads(fields.pop("value"))
        calls = calls if isinstance(calls, list) else [calls]
        role, fields["tool_calls"] = (
            "assistant",
            [{"type": "function", "function": c} for c in calls],
        )
    role = _ROLES.get(role.strip().lower(), role.strip().lower())
    key = next((key for key in ("content", "value", "text") if key in fields), "")
    content = _text(fields.pop(key)) if key else ""
    is_reply = fields.pop("weight", 1) == 1 and role == "assistant"
    says_something = bool(content.strip() or fields.get("tool_calls"))
    return {"role": role, "content": content, **fields}, is_reply and says_something


def _meaning(record: Any, kinds: list[dict[str, str]]) -> str | _Chat:
    if isinstance(record, str):
        return record
    fields = _fields({"messages": record} if isinstance(record, list) else record)
    present = [kind for kind in kinds if all(name in fields for name in kind.values())]
    kind = next((k for k in present if any(_parsed(fields[n]) for n in k.values())), present[0])
    parts = {part: fields.pop(name) for part, name in kind.items()}
    if "text" in parts:
        return _text(parts["text"])

    def side(value: Any, role: str) -> list[tuple[_Message, bool]]:
        given = value if isinstance(value, list) else [{"role": role, "content": _text(value)}]
        return [_message(each) for each in given]

    is_pair = "prompt" in parts and not any(isinstance(value, list) for value in parts.values())
    if "messages" in parts:
        read = side(_parsed(parts["messages"]) or [], "")
    else:
        read = [(message, False) for message, _ in side(parts["prompt"], "user")]
        read += side(parts["completion"], "assistant")
    for name in ("input", "context") if is_pair and kind["prompt"] == "instruction" else ():
        if more := _text(fields.get(name)):
            read[0][0]["content"] += f"\n\n{more}"
    if fields.get("system") and not any(message["role"] == "system" for message, _ in read):
        read.insert(0, ({"role": "system", "content": _text(fields["system"])}, False))
        is_pair = False
    replies = [i for i, (_, is_reply) in enumerate(read) if is_reply]
    return _Chat([each for each, _ in read], replies, _parsed(fields.get("tools")) or None, is_pair)


class _GenerationTag(ext.Extension):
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


def _shared(first: str, second: str) -> int:
    return len(first) if second.startswith(first) else len(commonprefix([first, second]))


class _Template:
    def __init__(self, source: str, variables: dict[str, Any], added: list[str]) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(variables, documents=None, raise_exception=_raise)
        self._template = environment.from_string(source)
        self._added = re.compile("|".join(re.escape(t) for t in added if t.strip()) or "$^")
        self._turn: tuple[bool, str] | None = None
        with contextlib.suppress(*_TEMPLATE_ERRORS):
            self._turn = self._turn_after([{"role": "user", "content": "?"}], None)
        stop = self._added.search(self._turn[1] if self._turn else "")
        self.end_of_turn = stop[0] if stop else ""

    def _marked(self, messages: list[_Message], tools: Any, opens: bool = False) -> str:
        return self._template.render(messages=messages, tools=tools, add_generation_prompt=opens)

    def _render(self, messages: list[_Message], tools: Any, opens: bool = False) -> str:
        return self._marked(messages, tools, opens).replace(_MARK, "")

    def _turn_after(self, earlier: list[_Message], tools: Any) -> tuple[bool, str]:
        """Whether the template opens a reply, and what closes one."""
        answered = self._render([*earlier, {"role": "assistant", "content": _STAND_IN}], tools)
        opened = earlier and self._render(earlier, tools, True) != self._render(earlier, tools)
        return bool(opened), answered.partition(_STAND_IN)[2]

    def with_replies(self, chat: _Chat) -> tuple[str, list[_Span]]:
        messages, tools = chat.messages, chat.tools
        for i, message in enumerate(messages):
            if message.get("tool_calls") and not message["content"]:
                calls = json.dumps(message["tool_calls"], default=str)
                renamed = {"tool_calls": json.loads(calls.replace('"name": "', '"name": "x'))}
                other = self._render([*messages[:i], message | renamed], tools)
                if self._render(messages[: i + 1], tools) == other:
                    message["content"] = None
        pieces = self._marked(messages, tools).split(_MARK)
        text = "".join(pieces)
        if len(pieces) > 1 and len(chat.replies) == sum(m["role"] == "assistant" for m in messages):
            ends = list(itertools.accumulate(map(len, pieces)))
            return text, list(zip(ends[0::2], ends[1::2], strict=False))
        return text, [self._span_of(chat, reply, text) for reply in chat.replies]

    def _span_of(self, chat: _Chat, reply: int, text: str) -> _Span:
        earlier, later = chat.messages[:reply], chat.messages[reply + 1 :]
        replaced = [*earlier, {"role": "assistant", "content": _STAND_IN}, *later]
        before, _, after = self._render(replaced, chat.tools).partition(_STAND_IN)
        start = _shared(before, text)
        end = max(len(text) - _shared(after[::-1], text[::-1]), start)
        is_opened, closing = self._turn or self._turn_after(earlier, chat.tools)
        if earlier and is_opened:
            opening = self._render(earlier, chat.tools, True)
            start = len(opening) if text.startswith(opening) and len(opening) <= end else start
        closing = text[end : end + _shared(closing, text[end:])]
        stop = self._added.search(closing)
        return start, end + (stop.end() if stop else len(closing))


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


class Tokenizer:
    def __init__(self, files: dict[str, str], model_type: str, date: str) -> None:
        def read(name: str) -> dict[str, Any]:
            return dict(json.loads(files.get(name, "{}").removeprefix("\ufeff")))

        config = {k: v for k, v in read("tokenizer_config.json").items() if v is not None}
        named = read("special_tokens_map.json") | config
        special = {k: _content(v) for k, v in named.items() if k.endswith("_token")}
        special = {key: value for key, value in special.items() if isinstance(value, str)}

        definition = read("tokenizer.json") | {"truncation": None, "padding": None}
        steps = json.dumps([definition.get("normalizer"), definition.get("pre_tokenizer")])
        is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
        if model_type == "llama" and is_llama and ('"Prepend"' in steps or '"Metaspace"' in steps):
            scheme = "always" if config.get("legacy") else "first"
            definition["normalizer"] = None
            definition["pre_tokenizer"] = {
                "type": "Metaspace",
                "replacement": "\u2581",
                "prepend_scheme": scheme if config.get("add_prefix_space", True) else "never",
                "split": False,
            }
        listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda i: int(i[0]))
        extra = named.get("extra_special_tokens") or named.get("additional_special_tokens") or []
        keys = (f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
        unsplit = [special[key] for key in keys if key in special]
        unsplit += map(_content, extra if isinstance(extra, list) else [])

        def built(definition: dict[str, Any]) -> Any:
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
            known = {token["content"] for token in definition.get("added_tokens", [])}
            tokenizer.add_tokens(
                [tokenizers.AddedToken(**t) for _, t in listed if t["content"] not in known]
            )
            known.update(token["content"] for _, token in listed)
            tokenizer.add_special_tokens([token for token in unsplit if token not in known])
            return tokenizer

        probe = built(definition).encode("a")
        own = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self._tokenizer = built(definition | {"post_processor": None})
        self._opening = probe.ids[: own[0]] if own else []
        self._closing = (probe.ids[own[-1] + 1 :] if own else []) or self.ids_of(
            special.get("eos_token", "")
        )

        source = (
            files.get("chat_template.jinja")
            or read("chat_template.json").get("chat_template")
            or config.get("chat_template")
        )
        self._sources = (
            {"default": source}
            if isinstance(source, str)
            else {each["name"]: each["template"] for each in source or []}
        )
        self._variables = special | {"strftime_now": datetime.date.fromisoformat(date).strftime}
        self._templates: dict[str, _Template] = {}
        self.has_chats, self.end_of_turn = False, ""

    def ids_of(self, token: str) -> list[int]:
        found = self._tokenizer.token_to_id(token)
        return [] if found is None else [found]

    def _template(self, has_tools: bool) -> _Template:
        name = "tool_use" if has_tools and "tool_use" in self._sources else "default"
        if name not in self._templates:
            added = [t["content"] for t in json.loads(self._tokenizer.to_str())["added_tokens"]]
            self._templates[name] = _Template(self._sources[name], self._variables, added)
        return self._templates[name]

    def documents(self, records: Iterable[Any], columns: list[str]) -> Iterator[list[int]]:
        pairs = [column.lower().partition("=") for column in columns]
        kinds = [{part.strip(): name.strip() for part, _, name in pairs}] if pairs else _KINDS
        batch: list[tuple[str, list[_Span] | None, bool]] = []
        size = 0
        for record in records:
            content = _meaning(record, kinds)
            if not (content.strip() if isinstance(content, str) else content.replies):
                continue
            self.has_chats = not isinstance(content, str)
            if isinstance(content, str):
                batch.append((content, None, False))
            elif content.is_pair and "default" not in self._sources:
                prompt, completion = (message["content"] for message in content.messages)
                batch.append(
                    (prompt + completion, [(len(prompt), len(prompt + completion))], False)
                )
            else:
                template = self._template(bool(content.tools))
                self.end_of_turn = self.end_of_turn or template.end_of_turn
                batch.append((*template.with_replies(content), True))
            size += len(batch[-1][0])
            if size >= _BATCH_CHARACTERS:
                yield from self._encoded(batch)
                batch, size = [], 0
        yield from self._encoded(batch)

    def _encoded(self, batch: list[tuple[str, list[_Span] | None, bool]]) -> Iterator[list[int]]:
        encodings = self._tokenizer.encode_batch([text for text, _, _ in batch])
        for (_, spans, is_templated), encoding in zip(batch, encodings, strict=True):
            tokens = ids = encoding.ids
            mask = 0 if spans is None else UNTRAINED
            if spans is not None:
                tokens, offsets = [token | UNTRAINED for token in ids], encoding.offsets
                for start, end in spans:
                    first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
                    last = bisect.bisect_left(offsets, end, key=lambda offset: offset[0])
                    tokens[first:last] = ids[first:last]
            if not is_templated:
                tokens = [*(token | mask for token in self._opening), *tokens, *self._closing]
            if min(tokens[1:], default=UNTRAINED) < UNTRAINED:
                yield tokens


def prepare(
    source: Path, target: Path, tokenizer: Tokenizer, columns: list[str], origin: dict[str, str]
) -> None:
    with writing(source, target) as writer:
        records = (record for _, record in read_records(source, keeps_nulls=True))
        try:
            for document in tokenizer.documents(records, columns):
                writer.add(document)
        except (*_TEMPLATE_ERRORS, AttributeError) as error:
            raise InputError(
                f"{source}: it is not what the run began with ({type(error).__name__}: {error}); "
                "restore it, or name another out"
            ) from error
        note: dict[str, Any] = {**origin, "warnings": []}
        for token in tokenizer.ids_of(tokenizer.end_of_turn):
            note["end_of_turn"] = token
        writer.finish(tokenizer.has_chats, note)
