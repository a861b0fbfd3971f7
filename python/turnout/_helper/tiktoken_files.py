"""A tiktoken vocabulary, such as Kimi's, as the files that transformers opens without remote code.

The pattern that splits a text is only in the model's code. transformers' own conversion takes
Llama 3's pattern in its place, which gives other tokens.
"""

import ast
import base64
import contextlib
import json
from typing import Any

from tokenizers import AddedToken
from transformers.convert_slow_tokenizer import TikTokenConverter

from turnout._core import InputError

VOCABULARY = "tiktoken.model"

_RESERVED_TOKENS = 256  # They follow the vocabulary, and the config names some of them.


def _text_of(node: ast.expr) -> str | None:
    """The value of a string, or of strings joined by one."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Call(ast.Attribute(ast.Constant(str(between)), "join"), [parts]):
            return between.join(ast.literal_eval(parts))
    return None


def _pattern_in(files: dict[str, str]) -> str:
    """The code is parsed, never run."""
    found = set()
    for name, code in files.items():
        if name.startswith("tokenization_") and name.endswith(".py"):
            with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError):
                for node in ast.walk(ast.parse(code.removeprefix("\ufeff"))):
                    match node:
                        case ast.Assign([ast.Name("pat_str")], value):
                            found.add(_text_of(value))
    if len(found) != 1 or not (pattern := found.pop()):
        raise InputError(
            f"the model has {VOCABULARY}, but no tokenization_*.py that spells out its pat_str; "
            "add a tokenizer.json, made by transformers' TikTokenConverter with that pattern"
        )
    return pattern


def converted(files: dict[str, str], config: dict[str, Any]) -> dict[str, str]:
    """`config` is the content of tokenizer_config.json."""
    pattern = _pattern_in(files)
    try:
        lines = (line.split() for line in files[VOCABULARY].splitlines() if line)
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        named = {int(i): token for i, token in config.get("added_tokens_decoder", {}).items()}
        reserved = range(len(ranks), len(ranks) + _RESERVED_TOKENS)
        if sorted(ranks.values()) != list(range(len(ranks))) or not named.keys() <= set(reserved):
            raise ValueError("the ids have gaps")
        converter = TikTokenConverter(pattern=pattern)
        converter.load_tiktoken_bpe = lambda _: ranks  # Its own needs tiktoken, and caches by path.
        tokenizer = converter.converted()
        for i in reserved:
            token = named.get(i, {"content": f"<|reserved_token_{i}|>"})
            is_special = token.get("special", True)
            tokenizer.add_tokens(
                [AddedToken(token["content"], normalized=False, special=is_special)]
            )
    except MemoryError:
        raise
    except Exception as error:  # tokenizers raises no narrower class for a pattern.
        raise InputError(
            f"the model's {VOCABULARY} cannot be converted ({str(error)[:200]}); download the "
            "model again, or add a tokenizer.json"
        ) from error
    generic = {key: value for key, value in config.items() if key != "auto_map"}
    generic["tokenizer_class"] = "PreTrainedTokenizerFast"
    kept = {name: content for name, content in files.items() if name != VOCABULARY}
    return kept | {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(generic),
    }
