"""Parquet and Arrow give the records that JSONL gives."""

import csv
import datetime
import decimal
import gzip
import json
import random
import resource
import subprocess
import sys

import datasets
import pyarrow
import pytest
from chats import write_jsonl
from pyarrow import ipc, parquet
from turnout._core import InputError
from turnout._helper import arrow_records
from turnout._helper.files import read_records
from turnout._helper.lines import FaultAt


def records_in(path, **options):
    return [record for _, record in read_records(path, **options)]


def saved(table, folder):
    """As Parquet, as an Arrow stream and as an Arrow file."""
    parquet.write_table(table, folder / "a.parquet", row_group_size=7)
    for name, new in [("stream.arrow", ipc.new_stream), ("file.arrow", ipc.new_file)]:
        with new(folder / name, table.schema) as writer:
            writer.write_table(table, 5)
    return [folder / name for name in ("a.parquet", "stream.arrow", "file.arrow")]


def saved_by_datasets(data, folder):
    data.to_parquet(folder / "set.parquet")
    data.save_to_disk(folder / "set")
    return [folder / "set.parquet", *(folder / "set").glob("*.arrow")]


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}


CHATS = [
    {"messages": [{"role": "user", "content": "High tide?"}, call("tide", harbour="Northport")]},
    {"messages": [{"role": "user", "content": "Windy?"}, call("wind", coast="east")]},
]


def test_a_call_does_not_gain_other_calls_arguments(tmp_path):
    files = saved(pyarrow.Table.from_pylist(CHATS), tmp_path)
    for path in files + saved_by_datasets(datasets.Dataset.from_list(CHATS), tmp_path):
        assert json.dumps(records_in(path)) == json.dumps(CHATS), path


def test_messages_that_datasets_stores_as_json_are_objects(tmp_path):
    chats = [*CHATS, {"messages": [call("tide", harbour=None, days=[1, 2.5, "all"])]}]
    source = str(write_jsonl(tmp_path / "a.jsonl", chats))
    data = datasets.Dataset.from_json(source, cache_dir=tmp_path / "cache")
    assert "arrow.json" in str(data.data.schema)
    for path in saved_by_datasets(data, tmp_path):
        assert json.dumps(records_in(path)) == json.dumps(chats), path


def test_an_older_run_gets_the_rows_that_it_had(tmp_path):
    table = pyarrow.Table.from_pylist(CHATS).append_column("raw", [[b"a", b"b"]])
    rows = records_in(saved(table, tmp_path)[0], keeps_nulls=True)
    assert rows == table.to_pylist()
    [first] = rows[0]["messages"][1]["tool_calls"]
    assert first["function"]["arguments"] == {"harbour": "Northport", "coast": None}


def json_in_a_map():
    texts = pyarrow.array(['{"b": null}', "1.5", None], pyarrow.json_())
    structs = pyarrow.StructArray.from_arrays([texts], ["v"])
    return pyarrow.MapArray.from_arrays([0, 1, 3], ["a", "b", "c"], structs)


