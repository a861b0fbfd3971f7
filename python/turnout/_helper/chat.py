"""Finding a chat's replies in what its template writes.

A reply is what the template adds to the prompt for it, up to the token that ends its turn. The
chat's last reply gives a sample. An earlier one joins that sample if it stands there whole and
after the same prompt, and otherwise starts another.
"""

import bisect
import functools
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import NamedTuple

from turnout._core import InputError
from turnout._helper.dialect import Dialect
from turnout._helper.encoding import Span
from turnout._helper.limits import LONGEST_RECORD
from turnout._helper.records import Chat
from turnout._helper.tagged_chat import (
    THINK_TAGS,
    TaggedChat,
    Tagging,
    with_call_ids,
    with_known_roles,
    with_reasoning_apart,
)
from turnout._helper.tags import PLACE, TAG_LENGTH, Kind, kind_of, untagged
from turnout._helper.template import RefusedByTemplate, bounded

MOST_MESSAGES_IN_SAMPLES = 1 << 16
# Rendering each reply's prompt takes time in the square of a chat's length. In a chat with more
# replies than this, one that is framed like one that was rendered is taken to be like it.
_RENDERED_REPLIES = 16
_LONGEST_TOKEN = 128
_ANOTHER_TEMPLATE = "give a template that writes it as chat_template"


class _Disturbed(Exception):
    """The template does something else when it sees the tags."""


class _Reply(NamedTuple):
    """A reply as the last of its chat."""

    prompt: str
    whole: str  # As the template wrote it.
    text: str  # That, after the prompt's history and with its end of turn.
    start: int
    first_tag: str
    end: int
    marked: list[Span]


class _Frame(NamedTuple):
    """What stands around a reply's own texts."""

    header: str
    lead_in: str  # It follows the header, and is trained.
    ending: str


@dataclass
class _Sample:
    text: str
    marked: list[Span]
    spans: dict[int, Span] = field(default_factory=dict)
    frames: dict[tuple[object, ...], set[_Frame]] = field(default_factory=dict)

    @functools.cached_property
    def places(self) -> dict[str, int]:
        """Where each tag first is."""
        return {found[0]: found.start() for found in reversed([*PLACE.finditer(self.text)])}


def samples_of(chat: Chat, dialect: Dialect) -> list[list[str]]:
    """Each sample is in pieces, of which every second is trained. Turn markers that were in the
    chat's own texts are still `dialect.markers`' stand-ins."""
    if not dialect.has_end:
        raise InputError(
            "the chat template writes nothing after a reply, so the model could not learn to stop; "
            "give one that writes eos_token there as chat_template"
        )
    chat = with_call_ids(with_reasoning_apart(chat, dialect), dialect)
    size = sum(len(message.content) + len(message.reasoning) for message in chat.messages)
    with bounded(len(chat.messages), size):
        for tagging in (Tagging.AT_EDGES, Tagging.IN_MIDDLE):
            try:
                return _Search(chat, dialect, tagging).samples()
            except _Disturbed:
                continue
    raise InputError(
        "the chat template rewrites the messages' texts, so that the replies cannot be found in "
        "it; give another as chat_template"
    )


