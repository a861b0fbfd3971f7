"""Files that hold or claim too much, or name what is not theirs, under caps on memory and time."""

import gzip
import json
import os
import resource
import shutil
import struct

import pyarrow
import pytest
from pyarrow import ipc, parquet
from support import ROOT, turnout

FIXTURES = ROOT / "tests" / "fixtures"
DATA = ROOT / "LICENSE"
INDEX = "model.safetensors.index.json"


def capped(verb, settings, *words, status=2):
    """What it says on standard error. Past a cap it fails with another status."""

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    # Each thread reserves address space.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
    env = os.environ | threads
    return turnout(verb, settings, *words, status=status, preexec_fn=cap, env=env).stderr


@pytest.fixture
def model(tmp_path):
    """It reads bytes."""
    return shutil.copytree(
        FIXTURES / "run-v1/out/checkpoints/step-00000001",
        tmp_path / "model",
        ignore=shutil.ignore_patterns("run.json", "state.json", "optimizer.*"),
    )


def change(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def sparse(path, size, start=b""):
    path.write_bytes(start)
    os.truncate(path, size)


def write_header(path, header):
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode())


def empty_tensors(names, shape="[0]"):
    entry = f'{{"dtype":"F32","shape":{shape},"data_offsets":[0,0]}}'
    return "{" + ",".join(f'"{name}":{entry}' for name in names) + "}"


def write_index(model, weight_map):
    (model / "model.safetensors").unlink(missing_ok=True)
    (model / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def refusals_of_every_command(model):
    out = model.parent / "out"
    return [
        capped("train", {"model": model, "data": DATA, "out": out, "threads": 1}),
        capped("eval", {"model": model, "data": DATA, "threads": 1}),
        capped("generate", {"threads": 1}, model),
        capped("export", {"out": out}, model),
    ]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"num_hidden_layers": 10**9}, "1 to 512"),
        ({"num_experts": 10**9}, "0 to 65536"),
        ({"num_hidden_layers": 512, "num_experts": 513}, "limit of 262144 experts"),
        ({"vocab_size": 2**64 - 1}, "1 to 16777216"),
        ({"hidden_size": 10**9}, "1 to 131072"),
        ({"moe_intermediate_size": 10**9}, "1 to 1048576"),
        ({"num_attention_heads": 10**9}, "1 to 4096"),
        ({"head_dim": 10**9}, "2 to 4096"),
        ({"max_position_embeddings": 10**12}, "1 to 1073741824"),
    ],
    ids=str,
)
def test_a_size_past_its_limit_is_refused(model, keys, words):
    change(model / "config.json", **keys)
    for said in [capped("plan", {"model": model}), *refusals_of_every_command(model)]:
        assert list(keys)[-1] in said
        assert words in said


WIDEST = {"vocab_size": 2**24, "hidden_size": 2**17, "max_position_embeddings": 2**30}
LARGEST = WIDEST | {"moe_intermediate_size": 2**20, "num_attention_heads": 4096, "head_dim": 4096}


@pytest.mark.parametrize(
    "keys",
    [
        WIDEST,
        LARGEST | {"num_hidden_layers": 512, "num_experts": 512, "num_experts_per_tok": 512},
        LARGEST | {"num_hidden_layers": 4, "num_experts": 2**16, "num_experts_per_tok": 2**16},
    ],
    ids=["wide", "deep", "sparse"],
)
def test_the_largest_models_are_planned_and_not_begun(model, keys):
    change(model / "config.json", **keys)
    capped("plan", {"model": model}, status=0)
    *running, exporting = refusals_of_every_command(model)
    assert all("memory_limit" in said for said in running)
    assert "config.json calls for" in exporting


