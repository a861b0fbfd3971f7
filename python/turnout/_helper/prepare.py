"""Turning a user's file into tokens, and counting what is left out."""

from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from turnout._core import InputError
from turnout._helper.dialect import Dialect
from turnout._helper.files import read_records
from turnout._helper.layouts import Layouts
from turnout._helper.limits import LONGEST_RECORD, TOO_LONG
from turnout._helper.lines import FaultAt
from turnout._helper.preferences import align_replies
from turnout._helper.prepared_file import UNTRAINED, Kind, PreparedWriter, writing
from turnout._helper.records import Chat, Excluded, Preference, RecordReader, require_read
from turnout._helper.tokenizer import ModelTokenizer, Text

_BATCH_CHARACTERS = 1 << 18
_MOST_NAMED = 5
_LEADS_ON = tuple("=>([{")  # A prompt that ends in one of these is meant to be continued directly.
_NO_REASONING = (
    "{} records have no reasoning, so they train the non-thinking mode, which is not the "
    "template's default; generate with --thinking=false, and serve with enable_thinking=False"
)
# Kimi K2.5's template takes them from its tokenizer's code, which is never run.
_TOOLS_AS_JSON = (
    "the tools of {} records are written as JSON, where the model's own tokenizer writes TypeScript"
)


class _Record(NamedTuple):
    place: str
    samples: list[Text]
    is_templated: bool  # It then has its special tokens already.


class _Preparation:
    def __init__(
        self, tokenizer: ModelTokenizer, reader: RecordReader, writer: PreparedWriter
    ) -> None:
        self._tokenizer, self._reader, self._writer = tokenizer, reader, writer
        self.records = 0
        self.kind: Kind | None = None
        self.end_of_turn = self.end_of_call = ""
        self._layouts: dict[Dialect, Layouts] = {}
        self._counts: dict[str, tuple[int, list[str]]] = {}  # How many, and the first.
        self._last_counted: dict[str, str] = {}

    def batches(self, source: Path) -> Iterator[list[_Record]]:
        batch: list[_Record] = []
        size = 0
        for place, value in read_records(source):
            self.records += 1
            try:
                record = self._record(place, value)
            except InputError as error:
                raise FaultAt(place, error) from error
            if record:
                batch.append(record)
                size += sum(len(sample.text) for sample in record.samples)
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        yield batch

    def _record(self, place: str, value: Any) -> _Record | None:
        if self.records == 1 and isinstance(value, str) and self._reader.starts_with_record(value):
            raise InputError(
                "it would be trained as plain text, but holds JSON records; name the file .jsonl, "
                'or, to train on the JSON itself, put it in the "text" of a record'
            )
        content = self._reader.read(value)
        if isinstance(content, Excluded):
            self._count(place, f"left out {{}} records, as their '{content.mark}' asks")
            return None
        kind, chats = _chats_of(content)
        is_blank = isinstance(content, str) and not content.strip()
        if is_blank or not all(chat.replies for chat in chats):
            self._leave_out(place, "no text" if is_blank else "no reply to train on")
            return None
        if self.kind not in (None, kind):
            raise InputError(
                "preference pairs and other records are mixed; DPO takes only pairs, so remove the "
                "others"
                if Kind.PAIRS in (kind, self.kind)
                else "chats and plain texts are mixed; put them in two files"
            )
        self.kind = kind
        if chats and any(m.role == "user" and not m.content.strip() for m in chats[0].messages):
            self._count(place, "a prompt is empty in {} records")
        record = self._rendered(place, content, chats)
        for sample in record.samples:
            require_text(sample.text)
        return record

    def _rendered(self, place: str, content: str | Chat | Preference, chats: list[Chat]) -> _Record:
        if isinstance(content, str):
            return _Record(place, [Text(content)], False)
        if isinstance(content, Preference) and content.is_verbatim:
            texts = [Text.joined([each.whole_text for each in chat.messages]) for chat in chats]
            return _Record(place, texts, False)
        if all(chat.is_pair for chat in chats) and not self._tokenizer.has_template:
            return _Record(place, [joined_pair(chat) for chat in chats], False)
        return _Record(
            place, [each for chat in chats for each in self._templated(place, chat)], True
        )

    def _templated(self, place: str, chat: Chat) -> list[Text]:
        dialect = self._tokenizer.dialect(bool(chat.tools))
        self._reader.unused |= require_read(chat, dialect.template.reads)
        self.end_of_turn = self.end_of_turn or dialect.end_of_turn
        if dialect.end_of_call != dialect.end_of_turn and any(m.calls for m in chat.messages):
            self.end_of_call = self.end_of_call or dialect.end_of_call
        if chat.tools and dialect.template.reads("tools_ts_str"):
            self._count(place, _TOOLS_AS_JSON)
        if dialect.thinks_by_default and not any(
            m.reasoning or "</think>" in m.content for m in chat.messages
        ):
            self._count(place, _NO_REASONING)
        if dialect not in self._layouts:
            self._layouts[dialect] = Layouts(dialect)
        samples = self._layouts[dialect].samples_of(chat)
        if self.kind == Kind.PAIRS:
            samples = [_side_of_pair(samples, chat)]
        return [Text.joined(pieces, dialect.markers) for pieces in samples]

    def write(self, batch: list[_Record]) -> None:
        encoded = self._tokenizer.encode_all([each for record in batch for each in record.samples])
        for place, samples, is_templated in batch:
            documents = []
            for sample in samples:
                try:
                    tokens = next(encoded)
                except InputError as error:
                    raise FaultAt(place, error) from error
                if not is_templated:
                    self._enclose(tokens, 0 if sample.spans is None else UNTRAINED)
                if any(tokens[i] < UNTRAINED for i in range(len(tokens) - 1, 0, -1)):
                    documents.append(tokens)
            if len(documents) < (2 if self.kind == Kind.PAIRS else 1):
                self._leave_out(place, "no token to predict")
                continue
            if self.kind == Kind.PAIRS:
                align_replies(*documents)
                if documents[0] == documents[1]:
                    self._count(place, "chosen and rejected are the same in {} records")
            for number, tokens in enumerate(documents):
                self._writer.add(tokens, continues_record=number > 0)

    def _enclose(self, tokens: "array[int]", mask: int) -> None:
        """A text that was formatted for the model has its first and last tokens already."""
        opening, closing = self._tokenizer.opening, self._tokenizer.closing
        if [token & ~UNTRAINED for token in tokens[: len(opening)]] != opening:
            tokens[:0] = array("I", (token | mask for token in opening))
        # A file ends in a line break, even after its end of text.
        end = len(tokens)
        while end > max(len(tokens) - 4, 0) and self._is_space(tokens[end - 1]):
            end -= 1
        if closing and tokens[max(end - len(closing), 0) : end].tolist() == closing:
            del tokens[end:]
        else:
            tokens.extend(closing)

    def _is_space(self, token: int) -> bool:
        return token < UNTRAINED and not self._tokenizer.decode([token]).strip()

    def _leave_out(self, place: str, reason: str) -> None:
        self._count(place, f"left out {{}} records, for having {reason}")

    def _count(self, place: str, notice: str) -> None:
        """`notice` has a {} for how many records it concerns."""
        if self._last_counted.get(notice) == place and self.kind == Kind.PAIRS:
            return  # Both of its chats gave cause.
        self._last_counted[notice] = place
        count, places = self._counts.get(notice, (0, []))
        self._counts[notice] = count + 1, [*places, place][:_MOST_NAMED]

    def warnings(self) -> list[str]:
        counted = [
            f"{notice.format(f'{count} of {self.records}')}: "
            f"{', '.join(places)}{', ...' if count > len(places) else ''}"
            for notice, (count, places) in self._counts.items()
        ]
        return [*counted, *([] if self.records else ["it is empty"])]


