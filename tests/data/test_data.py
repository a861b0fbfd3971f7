"""From users' files to the tokens that are trained, beside transformers' tokenizer."""

import csv
import gzip
import io
import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
import transformers
from chats import CHATML, PAIRS, chat_of, make_chat_model, prepared, trained_parts, write_jsonl
from families import load_model
from pyarrow import parquet
from support import metrics, refusal, train, turnout

RECORDS = [{"messages": chat_of(*pair)} for pair in PAIRS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    return make_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


def as_table(delimiter, header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *PAIRS])
    return text.getvalue()


def loss_in_transformers(model, documents):
    """Each document alone. Returns the mean, and the number of targets."""
    network, losses = load_model(model), []
    for ids, trained in documents:
        ids = torch.tensor(ids)
        each = torch.nn.functional.cross_entropy(
            network(ids[None]).logits[0, :-1], ids[1:], reduction="none"
        )
        losses.append(each[torch.tensor(trained[1:])])
    return pytest.approx(torch.cat(losses).mean().item(), rel=1e-5), len(torch.cat(losses))


def scored(model, data, **settings):
    result = json.loads(
        turnout("eval", {"data": data, "precision": "f32"} | settings, model, "--json").stdout
    )
    return result["loss"], result["tokens"]


def test_every_way_of_saving_chats_gives_transformers_tokens(tmp_path, model, tokenizer):
    lines = write_jsonl(tmp_path / "clean.jsonl", RECORDS).read_text()
    shared = [
        {"Conversations": [{"From": "Human", "Value": q}, {"from": "GPT", "value": a}], "id": 1}
        for q, a in PAIRS
    ]
    parts = [
        {
            "prompt": [{"role": "user", "content": [{"type": "text", "text": q}]}],
            "completion": chat_of(q, a)[1:],
        }
        for q, a in PAIRS
    ]
    files = {
        "clean.jsonl": lines.encode(),
        "windows.JSONL": ("\ufeff\n" + lines.replace("\n", "\n \n")).replace("\n", "\r\n").encode(),
        "wide.jsonl": lines.encode("utf-16"),
        "big-endian.jsonl": ("\ufeff" + lines.rstrip()).encode("utf-16-be"),
        "packed.jsonl.gz": gzip.compress(lines.encode()),
        "lines.json": lines.encode(),
        "list.json": json.dumps(RECORDS, indent=2).encode(),
        "pretty.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
        "bare.jsonl": "\n".join(json.dumps(record["messages"]) for record in RECORDS).encode(),
        "sharegpt.json": json.dumps(shared).encode(),
        "parts.json": json.dumps(parts).encode(),
        "alpaca.json": json.dumps(
            [{"instruction": q, "input": "", "output": a} for q, a in PAIRS]
        ).encode(),
        "plain.csv": as_table(",").encode(),
        "excel.csv": ("sep=;\n" + as_table(";", (" Prompt", "COMPLETION")) + ";\n")
        .replace("\n", "\r\n")
        .encode("utf-8-sig"),
        "semicolons.csv": as_table(";").encode(),
        "tabs.tsv": as_table("\t").encode("utf-16"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "table.parquet")
    names = [*files, "table.parquet"]
    results, said = prepared(model, tmp_path / "out", *(tmp_path / name for name in names))
    assert [ids for ids, _ in results[0]] == [
        tokenizer.apply_chat_template(record["messages"])["input_ids"] for record in RECORDS
    ]
    assert [tokenizer.decode(np.array(ids)[trained]) for ids, trained in results[0]] == [
        f"{reply}<|end|>" for _, reply in PAIRS
    ]
    assert [name for name, result in zip(names, results, strict=True) if result != results[0]] == []
    assert "sharegpt.json: not used: 'id'" in said
    assert "warning" not in said


def test_texts_get_transformers_tokens_and_an_end(tmp_path, model, tokenizer):
    text = "  Leading spaces, 日本語 🙂\n<|end|> and more than five tokens\n"
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "b.md").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    write_jsonl(tmp_path / "c.jsonl", [{"Text": text}])
    results, _ = prepared(model, tmp_path / "out", *sorted(tmp_path.glob("?.*")))
    assert [ids for [(ids, _)] in results] == 3 * [
        [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    ]
    write_jsonl(tmp_path / "d.jsonl", [{"body": text, "text": "no"}])
    assert (
        prepared(model, tmp_path / "out", tmp_path / "d.jsonl", columns="text=Body")[0]
        == results[:1]
    )


THINKING = CHATML.replace(
    "{{ m.content }}",
    "{{ m.content if loop.last or m.role == 'user' else m.content.split('</think>')[-1] }}",
)
INSTRUCT = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %}{{ "
    "m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
MARKED = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}<|end|>{% else %}{% "
    "generation %}>{{ m.content }}<|end|>{% endgeneration %}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "want"),
    [
        (CHATML, ["<think>a</think>same <|end|>", "<think>b</think>same<|end|>"]),
        (THINKING, ["<think>a</think>same <|end|>", "<think>b</think>same<|end|>"]),
        (INSTRUCT, ["<think>a</think>same</s>", "<think>b</think>same</s>"]),
        (MARKED, ["><think>a</think>same <|end|>", "><think>b</think>same<|end|>"]),
    ],
    ids=["plain", "rewrites earlier turns", "opens no reply", "marked"],
)
def test_only_replies_are_trained_whatever_the_template(tmp_path, model, template, want):
    (tmp_path / "t.jinja").write_text(template)
    chat = chat_of(
        "<think>a</think>same ",
        "<think>a</think>same ",
        "same",
        "<think>b</think>same",
        "unanswered",
    )
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat[:4]}])
    assert trained_parts(model, data, chat_template=tmp_path / "t.jinja") == want
    chat[1]["weight"] = 0
    write_jsonl(data, [{"messages": chat}])
    [only] = trained_parts(model, data, chat_template=tmp_path / "t.jinja")
    assert only.endswith(want[1][-9:])