@pytest.mark.parametrize(
    ("column", "want"),
    [
        (pyarrow.array(["é".encode(), None]), ["é", None]),
        (
            pyarrow.array([[b"a"], None, []], pyarrow.large_list(pyarrow.large_binary())),
            [["a"], None, []],
        ),
        (pyarrow.array(["a", None, "a"]).dictionary_encode(), ["a", None, "a"]),
        (pyarrow.array(["a", None], pyarrow.string_view()), ["a", None]),
        (pyarrow.array([[1, 2], [3, 4]], pyarrow.list_(pyarrow.int8(), 2)), [[1, 2], [3, 4]]),
        (pyarrow.array([{"a": 1}, None, {"b": False}]), [{"a": 1}, None, {"b": False}]),
        (pyarrow.array([None, None]), [None, None]),
        (
            pyarrow.array([{1: None}, None, {}], pyarrow.map_(pyarrow.int8(), pyarrow.string())),
            [{"1": None}, None, {}],
        ),
        (json_in_a_map(), [{"a": {"v": {"b": None}}}, {"b": {"v": 1.5}, "c": {}}]),
        (pyarrow.array([0.1, None], pyarrow.float32()), [0.1, None]),
        (pyarrow.array([decimal.Decimal("1.5"), None]), [1.5, None]),
        (pyarrow.array([datetime.date(2024, 2, 29), None]), ["2024-02-29", None]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_each_type_gives_what_json_would_hold(tmp_path, column, want):
    for path in saved(pyarrow.table({"x": column}), tmp_path):
        assert json.dumps(records_in(path)) == json.dumps([{"x": each} for each in want]), path


def test_encodings_that_only_arrow_has_are_read(tmp_path):
    views = pyarrow.array(["a", "b"], pyarrow.string_view())
    table = pyarrow.table(
        {
            "category": pyarrow.DictionaryArray.from_arrays([1], views),
            "run": pyarrow.RunEndEncodedArray.from_arrays([1], ["c"]),
            "view": pyarrow.ListViewArray.from_arrays([1], [1], views),
        }
    )
    with ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write(table)
    assert records_in(tmp_path / "a.arrow") == [{"category": "b", "run": "c", "view": ["b"]}]


def test_a_value_with_no_spelling_is_refused_only_if_it_is_used(tmp_path):
    columns = {
        "text": ["a"],
        "at": pyarrow.array([2**62 + 1], pyarrow.timestamp("ns", "Nowhere/Known")),
        "id": pyarrow.array([b"0123456789abcdef"], pyarrow.uuid()),
        "embedding": pyarrow.array([[1.0]]).cast(pyarrow.list_(pyarrow.float16())),
        "image": [{"bytes": b"\x89PNG"}],
    }
    for path in saved(pyarrow.table(columns), tmp_path):
        [record] = records_in(path)
        assert record["text"] == "a"
        for name, words in [("at", "timestamp"), ("image", "not UTF-8")]:
            with pytest.raises(InputError, match=words):
                str(record[name])


@pytest.mark.parametrize(
    ("column", "words"),
    [
        (pyarrow.array(["1"] * 8 + ["{", "2"], pyarrow.json_()), "row 9: .* not valid JSON"),
        (pyarrow.array(["1", '{"a": 1, "a": 2}'], pyarrow.json_()), "row 2: .* appears twice"),
        (pyarrow.array(["[" * 10**5], pyarrow.json_()), "row 1: .* limit of 64"),
        (pyarrow.array([[0]] * 8 + [[0] * 10**6]), "row 9: .* limit of 1000000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_row(tmp_path, column, words):
    for path in saved(pyarrow.table({"x": column}), tmp_path):
        with pytest.raises(FaultAt, match=words):
            records_in(path)


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    for path in saved(pyarrow.table({"text": ["some words"] * 12}), tmp_path):
        whole = path.read_bytes()
        for length in range(0, len(whole), 4):
            path.write_bytes(whole[:length])
            with pytest.raises(FaultAt, match="truncated"):
                records_in(path)


def test_rows_that_pass_the_limits_only_together_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_records, "LONGEST_RECORD", 10)
    records = [{"text": "é" * 9 + str(i)} for i in range(10)]
    limit = resource.getrlimit(resource.RLIMIT_AS)
    for path in saved(pyarrow.Table.from_pylist(records), tmp_path):
        assert list(read_records(path)) == [(f"row {i}", r) for i, r in enumerate(records, 1)]
    assert resource.getrlimit(resource.RLIMIT_AS) == limit


COUNT_IN_LITTLE_MEMORY = """
import pathlib, sys
from turnout._helper import files, limits
limits.DECODING_BYTES, limits.DECODING_BYTES_PER_BYTE = 64 << 20, 0
print(sum(len(row["text"]) for _, row in files.read_records(pathlib.Path(sys.argv[1]))))
"""


@pytest.mark.parametrize(("rows", "length"), [(2**16, 2**11), (2**7, 2**20)])
def test_the_limit_on_memory_holds_for_a_page_and_not_for_a_row_group(tmp_path, rows, length):
    table = pyarrow.table({"text": pyarrow.repeat("a" * length, rows)})
    count = [sys.executable, "-c", COUNT_IN_LITTLE_MEMORY, tmp_path / "a.parquet"]
    options = {"compression": "none", "use_dictionary": False}
    parquet.write_table(table, count[-1], write_batch_size=1, **options)
    assert int(subprocess.check_output(count)) == rows * length
    if length > 2**11:
        parquet.write_table(table, count[-1], data_page_size=1 << 30, **options)
        assert b"limit of 64 MiB" in subprocess.run(count, capture_output=True).stderr


def test_rows_that_repeat_a_long_text_are_read_one_by_one(tmp_path):
    texts = pyarrow.DictionaryArray.from_arrays([0] * 300 + [1] * 300, ["a", "b" * 2**20])
    parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "a.parquet", store_schema=False)
    count = [sys.executable, "-c", COUNT_IN_LITTLE_MEMORY, tmp_path / "a.parquet"]
    assert int(subprocess.check_output(count)) == 300 + 300 * 2**20


def any_text(draw):
    return "".join(draw.choices([*"a ,;|\t\"'\\\n🙂é]}\u2028", "NaN"], k=draw.randrange(30))) + "."


def any_chat(draw):
    kinds = {"a": any_text(draw), "b": draw.randrange(9), "c": [draw.random()], "d": {"e": True}}
    arguments = {key: value for key, value in kinds.items() if key == "a" or draw.random() < 0.5}
    turns = [{"role": "user", "content": any_text(draw)}, call("f", **arguments)]
    return {"messages": draw.choices(turns, k=draw.randrange(4)), "id": draw.randrange(2**62)}


def in_every_format(records, folder):
    (folder / "list.json").write_text(json.dumps(records))
    (folder / "pretty.json").write_text("".join(json.dumps(each, indent=1) for each in records))
    tables = saved(pyarrow.Table.from_pylist(records), folder)
    files = [write_jsonl(folder / "a.jsonl", records), *folder.glob("*.json"), *tables]
    if "messages" not in records[0]:
        for name, delimiter in [("a.csv", ","), ("b.csv", ";"), ("a.tsv", "\t")]:
            files.append(folder / name)
            with files[-1].open("w", encoding="utf-8-sig", newline="") as file:
                table = csv.writer(file, delimiter=delimiter)
                table.writerows([records[0], *(record.values() for record in records)])
    for path in files:
        yield path
        content = path.read_bytes()
        for end, packed in [
            (".gz", gzip.compress(content)),
            (".zst", pyarrow.compress(content, "zstd", asbytes=True)),
        ]:
            (folder / (path.name + end)).write_bytes(packed)
            yield folder / (path.name + end)
    yield from saved_by_datasets(datasets.Dataset.from_list(records), folder)


@pytest.mark.parametrize("seed", range(8))
def test_the_same_records_come_out_of_every_format(tmp_path, seed):
    draw = random.Random(seed)
    records = [
        any_chat(draw) if seed % 2 else {"prompt": any_text(draw), "completion": any_text(draw)}
        for _ in range(draw.choice([20, 300]))
    ]
    want = json.dumps(records, sort_keys=True)
    for path in in_every_format(records, tmp_path):
        assert json.dumps(records_in(path), sort_keys=True) == want, path
