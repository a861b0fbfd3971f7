"""A small model with a real tokenizer, and chats for it."""

import json
import re

import numpy as np
import tokenizers
from families import make_model
from support import ROOT, turnout

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% "
    "endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
PAIRS = [
    ("Say: the work", "the work"),
    (' Two  lines,\n"quoted"; é', "日本語 🙂, of\ncourse"),
    ("What is a licence?", "A grant."),
]


def chat_of(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path


def make_chat_model(folder, **changes):
    make_model("qwen3_moe", folder, max_position_embeddings=128, **changes)
    tokenizer = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
    tokenizer.train(
        [str(ROOT / "LICENSE")],
        300,
        show_progress=False,
        special_tokens=["<s>", "</s>", "<|start|>", "<|end|>"],
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer.enable_truncation(5)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": CHATML,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def prepared(model, folder, *files, **settings):
    """For each file, its documents as (ids, whether each is trained); and what was said."""
    done = turnout("prepare", {"model": model, "to": folder} | settings, "--data", *files)
    return [
        read_prepared(folder / f"{file.name}.tokens") for file in files
    ], done.stdout + done.stderr


def read_prepared(path):
    raw = path.read_bytes()
    tokens, documents = (int(count) for count in np.frombuffer(raw, "<u8", 2, 24))
    stored = np.frombuffer(raw, "<u4", tokens, 48).astype(np.int64)
    ends = np.frombuffer(raw, "<i8", documents, 48 + 4 * tokens)
    return [
        ((part % 2**31).tolist(), (part < 2**31).tolist()) for part in np.split(stored, ends)[:-1]
    ]


def trained_parts(model, data, **settings):
    shown = turnout("prepare", {"model": model, "data": data, "show": 9} | settings).stdout
    return re.findall("⟦(.*?)⟧", shown.partition("---")[2], re.DOTALL)