def test_without_a_template_only_pairs_can_be_trained(tmp_path, model):
    base = shutil.copytree(model, tmp_path / "base")
    (base / "tokenizer_config.json").write_text(
        '{"eos_token": {"__type": "AddedToken", "content": "</s>"}}'
    )
    assert trained_parts(
        base, write_jsonl(tmp_path / "a.jsonl", [{"prompt": "1+1=", "completion": 2}])
    ) == ["2</s>"]
    assert "no chat template" in refusal(
        "prepare", {"model": base, "data": write_jsonl(tmp_path / "b.jsonl", RECORDS)}
    )


def test_packed_chats_score_and_train_as_each_does_alone(tmp_path, model):
    data = write_jsonl(tmp_path / "a.jsonl", [*RECORDS, {"messages": chat_of("a", "b", "c", "d")}])
    [documents], said = prepared(model, tmp_path / "out", data)
    assert "4 chats" in said
    assert "in 2 sequences" in said
    want = loss_in_transformers(model, documents)
    assert scored(model, data) == want
    settings = {
        "model": model,
        "data": data,
        "steps": 1,
        "batch": 2,
        "microbatch": 1,
        "precision": "f32",
    }
    [alone], [spread] = (
        train(settings | {"out": tmp_path / "one"}),
        train(settings | {"out": tmp_path / "two", "mesh.expert": 2}, ranks=2),
    )
    assert (alone["loss"], spread["loss"]) == (want[0], want[0])
    assert spread["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-5)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / "one" / "model" / name).read_bytes() == (model / name).read_bytes()


@pytest.mark.parametrize("sides", [["completion"], ["chosen", "rejected"]], ids=str)
def test_records_that_are_sorted_are_mixed_across_sequences(tmp_path, model, sides):
    """The router's counts show which tokens a step had, since at a rate of 0 it stays as it is."""
    files = [
        write_jsonl(
            tmp_path / f"{x}.jsonl", 16 * [{"prompt": x} | dict(zip(sides, [x, "?"], strict=False))]
        )
        for x in "XY"
    ]
    settings = {
        "model": model,
        "batch": 1,
        "epochs": 1,
        "optimizer.lr": 0,
        "precision": "f32",
        "threads": 1,
    }

    def loads(shuffle):
        out = tmp_path / shuffle
        turnout("train", settings | {"shuffle": shuffle, "out": out}, "--data", *files)
        return np.array([np.ravel(line["expert_load"]) for line in metrics(out)])

    plain, mixed = loads("false"), loads("true")
    assert (mixed.sum(0) == plain.sum(0)).all()
    assert sorted(mixed.sum(1)) == sorted(plain.sum(1))
    assert {*map(tuple, mixed)} - {*map(tuple, plain)}


def test_what_is_left_out_or_cut_is_counted_each_time(tmp_path, model):
    long = "word " * 40
    records = [
        {"messages": chat}
        for chat in (
            chat_of("a", "b"),
            chat_of("a"),
            chat_of("a", long),
            chat_of("a", " "),
            chat_of(long, "b"),
        )
    ]
    data = write_jsonl(tmp_path / "a.jsonl", records)
    [documents], _ = prepared(model, tmp_path / "out", data, max_len=999)
    kept = [(ids[:41], trained[:41]) for ids, trained in documents]
    assert scored(model, data, max_len=40) == loss_in_transformers(model, kept)
    lost = sum(sum(trained[41:]) for _, trained in documents)
    for verb in ("train", "eval"):
        out = {"out": tmp_path / "run", "seq_len": 40} if verb == "train" else {}
        said = turnout(verb, {"model": model, "data": data, "max_len": 40} | out).stderr
        assert "left out 2 of 5 records, for having no reply to train on: line 2, line 4" in said
        assert (
            f"cuts 1 of 3 chats short, and leaves out 1 that it cuts before any reply; {lost} "
            "reply tokens" in said
        )
    too_short = {"model": model, "data": data, "out": tmp_path / "short", "seq_len": 2}
    assert "before any reply; raise max_len" in turnout("train", too_short, status=2).stderr


GOOD = json.dumps(RECORDS[2]).encode() + b"\n"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", GOOD + b'\n{"messages": [\n' + GOOD, "line 4: this is not valid JSON"),
        ("a.jsonl", GOOD + GOOD[:30] + b"\n" + GOOD, "in what starts in line 2"),
        ("a.jsonl", GOOD + GOOD.replace(b"grant", b"caf\xe9"), "line 2: byte 0xe9"),
        (
            "a.jsonl",
            GOOD + GOOD.replace(b"grant", b"\\ud83d"),
            "line 2: it has half of a surrogate pair",
        ),
        (
            "a.jsonl",
            GOOD.replace(b"assistant", b"asistant"),
            "line 1: the role of message 2 is 'asistant'",
        ),
        ("a.jsonl", GOOD + b'{"text": "a"}', "line 2: chats and plain texts are mixed"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "line 1: the key 'text' appears twice"),
        ("a.json", b'[\n{"text": "a"},\n\n{"body":\n"b"}]', "line 4: it has 'body', but needs"),
        ("a.json", b'[{"text": [{"type": "image"}]}]', "line 1: text must be text"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: it has 3 fields"),
        ("a.csv", b'prompt,completion\na,b\n"c,d\n', "line 3: its quotes do not match"),
        ("a.jsonl.gz", gzip.compress(GOOD * 99, mtime=0)[:-9], "truncated"),
        ("a.parquet", GOOD, "not Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_place(tmp_path, model, name, content, words):
    (tmp_path / name).write_bytes(content)
    line = refusal("train", {"model": model, "data": tmp_path / name, "out": tmp_path / "run"})
    assert name in line
    assert words in line
    assert not list(Path(os.environ["TURNOUT_CACHE"]).glob("*.tokens"))


def test_python_is_needed_only_until_the_data_is_cached(tmp_path, model):
    data = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    settings, without = (
        {"model": model, "data": data},
        os.environ | {"TURNOUT_PYTHON": "/bin/false"},
    )
    assert "pip install" in turnout("eval", settings, env=without, status=2).stderr
    first = turnout("eval", settings).stdout
    assert (
        turnout(
            "eval", settings | {"data": shutil.copy(data, tmp_path / "b.jsonl")}, env=without
        ).stdout
        == first
    )
    write_jsonl(data, RECORDS[:2])
    turnout("eval", settings, env=without, status=2)


def test_a_prepared_file_is_only_for_its_tokenizer(tmp_path, model):
    prepared("tiny", tmp_path, write_jsonl(tmp_path / "a.jsonl", [{"text": "bytes"}]))
    file = tmp_path / "a.jsonl.tokens"
    assert "another model's tokenizer" in refusal("eval", {"data": file}, model)
    file.write_bytes(file.read_bytes()[:-1])
    assert "truncated" in refusal("eval", {"data": file}, model)


def test_a_template_sees_the_day_on_which_the_run_began(tmp_path, model):
    (tmp_path / "t.jinja").write_text("{{ strftime_now('%d %B %Y') }}" + CHATML)
    settings = {
        "model": model,
        "data": write_jsonl(tmp_path / "a.jsonl", RECORDS),
        "chat_template": tmp_path / "t.jinja",
        "out": tmp_path / "run",
    }
    assert (
        "29 February 2024<s>"
        in turnout("prepare", settings | {"chat_date": "2024-02-29", "show": 1}).stdout
    )
    for steps, zone in ((1, "EAST-14"), (2, "WEST+12")):  # Never the same day.
        turnout("train", settings | {"steps": steps}, env=os.environ | {"TZ": zone})
    assert len(metrics(tmp_path / "run")) == 2
    assert (
        (tmp_path / "run" / "model" / "chat_template.jinja").read_text().startswith("{{ strftime")
    )


def write_megatron(prefix, documents, dtype, code):
    sequences = [sequence for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    pointers = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    marks = np.cumsum([0, *map(len, documents)]).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(marks))
    prefix.with_suffix(".idx").write_bytes(
        header + lengths.tobytes() + pointers.tobytes() + marks.tobytes()
    )
    prefix.with_suffix(".bin").write_bytes(np.concatenate(sequences).astype(dtype).tobytes())
    return prefix


@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4), ("<i8", 5)])
def test_megatrons_documents_are_cut_into_sequences_and_see_only_themselves(
    tmp_path, model, dtype, code
):
    ids = np.random.default_rng(0).integers(300, size=30).tolist()
    prefix = write_megatron(
        tmp_path / "corpus", [[ids[:3], ids[3:7]], [], [ids[7:25]], [ids[25:]]], dtype, code
    )
    pieces = [ids[:7], ids[7:17], ids[16:25], ids[25:]]
    want = loss_in_transformers(model, [(piece, [True] * len(piece)) for piece in pieces])
    for name in (prefix, tmp_path / "corpus.*"):
        assert scored(model, name, seq_len=16) == want
    index = prefix.with_suffix(".idx")
    whole = index.read_bytes()
    for damaged, words in [
        (whole[:-1], "does not match its header"),
        (whole[:17] + b"\7" + whole[18:], "type code is 7"),
        (whole[:66] + b"\2" + whole[67:], "damaged"),
    ]:
        index.write_bytes(damaged)
        assert words in refusal("eval", {"data": prefix}, model)