class _Search:
    def __init__(self, chat: Chat, dialect: Dialect, tagging: Tagging) -> None:
        self._chat, self._folded = with_known_roles(chat, dialect)
        self._messages = self._chat.messages
        self._dialect, self._template = dialect, dialect.template
        self._tagged = TaggedChat(self._chat, dialect, tagging)
        self._plain = TaggedChat(self._chat, dialect, Tagging.NONE)

    def samples(self) -> list[list[str]]:
        samples: list[_Sample] = []
        sample = self._with_trailing_messages()
        messages = characters = 0
        replies = self._chat.replies
        is_long = len(replies) > _RENDERED_REPLIES
        for index in reversed(replies):
            span = self._span_by_frame(sample, index) if sample and is_long else None
            if not span:
                reply = self._alone(index)
                span = self._span_in(sample, index, reply) if sample else None
                if not sample or not span:
                    sample, span = self._new_sample(index, reply), (reply.start, reply.end)
                elif is_long:
                    self._learn_frame(sample, index, span)
            assert sample
            if not sample.spans:
                self._require_prompt(sample, index)
                samples.append(sample)
                messages, characters = messages + index + 1, characters + len(sample.text)
                if len(samples) > 1:
                    _require_few(messages, characters)
            sample.spans[index] = span
        return [self._pieces(sample) for sample in reversed(samples)]

    def _name(self, index: int) -> str:
        return f"message {index + 1 + self._folded}"

    def _with_trailing_messages(self) -> _Sample | None:
        if self._messages[-1].is_trained:
            return None
        try:
            text, marked = self._template.render_marked(
                self._tagged.history, self._tagged.variables
            )
            plain = self._template.render(self._plain.history, self._plain.variables)
        except RefusedByTemplate:
            return None  # Nothing is trained on them, or after them.
        return _Sample(text, marked) if untagged(text) == plain else None

    def _new_sample(self, index: int, reply: _Reply) -> _Sample:
        plain, _ = self._plain.written_to(index)
        if untagged(reply.whole) != THINK_TAGS.restore(plain):
            raise _Disturbed
        return _Sample(reply.text, reply.marked if reply.text.startswith(reply.whole) else [])

    def _alone(self, index: int) -> _Reply:
        tagged, message = self._tagged, self._messages[index]
        whole, marked = tagged.written_to(index)
        if THINK_TAGS.are_in(whole):
            marked = [(_restored(whole, start), _restored(whole, end)) for start, end in marked]
            whole = THINK_TAGS.restore(whole)
        places = [(whole.find(tag), tag) for tag in tagged.tags[index]]
        first, first_tag = min(places)
        if first < 0:
            raise self._loss(index, first_tag)
        if message.reasoning and kind_of(first_tag) is Kind.CALL:  # It would follow the call.
            raise self._loss(index, tagged.tags[index][0])
        prompt = (
            self._template.render(tagged.history[:index], tagged.variables, True) if index else ""
        )
        if index and whole.startswith(prompt):
            text, start = whole, len(prompt)
        elif (header := self._before_prefill(prompt, index)) and whole.startswith(header):
            text, start = prompt + whole[len(header) :], len(prompt)
        elif kind_of(first_tag) is Kind.REASONING and prompt.rstrip().endswith("<think>"):
            text, start = prompt + whole[self._text_start(whole, first, first_tag) :], len(prompt)
        elif index or kind_of(first_tag) is Kind.CONTENT:
            text = _after_history_of(prompt, whole, first)
            start = self._start_after(prompt, text, first_tag)
            if message.calls and len(opened := self._opened(index, prompt)) > start:
                text, start = opened + text[start:], len(opened)
        else:
            raise InputError(
                "the chat starts with reasoning or a tool call; put a prompt before it"
            )
        last = max(text.rfind(tag) for _, tag in places) + TAG_LENGTH
        text += self._dialect.borrowed[bool(message.calls)]
        end = self._end_after(text, last, index)
        if not self._is_only(index, text, (start, end)):
            raise InputError(
                f"the chat template writes other messages inside {self._name(index)}, which is a "
                "reply; give another as chat_template"
            )
        return _Reply(prompt, whole, text, start, first_tag, end, marked)

    def _before_prefill(self, prompt: str, index: int) -> str:
        """The prompt up to the empty reasoning that it ends in, if it ends in any."""
        prefill = self._dialect.prefill
        is_prefilled = prefill and prompt.endswith(prefill) and not self._messages[index].reasoning
        return prompt.removesuffix(prefill) if is_prefilled else ""

    def _text_start(self, text: str, place: int, first_tag: str) -> int:
        lead = self._tagged.leads.get(first_tag, "")
        return place - len(
            commonprefix([lead[::-1], text[max(place - len(lead), 0) : place][::-1]])
        )

    def _start_after(self, prompt: str, text: str, first_tag: str) -> int:
        """A template may open a reply in another way once it is finished."""
        if prompt and text.startswith(prompt):
            return len(prompt)
        shared = self._shared(prompt, text)
        if kind_of(first_tag) is Kind.CONTENT:
            return max(shared, self._text_start(text, text.find(first_tag), first_tag))
        return shared

    def _opened(self, index: int, prompt: str) -> str:
        """The prompt, as far as a plain reply would keep it. Some of DeepSeek's templates forget to
        open the turn of any call but a chat's first."""
        later = [{"role": "assistant", "content": "."}, {"role": "user", "content": "?"}]
        try:
            text = self._template.render(
                self._tagged.history[:index] + later, self._tagged.variables
            )
        except RefusedByTemplate:
            return ""
        return prompt[: self._shared(prompt, text)]

    def _shared(self, first: str, second: str) -> int:
        """How long a start they share, in whole added tokens."""
        length = _shared_length(first, second)
        window = max(length - _LONGEST_TOKEN, 0), length + _LONGEST_TOKEN
        for text in (first, second):
            for token in self._dialect.tokens.pattern.finditer(text, *window):
                if token.start() < length < token.end():
                    return token.start()
        return length

    def _end_after(self, text: str, last: int, index: int) -> int:
        dialect = self._dialect
        if not dialect.end_of_turn or any(dialect.borrowed):
            return len(text)
        if (place := text.find(dialect.end_of_turn, last)) >= 0:
            return place + len(dialect.end_of_turn)
        # Calls may have an end of their own.
        tokens = list(dialect.tokens.pattern.finditer(text, last))
        if not tokens or tokens[-1][0] not in dialect.tokens.special:
            raise InputError(
                f"the chat template writes no end of turn after {self._name(index)}, so the model "
                f"could not learn to stop; {_ANOTHER_TEMPLATE}"
            )
        return tokens[-1].end()

    def _is_only(self, index: int, text: str, span: Span) -> bool:
        return set(PLACE.findall(text, *span)) == set(self._tagged.tags[index])

    def _span_in(self, sample: _Sample, index: int, reply: _Reply) -> Span | None:
        text = sample.text
        if text.startswith(reply.text[: reply.end]):
            return reply.start, reply.end
        if self._messages[index].calls and self._before_prefill(reply.prompt, index):
            return None  # A call is rarely last, so none would be trained after its real prompt.
        place = text.find(reply.first_tag)
        is_in_place = text.startswith(reply.text[: reply.start])
        if place < 0 or (self._messages[index].reasoning and not is_in_place):
            return None
        # Only the template's own words may differ: an empty <think>, or which token ends the turn.
        own_place = reply.text.find(reply.first_tag)
        own_start = self._text_start(reply.text, own_place, reply.first_tag)
        body, end = reply.text[own_start : reply.end], self._dialect.end_of_turn
        place -= own_place - own_start
        if not text.startswith(body, place) and body.endswith(end):
            body = body.removesuffix(end) + self._dialect.earlier_end
        if place < 0 or not text.startswith(body, place):
            return None
        if is_in_place:
            start = reply.start
        elif index and text.startswith(reply.prompt):
            start = len(reply.prompt)
        else:
            history = self._tagged.history[:index]
            closed = self._template.render(history, self._tagged.variables) if index else ""
            if not text.startswith(reply.prompt[: self._shared(reply.prompt, closed)]):
                return None
            start = self._start_after(reply.prompt, text, reply.first_tag)
            if self._messages[index].calls and len(self._opened(index, reply.prompt)) > start:
                return None
        span = start, place + len(body)
        return span if self._is_only(index, text, span) else None

    def _form(self, index: int) -> tuple[object, ...]:
        roles = (message.role for message in self._messages[max(index - 1, 0) : index + 2])
        return (*roles, *{kind_of(tag): None for tag in self._tagged.tags[index]})

    def _own_places(self, sample: _Sample, index: int) -> Span:
        places = [sample.places[tag] for tag in self._tagged.tags[index]]
        return min(places), max(places) + TAG_LENGTH

    def _learn_frame(self, sample: _Sample, index: int, span: Span) -> None:
        text, (start, end) = sample.text, span
        first, last = self._own_places(sample, index)
        tokens, window = self._dialect.tokens.pattern, max(start - _LONGEST_TOKEN, 0)
        before = [found.start() for found in tokens.finditer(text, window, start)][-1:]
        before += [found.end() for found in PLACE.finditer(text, window, start)][-1:]
        after = [found[0] for found in tokens.finditer(text, last, end) if found.end() == end]
        ending = after[0] if after else self._dialect.closing
        if before and ending and text.find(ending, last) + len(ending) == end:
            frame = _Frame(text[max(before) : start], text[start:first], ending)
            sample.frames.setdefault(self._form(index), set()).add(frame)

    def _span_by_frame(self, sample: _Sample, index: int) -> Span | None:
        # If anything of its turn was dropped, its prompt may have been another.
        for earlier in range(index, max(index - 2 * _RENDERED_REPLIES, -1), -1):
            if any(tag not in sample.places for tag in self._tagged.tags[earlier]):
                return None
            if self._messages[earlier].role == "user" and not self._messages[earlier - 2].calls:
                break
        text, (first, last) = sample.text, self._own_places(sample, index)
        for header, lead_in, ending in sorted(sample.frames.get(self._form(index), ())):
            if text.endswith(header + lead_in, 0, first) and (end := text.find(ending, last)) >= 0:
                span = first - len(lead_in), end + len(ending)
                if self._is_only(index, text, span):
                    return span
        return None

    def _require_prompt(self, sample: _Sample, reply: int) -> None:
        """A template may drop the reasoning of earlier replies, and what they say beside a call."""
        present = set(PLACE.findall(sample.text))
        for tag in self._tagged.context_tags:
            if tag not in present:
                name = "tools" if kind_of(tag) is Kind.TOOL else "documents"
                raise InputError(
                    f"the chat template leaves out '{name}'; {_ANOTHER_TEMPLATE}, or move the "
                    f"{name} into a message"
                )
        for index, tags in enumerate(self._tagged.tags[:reply]):
            message = self._messages[index]
            for tag in (tag for tag in tags if tag not in present):
                is_aside = message.calls or "</think>" in message.content
                is_spared = kind_of(tag) is Kind.REASONING or (
                    kind_of(tag) is Kind.CONTENT and message.role == "assistant" and is_aside
                )
                if not is_spared:
                    raise self._loss(index, tag)

    def _loss(self, index: int, tag: str) -> InputError:
        message, name = self._messages[index], self._name(index)
        what, advice = f"the text of {name}", ""
        if kind_of(tag) is Kind.REASONING:
            what, advice = f"the reasoning of {name}", ", or remove the reasoning"
        elif kind_of(tag) is Kind.CALL:
            what = f"the tool calls of {name}"
            if len(message.calls) > 1 or message.content.strip():
                advice = ", or give each call a message of its own, with no text"
        elif message.calls:
            advice = ", or remove the text beside the tool calls"
        elif message.role != "assistant":
            what = f"{name}, which is the {message.role}'s"
            advice = ", or move the text into a user's message" if message.role != "user" else ""
        return InputError(f"the chat template leaves out {what}; {_ANOTHER_TEMPLATE}{advice}")

    def _as_marked(self, sample: _Sample, index: int, span: Span) -> list[Span]:
        """A template's {% generation %} marks decide, if they hold this reply and nothing else."""
        low = bisect.bisect_right(sample.marked, span[0], key=lambda each: each[1])
        high = bisect.bisect_left(sample.marked, span[1], key=lambda each: each[0])
        spans, own = sample.marked[low:high], self._tagged.tags[index]
        inside = {tag for each in spans for tag in PLACE.findall(sample.text, *each)}
        if own[-1] not in inside or not inside <= set(own):
            return [span]
        return [*spans[:-1], (spans[-1][0], max(spans[-1][1], span[1]))]

    def _pieces(self, sample: _Sample) -> list[str]:
        cuts = [0]
        for index, span in sorted(sample.spans.items()):
            for start, end in self._as_marked(sample, index, span) if sample.marked else [span]:
                cuts += max(start, cuts[-1]), max(end, cuts[-1])
        ends = [*cuts[1:], len(sample.text)]
        return [untagged(sample.text[start:end]) for start, end in zip(cuts, ends, strict=True)]


def _require_few(messages: int, characters: int) -> None:
    if messages > MOST_MESSAGES_IN_SAMPLES or characters > LONGEST_RECORD:
        raise InputError(
            "the chat template rewrites earlier turns, so each needs a sample of its own, and "
            f"together they pass the limit of {MOST_MESSAGES_IN_SAMPLES} messages or "
            f"{LONGEST_RECORD} characters; split the chat"
        )


def _restored(text: str, place: int) -> int:
    return len(THINK_TAGS.restore(text[:place]))


def _after_history_of(prompt: str, whole: str, reply: int) -> str:
    """`whole`, with the messages before its reply as `prompt` has them."""
    for found in reversed([*PLACE.finditer(whole, 0, reply)]):
        if (place := prompt.rfind(found[0])) >= 0:
            return prompt[:place] + whole[found.start() :]
    return whole


def _shared_length(first: str, second: str) -> int:
    """Halving compares whole slices, which is far quicker than a loop over characters."""
    lengths = range(min(len(first), len(second)))
    return bisect.bisect_left(lengths, True, key=lambda i: not second.startswith(first[: i + 1]))
