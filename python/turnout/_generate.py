"""The C++ generator."""

import json
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnout import _core
from turnout._train import print_message, share_with_engine

Prompt = str | Mapping[str, Any] | Sequence[Mapping[str, Any]] | Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Reply:
    """`ids` has the token that ended it, and `text` has not. It has not `ended` if it was cut off.

    `reference` is the record's own last reply, which was left out.
    """

    text: str
    ids: list[int]
    ended: bool
    reference: str | None


def generate(
    model: str | os.PathLike[str],
    prompts: str | Iterable[Prompt] | os.PathLike[str],
    *,
    chat: bool = False,
    system: str = "",
    thinking: bool | None = None,
    columns: Sequence[str] = (),
    tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int = 0,
    batch: int = 16,
    device: str = "auto",
    experts_device: str = "auto",
    precision: str = "bf16",
    quantize: str | None = None,
    threads: int = 0,
    on_reply: Callable[[Reply], object] | None = None,
    on_message: Callable[[str], object] | None = None,
) -> list[Reply]:
    """Answer each prompt, as `turnout generate --prompts` does.

        [reply] = turnout.generate("runs/chats", "What is a router?", chat=True)

    A prompt is a text, a list of messages, a record, or a list of token ids. `prompts` is many of
    those, one text or chat, or the `Path` of a file. None takes the model's own generation setting.
    Each call loads the model, so give it all the prompts; `on_reply` sees the replies as they come.
    """
    if isinstance(tokens, int) and tokens < 1:
        raise _core.InputError("tokens must be 1 or more")
    replies: list[Reply] = []

    def take(text: bytes, ids: list[int], ended: bool, reference: str | None) -> None:
        replies.append(
            Reply(text=text.decode(errors="replace"), ids=ids, ended=ended, reference=reference)
        )
        if on_reply is not None:
            on_reply(replies[-1])

    def show(message: bytes) -> None:
        text = message.decode(errors="replace")
        print_message(text, True) if on_message is None else on_message(text)

    options = {
        "chat": chat,
        "system": system,
        "thinking": thinking,
        "tokens": tokens,
        "temperature": temperature,
        "top_k": 0 if top_k == -1 else top_k,  # As servers spell "all".
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "batch": batch,
        "device": device,
        "experts_device": experts_device,
        "precision": precision,
        "quantize": quantize,
        "threads": threads,
    }
    file = os.fsencode(prompts) if isinstance(prompts, os.PathLike) else b""
    records, ids = ([], []) if isinstance(prompts, os.PathLike) else _records_and_ids(prompts)
    share_with_engine()
    _core.generate(
        os.fsencode(model),
        {name: value for name, value in options.items() if value is not None},
        (file, records, ids, columns.split(",") if isinstance(columns, str) else list(columns)),
        take,
        show,
        on_message is None,
    )
    return replies


def _is_part_of_a_prompt(item: object) -> bool:
    is_message = isinstance(item, Mapping) and {"role", "content"} <= item.keys()
    return is_message or isinstance(item, numbers.Integral)


def _plain(value: Any) -> object:
    """What JSON has no form for: another kind of mapping, an array, a date."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _records_and_ids(prompts: str | Iterable[Any]) -> tuple[list[str], list[list[int]]]:
    if hasattr(prompts, "itertuples"):  # Iterating over a DataFrame gives its columns' names.
        prompts = prompts.to_dict("records")  # type: ignore[union-attr]
    every: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if every and all(map(_is_part_of_a_prompt, every)):
        every = [every]
    records, ids = [], []
    for prompt in every:
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        is_list = isinstance(prompt, list | tuple)
        if is_list and all(isinstance(item, numbers.Integral) for item in prompt):
            ids.append([int(item) for item in prompt])
        else:
            records.append(json.dumps(prompt, default=_plain))
    return records, ids
