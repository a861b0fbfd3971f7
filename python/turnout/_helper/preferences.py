"""Finding the prompt of a preference pair, and where its replies begin in tokens."""

import itertools
from array import array
from os.path import commonprefix
from typing import Any

from turnout._core import InputError
from turnout._helper.messages import parsed, read_message
from turnout._helper.prepared_file import UNTRAINED

_FLAGS = ("true", "false", "1", "0")


def is_surely_a_pair(fields: dict[str, Any]) -> bool:
    """`chosen` may also be a mark, and a table's row of another kind has it empty."""
    chosen, rejected = fields.get("chosen"), fields.get("rejected")
    return bool(parsed(chosen) and rejected) and not all(
        str(side).lower() in _FLAGS for side in (chosen, rejected)
    )


def as_reply(value: Any) -> Any:
    """Text, or a list of messages. ShareGPT's ranking gives one message, and a table its JSON."""
    items = parsed(value)
    messages = items if isinstance(items, list) else [items]
    are_messages = bool(messages) and all(
        isinstance(each, dict) and ("role" in each or "from" in each) and len(each) > 1
        for each in messages
    )
    return messages if are_messages else value


def _role(message: Any) -> str:
    return read_message(message, "a message of the pair").role


def starts_with_prompt(side: Any) -> bool:
    return isinstance(side, list) and bool(side) and _role(side[0]) not in ("assistant", "tool")


def without_own_reply(prompt: Any, chosen: Any) -> Any:
    """Some data sets keep the whole chosen chat, for SFT, where others have the prompt."""
    if not (isinstance(prompt, list) and prompt and _role(prompt[-1]) == "assistant"):
        return prompt
    reply = chosen[0] if isinstance(chosen, list) else {"role": "assistant", "content": chosen}
    last, first = (read_message(each, "a message of the pair") for each in (prompt[-1], reply))
    if (last.content.strip(), last.calls) != (first.content.strip(), first.calls):
        raise InputError(
            "the prompt ends in a reply, and chosen and rejected would follow it as another; end "
            "it with the message that they answer"
        )
    return prompt[:-1]


def split_chats(chosen: list[Any], rejected: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The messages that two whole chats share, and the rest of each."""
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    if any(_role(side[shared]) != "assistant" for side in (chosen, rejected)):
        raise InputError(
            f"chosen and rejected part at message {shared + 1}, which is not a reply in both; give "
            "them the same prompt, and each a reply to it"
        )
    return chosen[:shared], chosen[shared:], rejected[shared:]


def split_texts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """As in TRL, a space before the first difference goes with the replies."""
    prompt = commonprefix([chosen[:-1], rejected[:-1]]).removesuffix(" ")
    if not prompt:
        raise InputError(
            "chosen and rejected do not begin alike, and no prompt is beside them; name it, as in "
            "--columns prompt=NAME,chosen=chosen,rejected=rejected"
        )
    return prompt, chosen[len(prompt) :], rejected[len(prompt) :]


def align_replies(chosen: "array[int]", rejected: "array[int]") -> None:
    """If one reply's first token takes in the prompt's last, the other reply begins there too.
    Otherwise their probabilities would be conditional on different texts."""
    starts = [
        next((i for i, token in enumerate(side) if token < UNTRAINED), len(side))
        for side in (chosen, rejected)
    ]
    first = min(starts)
    if chosen[:first] == rejected[:first]:
        for side, start in zip((chosen, rejected), starts, strict=True):
            side[first:start] = array("I", (token & ~UNTRAINED for token in side[first:start]))