def many(item, count):
    return '{"a":[' + f"{item}," * count + item + "]}"


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        ("config.json", lambda path: sparse(path, 1 << 36), "limit of 16777216"),
        ("config.json", lambda path: path.write_text('{"a":' * 10**6), "limit of 64"),
        ("config.json", lambda path: path.write_text(many("{}", 5 * 10**6)), "limit of 1000000"),
        ("tokenizer.json", lambda path: sparse(path, 1 << 36), "limit of 268435456"),
        ("tokenizer.json", lambda path: path.write_text(many("{}", 2**24)), "limit of 8000000"),
        (
            "model.safetensors",
            lambda path: sparse(path, 1 << 36, struct.pack("<Q", 1 << 35)),
            "limit of 100000000",
        ),
        (
            "model.safetensors",
            lambda path: write_header(path, empty_tensors(["a"], [0] * 17)),
            "17 dimensions, above the limit of 16",
        ),
        (
            "model.safetensors",
            lambda path: write_header(path, empty_tensors(["a" * 1025])),
            "limit of 1024 bytes",
        ),
        (
            INDEX,
            lambda path: write_index(path.parent, dict.fromkeys(range(2**20 + 1), "a")),
            "limit of 1048576",
        ),
        (
            INDEX,
            lambda path: write_index(path.parent, {i: str(i) for i in range(10_001)}),
            "limit of 10000",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_models_file_past_a_limit_is_refused(model, name, write, words):
    write(model / name)
    said = capped("generate", {}, model)
    assert name in said
    assert words in said


def test_as_many_tensors_as_the_largest_models_have_are_read(model):
    names = [f"model.layers.{i % 61}.x.{i}.rotary_emb.inv_freq" for i in range(150_000)]
    weight_map = {name: f"{i % 163}.safetensors" for i, name in enumerate(names)}
    for shard in range(163):
        write_header(model / f"{shard}.safetensors", empty_tensors(names[shard::163]))
    (model / "model.safetensors").rename(model / "all.safetensors")
    write_index(model, weight_map | {"model.norm.weight": "all.safetensors"})
    capped("generate", {"tokens": 1, "threads": 1}, model, status=0)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (lambda: "#" * (2**20 + 1), "limit of 1048576"),
        (lambda: "a." * 10**5 + "a = 1", "limit of 16384"),
        (lambda: "a." * 2**14 + "a = 1", "limit of 1024"),
        (lambda: "a = " + "[" * 10**6, "limit of 512"),
        (lambda: "a = " + "{a=" * 512 + "1" + "}" * 512, "limit of 1024"),
        (lambda: "".join(f"sharding.{i} = [] \n" for i in range(600)), "limit of 512"),
        (lambda: "".join(f"a{i}.b.c.d.e.f.g.h.i.j = {{}}\n" for i in range(500)), "limit of 4096"),
        (lambda: "a" * 1025 + " = 1", "limit of 1024"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_file_past_a_limit_is_refused(tmp_path, text, words):
    (tmp_path / "run.toml").write_text(text())
    assert words in capped("plan", {}, tmp_path / "run.toml")


def test_dots_and_brackets_in_a_run_files_text_are_not_nesting(tmp_path):
    odd = ".[" * 99
    lines = [f"# {odd}", f"data = [\"\\\"{odd}\", '{odd}', '''\n{odd}'''', \"\"\"{odd}\"\"\"]"]
    (tmp_path / "run.toml").write_text("\n".join([*lines, f"data_weights = {[0.5] * 99}"]))
    capped("plan", {}, tmp_path / "run.toml", status=0)


def test_a_huge_note_or_line_of_metrics_is_refused(tmp_path):
    header = struct.pack("<8s5Q", b"turnout", 1, 0, 0, 0, 1 << 36)
    sparse(tmp_path / "a.tokens", len(header) + (1 << 36), header)
    assert "limit of 16777216" in capped("prepare", {"data": tmp_path / "a.tokens"})
    run = shutil.copytree(FIXTURES / "run-v1/out", tmp_path / "run")
    os.truncate(run / "metrics.jsonl", 1 << 36)
    assert "metrics.jsonl:2: it is longer than the limit of 16777216" in capped("report", {}, run)


@pytest.mark.parametrize(
    ("name", "start", "repeated", "words"),
    [
        ("a.jsonl.gz", '{"text": "', "a", "limit of 33554432"),
        ("a.json.gz", '[{"text": [', '"' + "a" * 1020 + '",\n', "limit of 33554432"),
        ("a.csv.gz", 'text\n"', "a" * 1023 + "\n", "limit of 33554432"),
        ("a.jsonl.gz", '{"text": ', "[", "limit of 64"),
        ("a.jsonl.gz", '{"text": ' + "[" * 64 + "]" * 64 + "}", " ", "limit of 64"),
        ("a.jsonl.gz", json.dumps({"messages": [{}] * 4097}), " ", "limit of 4096"),
        ("a.jsonl.gz", '{"text": "a", "v": [', "0.5,", "limit of 1000000"),
        ("a.jsonl.gz", '{"text": "a", "v": [', "[],\n", "limit of 1000000"),
        ("a.jsonl.gz", json.dumps({"text": "a", "v": [0] * 10**6}), " ", "limit of 1000000"),
    ],
    ids=[
        "text",
        "lines",
        "quotes",
        "open lists",
        "closed lists",
        "messages",
        "reals",
        "empty",
        "0s",
    ],
)
def test_a_record_past_a_limit_is_refused(tmp_path, name, start, repeated, words):
    """Each file unpacks to 2 GiB."""
    mebibyte = gzip.compress(repeated.encode() * (2**20 // len(repeated)))
    (tmp_path / name).write_bytes(gzip.compress(start.encode()) + mebibyte * 2048)
    assert words in capped("prepare", {"data": tmp_path / name})


def test_a_zstd_bomb_is_refused(tmp_path):
    mebibyte = pyarrow.compress(b"a" * 2**20, "zstd", asbytes=True)
    for name, words in [("a.jsonl.zst", "limit of 33554432"), ("a.parquet.zst", "MiB")]:
        (tmp_path / name).write_bytes(
            pyarrow.compress(b'"', "zstd", asbytes=True) + mebibyte * 4096
        )
        assert words in capped("prepare", {"data": tmp_path / name})


def sixteen_times(text):
    return pyarrow.DictionaryArray.from_arrays([0] * 16, [text])


def list_of_nulls(length):
    return pyarrow.ListArray.from_arrays([0, length], pyarrow.nulls(length))


@pytest.mark.parametrize(
    ("name", "column", "words"),
    [
        ("a.parquet", lambda: sixteen_times("a" * (2**25 + 1)), "limit of 33554432"),
        ("a.arrow", lambda: sixteen_times("a" * (2**25 + 1)), "limit of 33554432"),
        ("a.parquet", lambda: pyarrow.repeat("a" * 2**26, 16), "limit of 1024 MiB"),
        ("a.arrow", lambda: pyarrow.repeat("a" * 2**26, 16), "limit of 1024 MiB"),
        ("a.parquet", lambda: list_of_nulls(10**7), "limit of 1000000"),
        ("a.arrow", lambda: list_of_nulls(10**9), "limit of 1000000"),
    ],
    ids=["dictionary", "Arrow dictionary", "page", "batch", "run", "Arrow run"],
)
def test_a_small_table_of_huge_rows_is_refused(tmp_path, name, column, words):
    table, path = pyarrow.table({"text": column()}), tmp_path / name
    if name == "a.parquet":
        is_encoded = pyarrow.types.is_dictionary(table["text"].type)
        parquet.write_table(
            table,
            path,
            compression="zstd",
            use_dictionary=is_encoded,
            store_schema=False,
            data_page_size=1 << 30,
        )
    else:
        options = ipc.IpcWriteOptions(compression="zstd")
        with ipc.new_stream(path, table.schema, options=options) as writer:
            writer.write(table)
    said = capped("prepare", {"data": path})
    assert f"{name}, row 1: " in said
    assert words in said


def test_an_index_names_only_files_beside_it(tmp_path, model):
    weights = (model / "model.safetensors").rename(tmp_path / "w")
    (model / "sub").mkdir()
    for name in ("w", "sub/w", "..\\w", "C:w"):
        shutil.copy(weights, model / name)
    for name in (str(weights), "../w", "sub/../../w", "sub/w", "./w", "..\\w", "C:w", "w\0", ".."):
        write_index(model, {"a": name})
        assert "not the name of a file in the same folder" in capped("generate", {}, model), name


@pytest.fixture
def cached(tmp_path, model, monkeypatch):
    """The model in one shard, as Hugging Face's cache keeps someone/small: links to blobs."""
    (model / "model.safetensors").rename(model / "model[1].safetensors")
    write_index(model, {"a": "model[1].safetensors"})
    repository, commit = tmp_path / "hub/models--someone--small", "0" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    for file in model.iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    shutil.copytree(model, repository / "blobs")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return snapshot


def test_the_hubs_cache_is_read_through_its_links_but_not_past_its_index(model, cached):
    def sample(name):
        return turnout("generate", {"tokens": 9}, name).stdout

    assert sample("someone/small") == sample(cached) == sample(model)
    change(cached / INDEX, weight_map={"a": "../../blobs/model[1].safetensors"})
    assert "in the same folder" in turnout("generate", {}, "someone/small", status=2).stderr


@pytest.mark.parametrize(
    "base", ["someone/small@../refs/main", "{model}\0/a", "a" * 300], ids=["dots", "zero", "long"]
)
def test_an_adapters_base_is_a_plain_id_or_path(tmp_path, model, cached, base):
    stored = FIXTURES / "lora-v1/run/checkpoints/step-00000002"
    adapter = shutil.copytree(stored, tmp_path / "adapter")
    change(adapter / "adapter_config.json", base_model_name_or_path=base.format(model=model))
    assert "base_model_name_or_path" in capped("plan", {"model": adapter})
