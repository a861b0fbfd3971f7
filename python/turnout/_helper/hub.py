"""Fetching models. huggingface_hub takes its token, endpoint and cache from the environment."""

import json
import sys
from pathlib import Path

from huggingface_hub import errors, snapshot_download, utils

from turnout._core import InputError

_CONFIG = ["config.json", "adapter_config.json", "adapter_model.safetensors", "turnout_*.json"]
_TOKENIZER = [
    *_CONFIG,
    "tokenizer*",
    "tiktoken.model",
    "vocab.json",
    "merges.txt",
    "*tokens*.json",
    "chat_template.*",
    "generation_config.json",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
]
_INDEX = "model.safetensors.index.json"


def fetch(name: str, part: str) -> Path:
    """Takes one set of weights, however many formats the repository has."""
    repository, _, revision = name.partition("@")
    if not sys.stderr.isatty():
        utils.disable_progress_bars()

    def download(patterns: list[str]) -> Path:
        return Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=patterns)
        )

    try:
        if part != "weights":
            return download(_CONFIG if part == "config" else _TOKENIZER)
        folder = download([*_TOKENIZER, "model.safetensors", _INDEX])
        if (folder / "model.safetensors").exists() or not (folder / _INDEX).exists():
            return folder
        return download(
            sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
        )
    except errors.GatedRepoError as error:
        raise InputError(
            f"model: {name} is gated; accept its terms on the hub, and run 'hf auth login'"
        ) from error
    except (
        errors.HfHubHTTPError,
        errors.LocalEntryNotFoundError,
        errors.HFValidationError,
    ) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise InputError(
            f"model: '{name}' is not a folder here, and the hub did not give it ({cause}); "
            "check the name and the network, and if it is private, run 'hf auth login'"
        ) from error
