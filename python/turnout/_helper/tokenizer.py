"""A model's tokenizer, from the contents of its files."""

import functools
import json
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer

from turnout._core import InputError
from turnout._helper.chat import ChatTemplate

# In the order in which transformers gives ids to those that lack one.
_NAMED_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _object_in(files: dict[str, str], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, "{}").removeprefix("\ufeff")))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"the model's {name} is not a JSON object ({error}); download it again"
        ) from error


def _as_llama(definition: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """For a Llama, transformers lets the config say where SentencePiece's first space goes."""
    steps = json.dumps([definition.get("normalizer"), definition.get("pre_tokenizer")])
    is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    if not is_llama or not ('"Prepend"' in steps or '"Metaspace"' in steps):
        return {}
    scheme = "always" if config.get("legacy") else "first"
    return {
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "\u2581",
            "prepend_scheme": scheme if config.get("add_prefix_space", True) else "never",
            "split": False,
        },
    }


class ModelTokenizer:
    """`opening` goes before a plain text, and `closing` after it."""

    def __init__(self, files: dict[str, str], model_type: str, date: str) -> None:
        self._files, self._date = files, date
        self._config = _object_in(files, "tokenizer_config.json")
        given = {key: value for key, value in self._config.items() if value is not None}
        named = {
            key: _content(value) if key.endswith("_token") else value
            for key, value in (_object_in(files, "special_tokens_map.json") | given).items()
        }
        self._special = {
            key: value
            for key, value in named.items()
            if key.endswith("_token") and isinstance(value, str)
        }

        definition = _object_in(files, "tokenizer.json") | {"truncation": None, "padding": None}
        if model_type == "llama":
            definition |= _as_llama(definition, given)
        extra = named.get("extra_special_tokens") or named.get("additional_special_tokens") or []
        self._unsplit = [
            *(self._special[key] for key in _NAMED_TOKENS if key in self._special),
            *map(_content, extra if isinstance(extra, list) else []),
        ]
        probe = self._built(definition).encode("a")
        own = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.opening: list[int] = probe.ids[: own[0]] if own else []
        # Post-processors also trim offsets, which say where the replies are.
        self._tokenizer = self._built(definition | {"post_processor": None})
        self.end_tokens = self.ids_of(self._special.get("eos_token", ""))
        self.closing: list[int] = (probe.ids[own[-1] + 1 :] if own else []) or self.end_tokens

    def _built(self, definition: dict[str, Any]) -> Tokenizer:
        try:
            tokenizer = Tokenizer.from_str(json.dumps(definition))
        except Exception as error:
            raise InputError(
                f"tokenizers cannot read the model's tokenizer.json ({error}); upgrade tokenizers"
            ) from error
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        listed = sorted(
            self._config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])
        )
        tokenizer.add_tokens(
            [AddedToken(**token) for _, token in listed if token["content"] not in known]
        )
        known.update(token["content"] for _, token in listed)
        tokenizer.add_special_tokens([token for token in self._unsplit if token not in known])
        return tokenizer

    @functools.cached_property
    def _templates(self) -> dict[str, ChatTemplate]:
        source = (
            self._files.get("chat_template.jinja")
            or _object_in(self._files, "chat_template.json").get("chat_template")
            or self._config.get("chat_template")
        )
        sources = (
            {"default": source}
            if isinstance(source, str)
            else {each["name"]: each["template"] for each in source or []}
        )
        added = [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]
        return {
            name: ChatTemplate(sources[name], self._special, self._date, added)
            for name in ("default", "tool_use")
            if name in sources
        }

    @property
    def has_template(self) -> bool:
        return "default" in self._templates

    def template(self, has_tools: bool = False) -> ChatTemplate:
        if not self.has_template:
            raise InputError(
                "this is a chat, but the model has no chat template; use its instruct "
                "version, or give one as chat_template"
            )
        return self._templates[
            "tool_use" if has_tools and "tool_use" in self._templates else "default"
        ]

    def ids_of(self, token: str) -> list[int]:
        """Its id, if it has one."""
        found = self._tokenizer.token_to_id(token)
        return [] if found is None else [found]

    def encode_all(self, texts: list[str]) -> list[Encoding]:
        return list(self._tokenizer.encode_batch(texts))

    def encode_prompt(self, text: str, as_chat: bool) -> list[int]:
        if as_chat:
            text = self.template().render([{"role": "user", "content": text}], opens_reply=True)
        return [*([] if as_chat else self.opening), *self._tokenizer.encode(text).ids]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))
