"""Fetching models. huggingface_hub takes its token, endpoint and cache from the environment."""

import glob
import io
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, snapshot_download, utils

from turnout._core import InputError
from turnout._helper import progress

_CONFIG = ["config.json", "adapter_config.json", "adapter_model.safetensors", "turnout_*.json"]
_TOKENIZER = [
    *_CONFIG,
    "tokenizer*",
    "tiktoken.model",
    "vocab.json",
    "merges.txt",
    "*tokens*.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
    "*processor_config.json",
    "*.py",  # A model's own code imports its other files.
]
# A pattern's * matches folders too, where some models keep scripts or another copy of themselves.
_IN_FOLDERS = ["*/*.py", "*/*.json"]
_PARTS = {
    "config": _CONFIG,
    "tokenizer": _TOKENIZER,
    "weights": [*_TOKENIZER, "model.safetensors", "model.safetensors.index.json"],
}


def fetch(name: str, part: str) -> Path:
    """Takes no shard: the engine reads the index, and asks for those that it lists."""
    return _download(name, _PARTS[part], _IN_FOLDERS)


def fetch_files(name: str, files: list[str]) -> Path:
    return _download(name, [glob.escape(file) for file in files], [])


def _bar_class(task: str) -> type:
    """huggingface_hub counts files, bytes received and bytes written, each in a bar of its own."""
    bytes_done = 0

    class Bar(utils.tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": False, "file": io.StringIO()})

        def display(self, *_: object, **__: object) -> None:
            nonlocal bytes_done
            if self.unit == "B" and self.total:
                bytes_done = max(bytes_done, int(self.n))
                progress.report(task, bytes_done, int(self.total))

    return Bar


def _download(name: str, patterns: list[str], ignored: list[str]) -> Path:
    repository, _, revision = name.partition("@")
    try:
        return Path(
            snapshot_download(
                repository,
                revision=revision or None,
                allow_patterns=patterns,
                ignore_patterns=ignored,
                # Without this, a commit is looked up on the hub even in offline mode.
                local_files_only=constants.HF_HUB_OFFLINE,
                tqdm_class=_bar_class(f"downloading {repository}"),
            )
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
