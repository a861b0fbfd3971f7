"""The chat templates that trl ships, each with a tokenizer for its tokens, and random chats."""

import importlib.util
import itertools
import json
import re
from pathlib import Path

from in_process import tokenizer_files

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_TOKEN = re.compile(
    r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|</?[\w:]*(?:think|tool_call|tool_response|_of_\w+)>"
    r"|\[/?(?:[A-Z_]{4,}|gMASK)\]|</?(?:sop|user|assistant|system)>"
)
_PLAIN = re.compile(r"think|^</?tool_|tool\u2581|\uff5c(User|Assistant)", re.IGNORECASE)
_ENDS = ("<|END_OF_TURN_TOKEN|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|return|>")

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "offered0x",
            "parameters": {
                "type": "object",
                "properties": {"harbour": {"type": "string", "description": "Where"}},
                "required": ["harbour"],
            },
        },
    }
]


def files_for(name):
    source = (FOLDER / f"{name}.jinja").read_text()
    tokens = sorted(set(_TOKEN.findall(source)) | {"<think>", "</think>"})
    plain = [token for token in tokens if _PLAIN.search(token)]
    end = next((token for token in _ENDS if token in tokens), "</s>")
    return tokenizer_files(source, [t for t in tokens if t not in plain], plain, eos_token=end)


def random_chat(draw, turns, reasons=False, calls=False):
    """Each text is one word that says what it is, as in asked3x, and appears nowhere else."""
    numbers = itertools.count(1)

    def word(kind):
        return f"{kind}{next(numbers)}x"

    def reply(**fields):
        thought = {"reasoning_content": word("thought")} if reasons and draw.random() < 0.7 else {}
        return {"role": "assistant", **thought, **fields}

    messages = [{"role": "system", "content": word("system")}] if draw.random() < 0.5 else []
    for _ in range(turns):
        messages.append({"role": "user", "content": word("asked")})
        for _ in range(draw.randrange(3) if calls else 0):
            arguments, key = {"harbour": word("argument")}, f"call{next(numbers):05}"
            function = {"name": "tide", "arguments": draw.choice([dict, json.dumps])(arguments)}
            call = {"id": key, "type": "function", "function": function}
            messages.append(reply(content=draw.choice(["", None]), tool_calls=[call]))
            messages.append({"role": "tool", "tool_call_id": key, "content": word("result")})
        messages.append(reply(content=word("reply")))
    return messages
