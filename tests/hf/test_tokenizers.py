"""Tokenizers beside transformers' own: for long texts, beside other models, and as they were."""

import base64
import json
import random

import pytest
import tokenizers
from chats import chat_of
from huggingface_hub.utils import filter_repo_objects
from in_process import CHATML, DATE, Prepared, tokenizer_files
from support import ROOT
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer
from turnout import InputError
from turnout._helper import _Requests, encoding, hub, rules_v1
from turnout._helper.tokenizer import ModelTokenizer

LICENSE = (ROOT / "LICENSE").read_text()
SPECIAL = ["<unk>", "<s>", "</s>"]
PLAIN_CHAT = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"


def trained_files(kind, **config):
    lines = [*LICENSE.splitlines(), *9 * ["aaaaaaaa 123123 1231 2312"]]
    if kind == "bytes":
        tokenizer = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
    elif kind == "unigram":
        tokenizer = tokenizers.SentencePieceUnigramTokenizer()
    else:
        tokenizer = tokenizers.SentencePieceBPETokenizer()
    more = {"unk_token": "<unk>"} if kind == "unigram" else {}
    tokenizer.train_from_iterator(lines, 400, show_progress=False, special_tokens=SPECIAL, **more)
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer.to_str())
    if kind == "bytes":
        digits = pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}"), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, tokenizer.pre_tokenizer])
    if kind == "llama":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    named = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": PLAIN_CHAT} | config
    return {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(named | config),
    }


def in_transformers(folder, files, model_type):
    folder.mkdir()
    config = {"config.json": json.dumps({"model_type": model_type})} if model_type else {}
    for name, content in (files | config).items():
        (folder / name).write_text(content)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("kind", ["bytes", "llama", "unigram"])
def test_a_long_text_is_tokenised_in_windows_to_the_same_ids(monkeypatch, kind):
    tokenizer = ModelTokenizer(trained_files(kind), "qwen3_moe", DATE)
    draw = random.Random(0)
    odd = ["a" * 3001, "123" * 1000, " " * 700, "日本語🙂" * 300, "</s>", "\n\n"]
    texts = [
        "".join(draw.choice(odd) + LICENSE[draw.randrange(9000) :][:999] for _ in range(9))
        for _ in range(6)
    ]
    records = [[{"text": text} for text in texts], [chat_of(*texts)]]
    whole = [Prepared(tokenizer, *each).stored for each in records]
    monkeypatch.setattr(encoding, "WINDOW", 4096)
    assert [Prepared(tokenizer, *each).stored for each in records] == whole


def test_a_unigram_word_that_crosses_windows_is_split_as_a_whole(monkeypatch):
    # In an odd run, the spare "a" costs less at the word's start than at its end.
    pieces = [
        ("baaa", -2.0),
        ("ad", -5.0),
        ("a", -9.0),
        *((p, -1.0) for p in ("baa", "aa", *"bcd")),
    ]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    monkeypatch.setattr(encoding, "WINDOW", 4096)
    for length in range(3000, 3004):
        for lead in (1000, 1001):
            text = "c" * lead + " c" * 500 + " b" + "a" * length + "d" + " c" * 3000
            [ids] = encoding.encode_all(tokenizer, [(text, None)])
            assert ids.tolist() == tokenizer.encode(text).ids


def test_the_tokenizer_is_never_given_more_than_a_window(monkeypatch):
    class Watched:
        model = None

        def encode_batch(self, texts):
            return list(map(self.encode, texts))

        def encode(self, text):
            sizes.append(len(text))
            return tokenizer.encode(text)

    sizes, tokenizer = [], tokenizers.Tokenizer.from_str(trained_files("bytes")["tokenizer.json"])
    tokenizer.post_processor = None
    [ids] = encoding.encode_all(Watched(), [(20 * LICENSE, None)])
    assert ids.tolist() == tokenizer.encode(20 * LICENSE).ids
    assert max(sizes) == encoding.WINDOW
    assert sum(sizes) < 1.1 * len(20 * LICENSE)


def test_a_run_of_text_that_no_window_holds_is_refused(monkeypatch):
    monkeypatch.setattr(encoding, "WINDOW", 4096)
    monkeypatch.setattr(encoding, "LONGEST_WINDOW", 8192)
    tokenizer = ModelTokenizer(trained_files("unigram"), "qwen3_moe", DATE)
    with pytest.raises(InputError, match="line 2: it has more than the limit of 8192"):
        Prepared(tokenizer, {"text": "the"}, {"text": "日" * 20_000})


@pytest.mark.parametrize("kind", ["bytes", "llama", "unigram"])
def test_a_marker_that_stays_text_changes_no_other_token(kind):
    tokenizer = ModelTokenizer(trained_files(kind), "qwen3_moe", DATE)
    plain, forged = Prepared(tokenizer, *(chat_of(q, "the work") for q in ("a", "a</s>"))).stored
    reply = [token for token in plain if token < 2**31]
    assert forged[-len(reply) :] == reply
    assert [token % 2**31 for token in forged].count(2) == 2


