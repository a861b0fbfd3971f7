"""What a template expects and how it ends a turn, found by giving it small chats."""

import itertools
import json
import re
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from turnout._core import InputError
from turnout._helper.messages import REASONING_KEYS
from turnout._helper.tags import Kind, StandIns, any_of, tag
from turnout._helper.template import RefusedByTemplate, Template

# The names under which templates take the request to reason.
THINKING = {"enable_thinking": True, "thinking": True}
NO_THINKING: dict[str, Any] = dict.fromkeys(THINKING, False)

_SYSTEM, _ASKED, _REPLY, _AGAIN, _NAME, _VALUE, _THOUGHT = (tag(Kind.CONTENT, i) for i in range(7))
_ABOUT_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
EMPTY_THOUGHT = "<think></think>"
_CALL_ID = "call12345"  # Mistral's templates insist on nine characters.


def _said(role: str, content: Any, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


class AddedTokens:
    """Those of a tokenizer that could frame a turn. Some also add words, or runs of spaces."""

    def __init__(self, is_special: dict[str, bool], named: dict[str, str]) -> None:
        self.special = {token for token, flag in is_special.items() if flag and token.strip()}
        self.named = {token for token in named.values() if token in is_special and token.strip()}
        self.end_of_text = named.get("eos_token")
        bracketed = {token for token in is_special if token.strip().startswith(("<", "["))}
        self.pattern = any_of([*self.special | self.named | bracketed])


@dataclass
class CallForm:
    is_nested: bool = True  # The name and arguments are under `function`.
    no_content: str | None = ""
    takes_object: bool = True
    takes_text: bool = False


class Dialect:
    def __init__(self, template: Template, tokens: AddedTokens) -> None:
        self.template, self.tokens = template, tokens
        self._start = [_said("user", _ASKED)]
        self.roles = {
            role
            for role in ("system", "developer")
            if _SYSTEM in self._try([_said(role, _SYSTEM), *self._start], opens_reply=True)
        }
        if "system" in self.roles:  # A default system prompt could mention any token.
            self._start.insert(0, _said("system", _SYSTEM))
        self.takes_flat_tools = _NAME in self._try(self._start, tools=[self._tool()["function"]])
        self.calls = self._call_form()
        self._find_results()
        self._find_reasoning()
        self._find_ends()

    def _try(self, messages: list[dict[str, Any]], opens_reply: bool = False, **more: Any) -> str:
        try:
            return self.template.render(messages, more, opens_reply)
        except RefusedByTemplate:
            return ""

    def _after_start(self, *messages: dict[str, Any], **more: Any) -> str:
        return self._try([*self._start, *messages], **more)

    @staticmethod
    def _tool() -> dict[str, Any]:
        properties = {"key": {"type": "string", "description": "A key"}}
        parameters = {"type": "object", "properties": properties, "required": ["key"]}
        function = {"name": _NAME, "description": "A tool", "parameters": parameters}
        return {"type": "function", "function": function}

    @staticmethod
    def _call(form: CallForm, arguments: Any) -> dict[str, Any]:
        function = {"name": _NAME, "arguments": arguments}
        call = {"type": "function", "function": function} if form.is_nested else function
        return _said("assistant", form.no_content, tool_calls=[{"id": _CALL_ID, **call}])

    def _call_form(self) -> CallForm:
        arguments = {"key": _VALUE}
        for is_nested, no_content in itertools.product((True, False), ("", None)):
            form = CallForm(is_nested, no_content)
            as_object = self._after_start(self._call(form, arguments))
            as_text = self._after_start(self._call(form, json.dumps(arguments)))
            # Jinja prints an object as Python does, which is not what a model writes.
            form.takes_object = _VALUE in as_object and str(arguments) not in as_object
            form.takes_text = as_text == as_object if form.takes_object else _VALUE in as_text
            if form.takes_object or form.takes_text:
                return form
            if _NAME in as_object or _NAME in as_text:
                return CallForm(is_nested, no_content, False, False)
        return CallForm()

    def _after_result(self, content: Any) -> str:
        result = _said("tool", content, tool_call_id=_CALL_ID)
        return self._after_start(self._fitting_call(), result, _said("assistant", _REPLY))

    def _find_results(self) -> None:
        """Finds how the template ties a tool's result to its call, and how it takes JSON."""
        called, data = self._after_start(self._fitting_call()), {"key": _AGAIN}
        as_text, as_object = self._after_result(json.dumps(data)), self._after_result(data)
        self.writes_ids = _CALL_ID in called + as_text
        self.names_calls_by_id = _CALL_ID in called and _NAME not in called
        # Such a template would encode the JSON of a result a second time.
        self.encodes_results = json.dumps(data) in as_object and json.dumps(data) not in as_text

    def _find_reasoning(self) -> None:
        """Finds how the template takes reasoning, and how it is asked for."""
        self.thinking: dict[str, Any] = dict(THINKING)
        plain, none, high = (
            self._try(self._start, True, **effort)
            for effort in ({}, {"reasoning_effort": "none"}, {"reasoning_effort": "high"})
        )
        if plain == none != high != "":
            self.thinking["reasoning_effort"] = "high"
        opens, opens_if_off = (
            prompt.rstrip().endswith("<think>")
            for prompt in (plain, self._try(self._start, True, **NO_THINKING))
        )
        # A reply without reasoning then follows another prompt than the default one.
        self.thinks_by_default = opens and not opens_if_off

        def is_written(*messages: dict[str, Any]) -> bool:
            return _THOUGHT in self._after_start(*messages, **self.thinking)

        reply, call = _said("assistant", _REPLY), self._fitting_call()
        keys = (k for m in (reply, call) for k in REASONING_KEYS if is_written(m | {k: _THOUGHT}))
        self.reasoning_key = next(keys, None)
        part = {"type": "thinking", "thinking": _THOUGHT}
        as_part = self._after_start(_said("assistant", [part, {"type": "text", "text": _REPLY}]))
        is_printed = any(each in as_part for each in (str(part), json.dumps(part)))
        self.takes_reasoning_part = _THOUGHT in as_part and not is_printed
        inline = _said("assistant", f"<think>{_THOUGHT}</think>{_REPLY}")
        self.keeps_think_tags = is_written(inline, _said("user", _AGAIN), reply)
        # A model with a notation of its own for reasoning is not to be taught another.
        source = self.template.source
        self.takes_think_tags = "think>" in source or not re.search("think|thought", source)

        reasoned = reply | {self.reasoning_key: _THOUGHT} if self.reasoning_key else inline
        written = self._after_start(reasoned, **self.thinking)
        # Kimi's templates take even the last reply for history, and empty its reasoning.
        self.empties_reasoning = EMPTY_THOUGHT + reasoned["content"] in written
        self.notation = self._notation(written)

    def _notation(self, written: str) -> tuple[str, str] | None:
        """What the model writes before and after its reasoning, if that is not <think>."""
        prompt = self._try(self._start, True, **self.thinking)
        found = re.match(f"(.+){_THOUGHT}(.+){_REPLY}", written[len(prompt) :], re.DOTALL)
        if not found or not written.startswith(prompt) or "think>" in found[0]:
            return None
        opener, closer = found[1].strip(), found[2].strip()
        is_framed = all(map(self.tokens.pattern.match, (opener, closer)))
        return (opener, closer) if is_framed else None

    def _fitting_call(self) -> dict[str, Any]:
        given = {"key": _VALUE}
        return self._call(self.calls, given if self.calls.takes_object else json.dumps(given))

    def _find_ends(self) -> None:
        """Finds what closes a reply, and which tokens frame turns."""
        find, reply = self.tokens.pattern.findall, _said("assistant", _REPLY)
        answered = self.template.render([*self._start, reply], {})
        if _REPLY not in answered:
            raise InputError(
                "the chat template leaves out the text of replies; give another as chat_template"
            )
        prompt = self._try(self._start, opens_reply=True)
        continued = self._after_start(reply, _said("user", _AGAIN))
        closing = answered.rpartition(_REPLY)[2]
        between = continued.rpartition(_REPLY)[2].partition(_AGAIN)[0]
        last, earlier = find(closing), find(between)

        # A template may close a reply and then its turn, and may close the chat or open a reply
        # after that.
        shared = [
            a
            for a, _ in itertools.takewhile(
                lambda p: p[0] == p[1], zip(last, earlier, strict=False)
            )
        ]
        opening = find(prompt.rpartition(_ASKED)[2])[1:]
        own = [token for token in shared if token not in opening]
        ends = [token for token in shared if token == self.tokens.end_of_text] or own[-1:] or last
        self.end_of_turn: str = ends[0] if ends else ""
        # OLMo 3 ends the last reply with one token, and the earlier ones with another.
        self.earlier_end: str = earlier[0] if last and earlier and not shared else self.end_of_turn
        # So does gpt-oss, but its other token also ends reasoning, so generation goes on after it.
        if self.notation and self.earlier_end in find(self.notation[1]):
            self.earlier_end = self.end_of_turn

        called = self._after_start(self._fitting_call()).partition(_VALUE)[2]
        used = self._after_result(_AGAIN).partition(_VALUE)[2]
        # GLM's models end a turn by opening the next one: the user's, or after a call the tool's.
        self.borrowed = ("", "")
        if not last:
            self.borrowed = self._opener(closing, between), self._opener(called, used)
            self.end_of_turn = self.earlier_end = self.borrowed[0].strip()
        self.end_of_call = self._end_of_call(called)
        self.closing = closing
        self.has_end = bool(closing or self.end_of_turn)

        # With reasoning off, Gemma 4's prompt ends in an empty thought that no finished reply has.
        header = answered.partition(_REPLY)[0]
        rest = prompt[len(header) :] if prompt.startswith(header) else ""
        self.prefill = rest if len(find(rest)) > 1 and _ABOUT_REASONING.search(rest) else ""

        frames = find(answered) + find(prompt) + earlier
        around_result = find(called)[-1:] + find(used[len(commonprefix([called, used])) :])
        frames += [token for token in around_result if token in self.tokens.special]
        markers = {token for token in frames if not _ABOUT_REASONING.search(token)}
        markers |= self.tokens.named | set(find("".join([self.end_of_turn, *self.borrowed])))
        self.markers = StandIns(sorted(markers), 0)

    def _end_of_call(self, called: str) -> str:
        """The token with which a model waits for a tool's result."""
        if any(self.borrowed):
            return self.borrowed[1].strip() or self.end_of_turn
        tokens = self.tokens.pattern.findall(called)
        is_own = tokens and self.end_of_turn not in tokens and tokens[-1] in self.tokens.special
        return str(tokens[-1]) if is_own else self.end_of_turn

    def _opener(self, closing: str, continued: str) -> str:
        rest = continued[len(commonprefix([closing, continued])) :]
        token = self.tokens.pattern.search(rest)
        return rest[: token.end()] if token and not rest[: token.start()].strip() else ""
