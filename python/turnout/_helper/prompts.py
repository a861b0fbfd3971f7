"""Records as prompts: the tokens that training would put before their last replies."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from turnout._core import InputError
from turnout._helper.dialect import NO_THINKING
from turnout._helper.files import holds_records, read_records
from turnout._helper.lines import FaultAt, Placed
from turnout._helper.messages import Message
from turnout._helper.prepare import joined_pair, require_text
from turnout._helper.records import Chat, Excluded, Preference, RecordReader, require_read
from turnout._helper.tagged_chat import (
    TaggedChat,
    Tagging,
    with_call_ids,
    with_known_roles,
    with_reasoning_apart,
)
from turnout._helper.template import bounded
from turnout._helper.tokenizer import ModelTokenizer, Text


class PromptEncoder:
    def __init__(
        self,
        tokenizer: ModelTokenizer,
        as_chat: bool,
        system: str,
        thinking: bool | None,
        columns: list[str],
    ) -> None:
        self._tokenizer, self._as_chat = tokenizer, as_chat
        self._system, self._thinking = system, thinking
        self._reader = RecordReader(columns, needs_reply=False)

    def of_file(self, source: Path) -> Iterator[dict[str, Any]]:
        records = read_records(source)
        try:
            yield from self._encode_all(records if holds_records(source) else _lines(records))
        except (FaultAt, InputError) as error:
            raise InputError(f"{source}: {error}") from error

    def of_json(self, records: list[str]) -> Iterator[dict[str, Any]]:
        def parsed() -> Iterator[Placed]:
            for number, record in enumerate(records, 1):
                place = f"prompt {number}" if len(records) > 1 else "prompt"
                try:
                    yield place, json.loads(record.lstrip("\ufeff"))
                except (ValueError, RecursionError) as error:
                    raise InputError(f"{place}: it is not valid JSON: {error}") from error

        return self._encode_all(parsed())

    def _encode_all(self, records: Iterable[Placed]) -> Iterator[dict[str, Any]]:
        for place, record in records:
            try:
                yield {"place": place, **self._encode(self._read(record))}
            except InputError as error:
                raise InputError(f"{place}: {error}") from error

    def _read(self, record: Any) -> str | Chat:
        content = self._reader.read(record)
        if isinstance(content, Excluded):  # What is kept from training is still answered.
            return self._read(
                {k: v for k, v in record.items() if k.strip().lower() != content.mark}
            )
        if isinstance(content, Preference):
            return content.chosen.messages[0].content if content.is_verbatim else content.chosen
        if isinstance(content, str) and self._as_chat:
            return Chat([Message("user", content)])
        return content

    def _encode(self, content: str | Chat) -> dict[str, Any]:
        if isinstance(content, str):
            return {"ids": self._plain(content), "is_chat": False, "reference": None}
        if [message.role for message in content.messages] in ([], ["assistant"]):
            raise InputError("it has no message to reply to")
        last = content.messages[-1]
        has_reply = last.role == "assistant"
        is_chat = self._as_chat or not content.is_pair or self._tokenizer.has_template
        if is_chat:
            ids = self._templated(content, has_reply)
        else:
            reply = dataclasses.replace(last, content=last.content or ".")
            text, spans, _ = joined_pair(Chat([content.messages[0], reply]))
            ids = self._plain(text[: spans[0][0]] if spans else text)
        reference = last.content if has_reply and last.content else None
        return {"ids": ids, "is_chat": is_chat, "reference": reference}

    def _plain(self, text: str) -> list[int]:
        require_text(text)
        return self._tokenizer.encode_text(text)

    def _templated(self, chat: Chat, has_reply: bool) -> list[int]:
        dialect = self._tokenizer.dialect(bool(chat.tools))
        require_read(chat, dialect.template.reads)
        if self._system and chat.messages[0].role not in ("system", "developer"):
            chat.messages.insert(0, Message("system", self._system))
        chat, _ = with_known_roles(
            with_call_ids(with_reasoning_apart(chat, dialect), dialect), dialect
        )
        switch = {None: {}, True: dialect.thinking, False: NO_THINKING}[self._thinking]
        with bounded(len(chat.messages), sum(len(each.whole_text) for each in chat.messages)):
            plain = TaggedChat(chat, dialect, Tagging.NONE)
            history = plain.history[:-1] if has_reply else plain.history
            prompt = dialect.template.render(history, plain.variables | switch, opens_reply=True)
        text = Text.joined([prompt], dialect.markers)._replace(spans=None)
        require_text(text.text)
        [ids] = self._tokenizer.encode_all([text])
        return ids.tolist()


def _lines(documents: Iterable[Placed]) -> Iterator[Placed]:
    lines = "".join(text for _, text in documents).split("\n")
    return ((f"line {number}", line) for number, line in enumerate(lines, 1) if line.strip())


def split_reply(text: str, tokenizer: ModelTokenizer) -> tuple[str, str]:
    """A generated reply's reasoning and content, without the model's tokens around them."""
    dialect = tokenizer.dialect() if tokenizer.has_template else None
    opener, closer = (dialect and dialect.notation) or ("<think>", "</think>")
    reasoning, is_closed, content = text.rpartition(closer)
    if not is_closed and text.lstrip().startswith(opener):  # It was cut off.
        reasoning, content = text, ""
    elif not is_closed and dialect and dialect.notation:
        # gpt-oss's closer ends in the header that a reply without reasoning has too.
        headers = [closer[token.start() :] for token in dialect.tokens.pattern.finditer(closer)]
        content = text.removeprefix(next(filter(text.startswith, headers), ""))
    return reasoning.strip().removeprefix(
        opener
    ).strip(), content.lstrip() if is_closed else content