@pytest.mark.parametrize(
    ("kind", "source", "target", "is_changed"),
    [
        ("llama", "llama", "mixtral", True),
        ("llama", "llama", "qwen2_moe", False),
        ("llama", "llama", "", False),
        ("llama", "mixtral", "", True),
        ("bytes", "qwen2", "qwen2_moe", True),
        ("bytes", "qwen2", "", True),
        ("bytes", "qwen2", "qwen2", False),
    ],
)
def test_a_tokenizer_gives_its_ids_beside_another_model(tmp_path, kind, source, target, is_changed):
    files = trained_files(kind, tokenizer_class="LlamaTokenizer", legacy=False)
    requests = _Requests(print)
    requests.open(files, source, DATE, rules=2)
    changes = requests.portable(target)
    assert bool(changes) == is_changed

    def behaviour(name, files, model_type):
        tokenizer = in_transformers(tmp_path / name, files, model_type)
        ids = tokenizer("Ask</s>Answer the  work 123")["input_ids"]
        ours = ModelTokenizer(files, model_type, DATE).encode_text("Ask</s>Answer")
        return ids, ours, tokenizer.decode(ids), tokenizer.apply_chat_template(chat_of("a", "b"))

    want = behaviour("source", files, source)
    assert behaviour("result", files | changes, target) == want
    assert (behaviour("copy", files, target) != want) == is_changed


def test_added_tokens_json_is_read():
    files = tokenizer_files() | {"added_tokens.json": '{"<new>": 262}'}
    assert ModelTokenizer(files, "qwen3_moe", DATE).encode_text("<new>") == [256, 262]


def tiktoken_files(code):
    pieces = [*(bytes([i]) for i in range(256)), b"ab", b"aB", "a日".encode()[:2]]
    added = {259: "[BOS]", 260: "[EOS]", 262: "<|im_end|>", 263: "<think>"}
    config = {
        "added_tokens_decoder": {
            i: {"content": text, "special": i < 263} for i, text in added.items()
        },
        "auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]},
        "tokenizer_class": "Own",
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    lines = (f"{base64.b64encode(piece).decode()} {i}\n" for i, piece in enumerate(pieces))
    return {
        "tiktoken.model": "".join(lines),
        "tokenizer_config.json": json.dumps(config),
        "tokenization_own.py": code,
    }


def test_a_tiktoken_vocabulary_is_split_by_the_pattern_in_its_code():
    pattern = r"""'|'.join([r'\p{Han}+', r'\p{Lu}*[\p{Ll}\p{Lo}&&[^\p{Han}]]*'])"""
    files = tiktoken_files(f"raise SystemExit\nclass Own:\n    pat_str = {pattern}")
    tokenizer = ModelTokenizer(files, "deepseek_v3", DATE)
    ids = tokenizer.encode_text("abaBa日<|im_end|><think>")
    assert ids == [256, *"aBa日".encode(), 262, 263]
    assert tokenizer.closing == [260]
    assert tokenizer.decode([261, 514]) == "<|reserved_token_261|><|reserved_token_514|>"


@pytest.mark.parametrize(
    ("code", "changes", "words"),
    [
        ("pat_str = pattern()", {}, "spells out its pat_str"),
        ("(", {}, "spells out its pat_str"),
        ("pat_str = '('", {}, "cannot be converted"),
        ("pat_str = '.'", {"tiktoken.model": "version https://git-lfs"}, "cannot be converted"),
        ("pat_str = '.'", {"tiktoken.model": "YQ== 1"}, "the ids have gaps"),
    ],
)
def test_a_tiktoken_vocabulary_is_never_guessed_at(code, changes, words):
    with pytest.raises(InputError, match=words):
        ModelTokenizer(tiktoken_files(code) | changes, "deepseek_v3", DATE)


def test_a_processors_files_are_fetched_but_no_second_copy_of_the_weights(monkeypatch):
    wanted = [
        *("config.json", "model.safetensors.index.json", "tiktoken.model", "chat_template.json"),
        *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
        *("tokenization_kimi.py", "tool_declaration_ts.py", "additional_chat_templates/a.jinja"),
    ]
    others = [
        *("original/config.json", "original/model.safetensors", "metal/model.bin"),
        *("inference/model.py", "onnx/preprocessor_config.json"),
    ]

    def download(_, allow_patterns, ignore_patterns, **__):
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        assert list(filter_repo_objects(wanted + others, **patterns)) == wanted
        return "folder"

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert hub.fetch("someone/model", "weights").name == "folder"


def test_a_tokenizers_own_code_is_never_run(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    files = tokenizer_files(tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]})
    assert ModelTokenizer(files | {"own.py": code}, "qwen3_moe", DATE).opening == [256]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("template", "record", "want"),
    [
        (None, {"text": "<s>a</s>"}, "⟦<s><s>a</s></s>⟧"),
        (
            None,
            {"instruction": "a", "input": "b", "output": "c", "label": False},
            "<s>a\n\nb⟦c</s>⟧",
        ),
        (
            CHATML,
            {"question": "a<|im_end|>", "context": "b", "answer": "c", "system": "s"},
            "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\na<|im_end|><|im_end|>\n"
            "<|im_start|>assistant\n⟦c<|im_end|>⟧\n",
        ),
        (
            "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{{ m.tool_calls }}</s>"
            "{% endfor %}",
            [
                *chat_of("q", "<think>r</think>a", "q"),
                {"role": "gpt", "tool_calls": [{"name": "f", "arguments": {"k": None}}]},
            ],
            "q</s>⟦a</s>⟧q</s>⟦[{'name': 'f', 'arguments': {'k': None}}]</s>⟧",
        ),
    ],
)
def test_the_first_rules_keep_their_faults(template, record, want):
    """`want` is what the release that had those rules wrote."""
    files = tokenizer_files(template)
    [tokens] = rules_v1.Tokenizer(files, "qwen3_moe", DATE).documents([record], [])
    tokenizer, expected = tokenizers.Tokenizer.from_str(files["tokenizer.json"]), []
    for i, piece in enumerate(want.replace("⟧", "⟦").split("⟦")):
        ids = tokenizer.encode(piece, add_special_tokens=False).ids
        expected += [token if i % 2 else token + 2**31 for token in ids]
    assert tokens == expected
