"""A model's tokenizer and chat templates, from the contents of their files."""

import functools
import itertools
import json
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from turnout._core import InputError
from turnout._helper.dialect import AddedTokens, Dialect
from turnout._helper.encoding import Span, encode_all
from turnout._helper.tags import StandIns
from turnout._helper.template import Template, bounded
from turnout._helper.tokenizer_files import load, object_in


class Text(NamedTuple):
    text: str
    spans: list[Span] | None = None  # What is trained, if not all.
    # Set if turn markers in it are to stay text. The real ones then go under these other names.
    aliases: StandIns | None = None

    @classmethod
    def joined(cls, pieces: list[str], markers: StandIns | None = None) -> "Text":
        """Every second piece is trained. `markers` stand for turn markers that are text."""
        aliases = None
        if markers and any(map(markers.are_in, pieces)):
            aliases = _aliases_of(markers)
            pieces = [markers.restore(aliases.hide(piece)) for piece in pieces]
        ends = list(itertools.accumulate(map(len, pieces)))
        return cls("".join(pieces), list(zip(ends[0::2], ends[1::2], strict=False)), aliases)


@functools.lru_cache(8)
def _aliases_of(markers: StandIns) -> StandIns:
    return StandIns(list(markers.tags), 2)


class ModelTokenizer:
    """`opening` goes before a plain text, and `closing` after it."""

    def __init__(self, files: dict[str, str], model_type: str, date: str) -> None:
        self._date = date
        self._theirs = load(files, model_type)
        if not self._theirs.chat_template:  # transformers reads this file only for a processor.
            self._theirs.chat_template = object_in(files, "chat_template.json").get("chat_template")
        self._backend = self._theirs.backend_tokenizer
        self._named: dict[str, str] = self._theirs.special_tokens_map
        self._dialects: dict[bool, Dialect] = {}
        self._aliased: dict[StandIns, Any] = {}

        probe = self._backend.encode("a")
        own = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.opening: list[int] = probe.ids[: own[0]] if own else []
        self.end_tokens = self.ids_of(self._named.get("eos_token", ""))
        self.closing: list[int] = (probe.ids[own[-1] + 1 :] if own else []) or self.end_tokens
        # Post-processors also trim offsets, which say where the replies are.
        self._backend.post_processor = None
        self._backend.encode_special_tokens = False

    @property
    def has_template(self) -> bool:
        return bool(self._theirs.chat_template)

    def dialect(self, has_tools: bool = False) -> Dialect:
        if has_tools not in self._dialects:
            added = self._theirs.added_tokens_decoder.values()
            tokens = AddedTokens({token.content: token.special for token in added}, self._named)
            template = Template(self._template_source(has_tools), self._named, self._date)
            with bounded():
                self._dialects[has_tools] = Dialect(template, tokens)
        return self._dialects[has_tools]

    def _template_source(self, has_tools: bool) -> str:
        if not self.has_template:
            raise InputError(
                "this is a chat, but the model has no chat template; use its instruct "
                "version, or train with one as chat_template"
            )
        try:
            return str(self._theirs.get_chat_template(tools=[] if has_tools else None))
        except ValueError as error:
            names = ", ".join(sorted(self._theirs.chat_template))
            raise InputError(
                f"the model has the chat templates {names}, but no default; give one as "
                "chat_template"
            ) from error

    def ids_of(self, token: str) -> list[int]:
        """The token's id, if the vocabulary has it."""
        found = self._backend.token_to_id(token)
        return [] if found is None else [found]

    def _backend_for(self, aliases: StandIns | None) -> Any:
        """A copy in which the turn markers have other names, so that their own are plain text."""
        if aliases is None:
            return self._backend
        if aliases not in self._aliased:
            definition, names = json.loads(self._backend.to_str()), aliases.tags
            model = definition["model"]
            for token in definition["added_tokens"]:
                if token["content"] in names:
                    token |= {"content": names[token["content"]], "single_word": False}
            if isinstance(model["vocab"], dict):
                model["vocab"] = {names.get(piece, piece): i for piece, i in model["vocab"].items()}
            else:
                model["vocab"] = [
                    [names.get(piece, piece), score] for piece, score in model["vocab"]
                ]
            if model.get("unk_token") in names:
                model["unk_token"] = names[model["unk_token"]]
            if "merges" in model:
                merges = model["merges"]
                model["merges"] = [m for m in merges if names.keys().isdisjoint([*m, "".join(m)])]
            self._aliased[aliases] = Tokenizer.from_str(json.dumps(definition))
        return self._aliased[aliases]

    def encode_all(self, texts: list[Text]) -> Iterator["array[int]"]:
        """The top bit is set in each token that is not trained."""
        results = {
            aliases: encode_all(
                self._backend_for(aliases),
                [(each.text, each.spans) for each in texts if each.aliases is aliases],
            )
            for aliases in {each.aliases for each in texts}
        }
        return (next(results[each.aliases]) for each in texts)

    def encode_text(self, text: str) -> list[int]:
        """As a prompt: it is opened, and not closed."""
        [ids] = self.encode_all([Text(text)])
        is_opened = ids[: len(self.opening)].tolist() == self.opening
        return [*([] if is_opened else self.opening), *ids]

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))