def test_a_large_mapped_file_is_blended_by_weight(tmp_path, model):
    large = write_megatron(
        tmp_path / "large", [[np.full(3 << 20, token)] for token in (7, 8, 9)], "<u2", 8
    )
    settings = {"model": model, "out": tmp_path / "run", "steps": 2, "seq_len": 128, "batch": 4}
    data = ["--data", large, write_jsonl(tmp_path / "a.jsonl", RECORDS), "--data_weights", 3, 1]
    said = turnout("train", settings, *data).stdout
    assert "75% from" in said
    assert all(
        3 * 128 < sum(line["expert_load"][0]) / 2 < 4 * 128 for line in metrics(tmp_path / "run")
    )
    assert "one for each" in refusal("train", settings | {"out": tmp_path / "other"}, *data[:-1])


def test_generate_shows_a_character_that_its_last_token_leaves_unfinished(model, tokenizer):
    options = {"tokens": 1, "temperature": 100}
    ids = options | {"prompt_ids": ",".join(map(str, tokenizer("a")["input_ids"]))}
    for seed in range(100):
        token = int(turnout("generate", ids | {"seed": seed}, model).stdout.split()[-1])
        if tokenizer.decode([token]) == "\ufffd":
            break
    assert turnout("generate", options | {"prompt": "a", "seed": seed}, model).stdout == "a\ufffd\n"


