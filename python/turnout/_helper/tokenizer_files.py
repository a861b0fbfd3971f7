"""Opening a tokenizer's files with transformers, and making them open alike for another model."""

import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from turnout._core import InputError
from turnout._helper.tiktoken_files import VOCABULARY, converted

_CONFIG = "tokenizer_config.json"
# A tokenizer.json does not say which of its special tokens is which, but most have a usual name.
_USUAL_NAMES = {
    "bos_token": "<s> <bos> [bos] <|bos|> <|begin_of_text|> <|startoftext|> [cls]",
    "eos_token": "</s> <eos> [eos] <|eos|> <|end_of_text|> <|endoftext|> [sep]",
    "pad_token": "<pad> [pad] <|pad|> <|padding|>",
}


def object_in(files: dict[str, str], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, "{}").removeprefix("\ufeff")))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"the model's {name} is not a JSON object ({error}); download it again"
        ) from error


def load(files: dict[str, str], model_type: str) -> Any:
    """transformers chooses the tokenizer's class by the model's type too."""
    if VOCABULARY in files and "tokenizer.json" not in files:
        files = converted(files, object_in(files, _CONFIG))
    config = {"config.json": json.dumps({"model_type": model_type})} if model_type else {}
    with tempfile.TemporaryDirectory(prefix="turnout-tokenizer-") as folder:
        for name, content in (files | config).items():
            path = Path(folder, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content.removeprefix("\ufeff").encode())
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
            backend = tokenizer.backend_tokenizer
        except MemoryError:
            raise
        except Exception as error:
            for name in files:
                if name.endswith(".json"):
                    object_in(files, name)
            cause = " ".join(str(error).replace(folder, "the model").split())[:300]
            raise InputError(
                f"transformers cannot open the model's tokenizer ({cause}); download it again, or "
                "upgrade transformers"
            ) from error
    backend.no_truncation()
    backend.no_padding()
    return tokenizer


def _behaviour(tokenizer: Any) -> tuple[object, ...]:
    return (
        json.loads(tokenizer.backend_tokenizer.to_str()),
        tokenizer.special_tokens_map,
        tokenizer.clean_up_tokenization_spaces,
    )


def portable(files: dict[str, str], source_type: str, model_type: str) -> dict[str, str]:
    """The files to replace, so that they give the same ids and text beside `model_type`."""
    if model_type == source_type:
        return {}
    source = load(files, source_type)
    wanted = _behaviour(source)
    if _behaviour(load(files, model_type)) == wanted:
        return {}
    config = object_in(files, _CONFIG) | source.special_tokens_map
    config["clean_up_tokenization_spaces"] = source.clean_up_tokenization_spaces
    config.pop("auto_map", None)
    # The generic class takes tokenizer.json as it is. Some model types insist on their own class.
    for name in ("PreTrainedTokenizerFast", type(source).__name__):
        changes = {
            "tokenizer.json": source.backend_tokenizer.to_str(pretty=True),
            _CONFIG: json.dumps(config | {"tokenizer_class": name}, indent=2, ensure_ascii=False),
        }
        if _behaviour(load(files | changes, model_type)) == wanted:
            return changes
    raise InputError(
        f"beside a {model_type} model, transformers would not give this {source_type} model's "
        "tokens, whatever the tokenizer's files say; choose another family for the result"
    )


def _guessed_config(files: dict[str, str]) -> str:
    added = load(files, "").backend_tokenizer.get_added_tokens_decoder().values()
    present = {token.content.lower(): token.content for token in added}
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for role, names in _USUAL_NAMES.items():
        if found := [present[name] for name in names.split() if name in present]:
            config[role] = found[0]
    return json.dumps(config, indent=2, ensure_ascii=False)


def adopt(files: dict[str, str], source_type: str, model_type: str) -> dict[str, object]:
    """For a new model: the files to replace, the vocabulary's size and the special tokens' ids."""
    changes: dict[str, str] = {}
    if not source_type and files.keys().isdisjoint([_CONFIG, "special_tokens_map.json"]):
        changes[_CONFIG] = _guessed_config(files)
    changes |= portable(files | changes, source_type, model_type)
    tokenizer = load(files | changes, model_type)
    return {
        "files": changes,
        "size": max(tokenizer.get_vocab().values(), default=-1) + 1,
        "ids": {f"{role}_id": getattr(tokenizer, f"{role}_id") for role in _USUAL_NAMES},
    }