def _chats_of(content: str | Chat | Preference) -> tuple[Kind, list[Chat]]:
    if isinstance(content, Preference):
        return Kind.PAIRS, [content.chosen, content.rejected]
    return (Kind.CHATS, [content]) if isinstance(content, Chat) else (Kind.DOCUMENTS, [])


def _side_of_pair(samples: list[list[str]], chat: Chat) -> list[str]:
    """As in TRL, what the template writes after the last end of turn is scored too."""
    if len(samples) > 1:
        raise InputError(
            "the chat template rewrites earlier turns, so the replies of chosen or rejected cannot "
            "be scored together; give each one reply"
        )
    [pieces] = samples
    return [*pieces[:-2], "".join(pieces[-2:])] if chat.messages[-1].is_trained else pieces


def joined_pair(pair: Chat) -> Text:
    prompt, completion = (message.whole_text for message in pair.messages)
    is_apart = not prompt[-1:].strip() or completion[0].isspace() or prompt.endswith(_LEADS_ON)
    return Text.joined([prompt if is_apart else f"{prompt}\n", completion])


def require_text(text: str) -> None:
    if len(text) > LONGEST_RECORD:
        raise InputError(TOO_LONG)
    try:
        text.encode()
    except UnicodeError as error:
        raise InputError(
            "it has half of a surrogate pair, which is no character; fix its \\u escapes"
        ) from error


def prepare(
    source: Path,
    target: Path,
    tokenizer: ModelTokenizer,
    columns: list[str],
    origin: dict[str, str],
) -> None:
    """`origin` names the tokenizer and template in `target`."""
    reader = RecordReader(columns)
    with writing(source, target) as writer:
        preparation = _Preparation(tokenizer, reader, writer)
        for batch in preparation.batches(source):
            preparation.write(batch)
        note: dict[str, Any] = {**origin, "warnings": preparation.warnings()}
        for key, names in (("unused", reader.unused), ("appended", reader.appended)):
            if names:
                note[key] = ", ".join(ascii(name[:40]) for name in sorted(names)[:20])
        ends = {"end_of_turn": preparation.end_of_turn, "end_of_call": preparation.end_of_call}
        note |= {key: token for key, end in ends.items() for token in tokenizer.ids_of(end)}
        writer.finish(preparation.kind or Kind.DOCUMENTS, note)
