"""Turning a user's file into tokens, and counting what is left out."""

import bisect
import errno
import os
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Encoding

from turnout._core import InputError
from turnout._helper.chat import Span
from turnout._helper.files import read_records
from turnout._helper.limits import LONGEST_RECORD, TOO_LONG
from turnout._helper.lines import FaultAt
from turnout._helper.prepared_file import UNTRAINED, PreparedWriter
from turnout._helper.records import Chat, RecordReader
from turnout._helper.tokenizer import ModelTokenizer

_BATCH_CHARACTERS = 1 << 20
_SECONDS_BETWEEN_MESSAGES = 10
_MOST_NAMED = 5


@dataclass
class _Sample:
    place: str
    text: str
    replies: list[Span] | None = None  # None trains all of it.
    is_templated: bool = False  # It then has its special tokens already.


class _Preparation:
    def __init__(
        self, tokenizer: ModelTokenizer, reader: RecordReader, writer: PreparedWriter
    ) -> None:
        self._tokenizer, self._reader, self._writer = tokenizer, reader, writer
        self.records = 0
        self.has_chats: bool | None = None
        self.end_of_turn = ""
        self._losses: dict[str, tuple[int, list[str]]] = {}  # How many, and the first.
        self._oddities: list[str] = []

    def batches(self, source: Path) -> Iterator[list[_Sample]]:
        batch: list[_Sample] = []
        size = 0
        for place, record in read_records(source):
            self.records += 1
            try:
                sample = self._sample(place, self._reader.read(record))
            except InputError as error:
                raise FaultAt(place, error) from error
            if sample:
                batch.append(sample)
                size += len(sample.text)
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        yield batch

    def _sample(self, place: str, content: str | Chat) -> _Sample | None:
        is_chat = isinstance(content, Chat)
        if not (content.replies if isinstance(content, Chat) else content.strip()):
            self._leave_out(place, "no reply to train on" if is_chat else "no text")
            return None
        if self.has_chats not in (None, is_chat):
            raise InputError("chats and plain texts are mixed; put them in two files")
        if (
            self.has_chats is None
            and isinstance(content, str)
            and content.lstrip().startswith(('{"', '[{"'))
        ):
            self._oddities.append(
                "it is trained on as plain text, but starts like JSON; if it holds records, "
                "name it .jsonl"
            )
        self.has_chats = is_chat
        if isinstance(content, Chat) and any(
            message["role"] == "user" and not message["content"].strip()
            for message in content.messages
        ):
            self._count(place, "a prompt is empty in {} records")
        if isinstance(content, str):
            sample = _Sample(place, content)
        elif content.is_pair and not self._tokenizer.has_template:
            prompt, completion = (message["content"] for message in content.messages)
            sample = _Sample(place, prompt + completion, [(len(prompt), len(prompt + completion))])
        else:
            sample = self._templated(place, content)
        if len(sample.text) > LONGEST_RECORD:
            raise InputError(TOO_LONG)
        try:
            sample.text.encode()
        except UnicodeError as error:
            raise InputError(
                "it has half of a surrogate pair, which is no character; mend its \\u escapes"
            ) from error
        return sample

    def _templated(self, place: str, chat: Chat) -> _Sample:
        template = self._tokenizer.template(bool(chat.tools))
        chat = template.with_calls_shown(chat)
        self._reader.unused |= template.unread_keys(chat)
        text, replies = template.render_with_replies(chat)
        for role in sorted(template.roles_left_out(chat, text)):
            self._count(place, f"the chat template leaves out a {role} message in {{}} records")
        self.end_of_turn = self.end_of_turn or template.end_of_turn
        return _Sample(place, text, replies, is_templated=True)

    def write(self, batch: list[_Sample]) -> None:
        for sample, encoding in zip(
            batch, self._tokenizer.encode_all([each.text for each in batch]), strict=True
        ):
            tokens = encoding.ids if sample.replies is None else _masked(encoding, sample.replies)
            if not sample.is_templated:
                mask = 0 if sample.replies is None else UNTRAINED
                tokens = [
                    *(token | mask for token in self._tokenizer.opening),
                    *tokens,
                    *self._tokenizer.closing,
                ]
            if min(tokens[1:], default=UNTRAINED) >= UNTRAINED:
                self._leave_out(sample.place, "no token to predict")
                continue
            self._writer.add(tokens)

    def _leave_out(self, place: str, reason: str) -> None:
        self._count(place, f"left out {{}} records, for having {reason}")

    def _count(self, place: str, loss: str) -> None:
        """`loss` has a {} for how many records it concerns."""
        count, places = self._losses.get(loss, (0, []))
        self._losses[loss] = count + 1, [*places, place][:_MOST_NAMED]

    def warnings(self) -> list[str]:
        counted = [
            f"{loss.format(f'{count} of {self.records}')}: "
            f"{', '.join(places)}{', ...' if count > len(places) else ''}"
            for loss, (count, places) in self._losses.items()
        ]
        return [*self._oddities, *counted, *([] if self.records else ["it is empty"])]


def _masked(encoding: Encoding, replies: list[Span]) -> list[int]:
    """A token is trained if any of it lies in a reply."""
    ids, offsets = encoding.ids, encoding.offsets
    tokens = [token | UNTRAINED for token in ids]
    for start, end in replies:
        first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
        last = bisect.bisect_left(offsets, end, key=lambda offset: offset[0])
        tokens[first:last] = ids[first:last]
    return tokens


def prepare(
    source: Path,
    target: Path,
    tokenizer: ModelTokenizer,
    columns: list[str],
    origin: dict[str, str],
    say: Callable[[str], None],
) -> None:
    """`target` appears whole, or not at all. `origin` names the tokenizer and template in it."""
    reader = RecordReader(columns)
    partial = target.with_name(f".partial-{target.name}-{socket.gethostname()}-{os.getpid()}")
    said_at = time.monotonic()
    try:
        with partial.open("wb") as file:
            writer = PreparedWriter(file)
            preparation = _Preparation(tokenizer, reader, writer)
            for batch in preparation.batches(source):
                preparation.write(batch)
                if time.monotonic() - said_at > _SECONDS_BETWEEN_MESSAGES:
                    said_at = time.monotonic()
                    say(f"tokenising {source}: {preparation.records} records so far")
            note: dict[str, Any] = {**origin, "warnings": preparation.warnings()}
            if reader.unused:
                note["unused"] = ", ".join(ascii(name[:40]) for name in sorted(reader.unused)[:20])
            for token in tokenizer.ids_of(preparation.end_of_turn):
                note["end_of_turn"] = token
            writer.finish(bool(preparation.has_chats), note)
        partial.replace(target)
    except FaultAt as fault:
        raise InputError(f"{source}, {fault}") from fault
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            f"{source}: tokenising it into {target.parent} failed ({error.strerror}); make room, "
            "or set TURNOUT_CACHE to another folder"
        ) from error
    finally:
        partial.unlink(missing_ok=True)