def test_generate_reads_and_writes_text_as_transformers_does(model, tokenizer):
    options = {"prompt": "The 日本", "tokens": 12, "temperature": 0, "precision": "f32"}
    for flags, ids in [
        ([], tokenizer("The 日本")["input_ids"]),
        (
            ["--chat"],
            tokenizer.apply_chat_template(chat_of("The 日本"), add_generation_prompt=True)[
                "input_ids"
            ],
        ),
    ]:
        made = load_model(model).generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[
            0, len(ids) :
        ]
        shown = turnout("generate", options, model, *flags).stdout.removeprefix(
            "" if flags else "The 日本"
        )
        assert (
            shown.replace("\ufffd", "").rstrip()
            == tokenizer.decode(made).replace("\ufffd", "").replace("\r", "\n").rstrip()
        )


def test_a_hub_id_is_fetched_and_stays_the_adapters_base(tmp_path, model):
    repository, commit = tmp_path / "hub" / "models--someone--small", "0" * 40
    shutil.copytree(model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    options = {"env": os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")}, "cwd": tmp_path}
    settings = {
        "model": "someone/small",
        "data": write_jsonl(tmp_path / "a.jsonl", RECORDS * 9),
        "lora.rank": 2,
    }
    turnout("train", settings, **options)
    assert (
        json.loads((tmp_path / "runs/a/adapter/adapter_config.json").read_text())[
            "base_model_name_or_path"
        ]
        == "someone/small"
    )
    assert "runs/a/adapter" in turnout("eval", settings, **options).stdout
    assert (
        "the hub did not give it"
        in turnout("plan", {"model": "someone/else"}, status=2, **options).stderr
    )


def test_what_looks_like_something_else_is_not_misread(tmp_path, model):
    (tmp_path / "set").mkdir()
    data = tmp_path / "set/a.jsonl"
    data.write_text('{"messages": "[]", "prompt": "version", "completion": 1.10}\n')
    assert trained_parts(model, data) == ["1.10<|end|>"]
    (tmp_path / "set/README.md").write_text("About this set")
    done = turnout("prepare", {"model": model, "data": tmp_path / "set"})
    assert "leaving out README.md" in done.stdout
    (tmp_path / "spaced.csv").write_text('prompt, completion\nq, "a, b"\n, c\n')
    assert trained_parts(model, tmp_path / "spaced.csv") == ["a, b<|end|>", "c<|end|>"]
    _, said = prepared(model, tmp_path / "out", tmp_path / "spaced.csv")
    assert "a prompt is empty in 1 of 2 records: line 3" in said
    data.write_text('["2+2?", "4"]\n["3+3?", "6"]\n')
    assert "line 1: a record is a list of texts" in refusal(
        "prepare", {"model": model, "data": data}
    )


@pytest.mark.parametrize("verb", ["prepare", "eval"])
def test_time_limit_applies_only_to_training(tmp_path, model, verb):
    data = write_jsonl(tmp_path / "chats.jsonl", RECORDS)
    words = [model] if verb == "eval" else ["--model", model]
    assert turnout(verb, {"data": data, "time_limit": 0.001}, *words, status=None).returncode == 0
