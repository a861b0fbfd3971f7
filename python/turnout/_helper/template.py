"""Running a chat template with transformers' code, within limits of time and memory."""

import contextlib
import datetime
import re
import signal
from collections.abc import Iterator
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from turnout._core import InputError
from turnout._helper.encoding import Span
from turnout._helper.limits import LONGEST_RECORD
from turnout._helper.memory import growing_by_at_most

SECONDS = 5.0  # Of processor time for a record, and more for a large one.
SECONDS_PER_MESSAGE = 0.01
SECONDS_PER_CHARACTER = 1e-6
MOST_BYTES = 1 << 30
LONGEST_OUTPUT = 2 * LONGEST_RECORD  # Characters, with room for tags.

_ADVICE = "split the chat, or give another template as chat_template"
_ARGUMENTS = {
    *("messages", "conversations", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask"),
}


class RefusedByTemplate(InputError):
    pass


class OverLimit(InputError):
    pass


class _OutOfTime(BaseException):
    """Jinja swallows an Exception while it folds constants."""


def _time_is_up(*_: object) -> None:
    raise _OutOfTime


@contextlib.contextmanager
def bounded(messages: int = 0, characters: int = 0) -> Iterator[None]:
    """A template is a stranger's program, and Jinja's sandbox limits only what it may touch."""
    seconds = SECONDS + messages * SECONDS_PER_MESSAGE + characters * SECONDS_PER_CHARACTER
    if signal.getsignal(signal.SIGPROF) is not _time_is_up:
        signal.signal(signal.SIGPROF, _time_is_up)
    try:
        with growing_by_at_most(MOST_BYTES):
            try:
                signal.setitimer(signal.ITIMER_PROF, seconds)
                yield
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
    except _OutOfTime:
        raise OverLimit(
            f"the chat template runs for longer than the limit of {seconds:.0f} s; {_ADVICE}"
        ) from None
    except MemoryError:
        raise OverLimit(
            f"the chat template needs more memory than the limit of {MOST_BYTES >> 20} MiB; "
            f"{_ADVICE}"
        ) from None


class Template:
    def __init__(self, source: str, special_tokens: dict[str, str], date: str) -> None:
        self.source = source
        self._words = set(re.findall(r"\w+", source))
        self._variables = special_tokens | {
            "strftime_now": datetime.date.fromisoformat(date).strftime
        }
        self.has_marks = "endgeneration" in self._words

    def reads(self, name: str) -> bool:
        return name in self._words

    def render(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], opens_reply: bool = False
    ) -> str:
        return self._run(messages, variables, add_generation_prompt=opens_reply)[0]

    def render_marked(
        self, messages: list[dict[str, Any]], variables: dict[str, Any]
    ) -> tuple[str, list[Span]]:
        """Also returns the spans that the template puts in {% generation %}."""
        return self._run(messages, variables, return_assistant_tokens_mask=self.has_marks)

    def _run(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], **options: bool
    ) -> tuple[str, list[Span]]:
        for name in variables.keys() & _ARGUMENTS:
            raise InputError(f"chat_template_kwargs cannot set '{name}'; remove it")
        try:
            [text], marked = render_jinja_template(
                [messages], chat_template=self.source, **self._variables | variables, **options
            )
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"line {error.lineno} of the chat template is not valid: {error}"
            ) from error
        except MemoryError:
            raise
        except Exception as error:
            raise RefusedByTemplate(f"the chat template refuses it: {str(error)[:500]}") from error
        if len(text) > LONGEST_OUTPUT:
            raise OverLimit(
                f"the chat template writes more than the limit of {LONGEST_RECORD} characters; "
                f"{_ADVICE}"
            )
        return text, marked[0] if marked else []
