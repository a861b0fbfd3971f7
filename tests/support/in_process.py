"""The helper's classes, called without the program, which takes a second to start them."""

import itertools
import json
import tempfile
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from turnout._helper.prepare import prepare
from turnout._helper.tokenizer import ModelTokenizer

DATE = "2025-01-31"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer_files(
    template=CHATML, special=("<|im_start|>", "<|im_end|>"), plain=("<think>", "</think>"), **config
):
    """A tokenizer of bytes and of those tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *special])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in plain])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 256)])
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(named | config),
    }
    return files | ({"chat_template.jinja": template} if template else {})


def opened(*arguments, **options):
    return ModelTokenizer(tokenizer_files(*arguments, **options), "qwen3_moe", DATE)


class Prepared:
    """What `prepare` writes for some records."""

    def __init__(self, tokenizer, *records, columns=()):
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(folder, "a.jsonl"), Path(folder, "a.tokens")
            source.write_text("".join(json.dumps(record) + "\n" for record in records))
            prepare(source, target, tokenizer, list(columns), {})
            raw = memoryview(target.read_bytes())
        self.version, _, count, documents, _ = raw[8:48].cast("Q")
        tokens, rest = raw[48 : 48 + 4 * count].cast("I"), raw[48 + 4 * count :]
        ends = rest[: 8 * documents].cast("Q").tolist()
        self.note = json.loads(bytes(rest[8 * documents :]))
        self.goes_on = [bool(end >> 62) for end in ends]
        cuts = [0, *(end % 2**62 for end in ends)]
        self.stored = [tokens[start:end].tolist() for start, end in itertools.pairwise(cuts)]
        self.ids = [[token % 2**31 for token in document] for document in self.stored]
        # Each document as text, with what is trained in ⟦ and ⟧.
        self.shown = [
            "".join(
                ("{}" if is_prompt else "⟦{}⟧").format(tokenizer.decode([t % 2**31 for t in run]))
                for is_prompt, run in itertools.groupby(document, lambda token: token >> 31)
            )
            for document in self.stored
        ]

    @property
    def trained(self):
        return [part.partition("⟧")[0] for text in self.shown for part in text.split("⟦")[1:]]
