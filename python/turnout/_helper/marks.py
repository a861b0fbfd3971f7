"""What a record, a message or a part of one says about being trained."""

import functools
import re
from typing import Any

from turnout._core import InputError

_TRAINED_IF_SET = {
    *("train", "training", "trainable", "train_on_turn", "should_train", "learn", "chosen"),
    *("weight", "loss_weight", "sample_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("loss", "has_loss", "compute_loss", "calculate_loss", "desirable", "kto_tag"),
}
_TRAINED_IF_CLEAR = {"masked", "no_loss", "no_train", "ignore", "skip", "exclude", "rejected"}
_LIKE_A_MARK = re.compile(r"(^|_)(train(ing|able)?|loss|mask(ed|s)?|weights?|labels)(_|$)")
_DISAPPROVING = {"0", "0.0", "-1", "bad", "no", "negative", "rejected", "undesirable", "incorrect"}
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def _spelling(value: Any) -> str:
    """A table holds a flag as text."""
    return str(value).strip().lower() if isinstance(value, str | int | float) else "?"


@functools.lru_cache(1024)
def _may_be_mark(name: str, only_known: bool) -> bool:
    is_known = name in _TRAINED_IF_SET or name in _TRAINED_IF_CLEAR or name == "label"
    is_alike = name != "attention_mask" and bool(_LIKE_A_MARK.search(name))
    return is_known or (is_alike and not only_known)


def _meaning(name: str, value: Any, owner: str) -> bool | None:
    """None if the field is about something else."""
    spelling = _spelling(value)
    flag = _FLAGS.get(spelling)
    if name == "label":
        # As in KTO's data. Other labels are usually classes, and 0 could be either.
        if spelling in _DISAPPROVING:
            raise InputError(
                f"'label' of {owner} is {spelling}, which may or may not reject the reply; write "
                "false to leave it out, or rename the field to train on it"
            )
        return flag if spelling in ("true", "false") else None
    if name in _TRAINED_IF_SET or name in _TRAINED_IF_CLEAR:
        if flag is not None:
            return flag == (name in _TRAINED_IF_SET)
        if name in ("chosen", "rejected"):  # These are replies, then.
            return None
        raise InputError(
            f"'{name}' of {owner} is {str(value)[:40]}; it must be 0 or 1, or true or false. "
            "If it is not about training, rename it"
        )
    if flag is None and not isinstance(value, list | dict) and not name.startswith("train_on"):
        # NeMo's data names the role that is not trained.
        if name == "mask" and spelling not in ("user", "human"):
            flag = True
        else:
            return None
    raise InputError(
        f"'{name[:40]}' of {owner} seems to say what is trained, in a way that turnout does not "
        'know; remove it, and give "train": false to each reply that is not to be trained'
    )


def take_marks(fields: dict[str, Any], owner: str, only_known: bool = False) -> dict[str, bool]:
    """Removes the marks from `fields`, and returns whether each asks for training."""
    marks = {}
    for name in [name for name in fields if _may_be_mark(name, only_known)]:
        if fields[name] in (None, "", [], {}):
            del fields[name]
        elif (meaning := _meaning(name, fields[name], owner)) is not None:
            marks[name] = meaning
            del fields[name]
    return marks
