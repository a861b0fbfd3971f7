"""Reading a file of records a piece at a time."""

import gzip
import json
import math
import random

import pyarrow
import pytest
from turnout._helper import files, json_records, lines


@pytest.fixture
def _tiny_pieces(monkeypatch):
    monkeypatch.setattr(files, "_PIECE_CHARACTERS", 3)
    monkeypatch.setattr(json_records, "_BLOCK_CHARACTERS", 1)


def records_in(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(files.read_records(path))


def any_value(draw, depth=0):
    if depth < 3 and draw.random() < 0.4:
        items = [any_value(draw, depth + 1) for _ in range(draw.randrange(4))]
        return items if draw.random() < 0.5 else {f"k{i}": item for i, item in enumerate(items)}
    text = "".join(draw.choices([*'au "\\\n🙂é]},', "NaN"], k=draw.randrange(40)))
    return draw.choice([text, None, True, False, -1.5e-7, 12345, float("-inf"), 10**30])


@pytest.mark.usefixtures("_tiny_pieces")
def test_json_is_read_wherever_its_lines_break(tmp_path):
    draw = random.Random(0)
    for _ in range(300):
        records = [{"text": any_value(draw), "more": any_value(draw)} for _ in range(3)]
        is_list = draw.random() < 0.5
        text, want = "[" * is_list, []
        for record in records:
            text += "," * (is_list and bool(want)) + draw.choice(["", " ", "\n", "\n\n "])
            want.append((f"line {len((text + '.').splitlines())}", record))
            encoder = json.JSONEncoder(ensure_ascii=draw.random() < 0.5)
            words = list(encoder.iterencode(record))
            text += "".join(word + draw.choice(["", "", "\n"]) for word in words)
        assert records_in(tmp_path / "a.json", text + "]" * is_list) == want


@pytest.mark.usefixtures("_tiny_pieces")
def test_a_fault_in_json_is_placed_as_pythons_own_reader_places_it(tmp_path):
    whole = json.dumps([{"text": "some words", "n": [1, 2]}] * 3, indent=1).replace("\n  ", " ")
    for at in range(1, len(whole)):
        text = whole[:at] + "\x01" + whole[at:]
        with pytest.raises(json.JSONDecodeError) as theirs:
            json.loads(text)
        place = rf"^line {theirs.value.lineno}: .*column {theirs.value.colno}\)"
        with pytest.raises(lines.FaultAt, match=place):
            records_in(tmp_path / "a.json", text)
        with pytest.raises(lines.FaultAt, match="not valid JSON"):
            records_in(tmp_path / "a.json", whole[:at])


@pytest.mark.usefixtures("_tiny_pieces")
def test_long_lines_of_tables_and_texts_lose_nothing(tmp_path, monkeypatch):
    table = 'prompt,completion\n"one\nor two",three\nfour,five'
    assert records_in(tmp_path / "a.csv", table) == [
        ("line 2", {"prompt": "one\nor two", "completion": "three"}),
        ("line 4", {"prompt": "four", "completion": "five"}),
    ]
    monkeypatch.setattr(files, "_DOCUMENT_CHARACTERS", 5)
    assert records_in(tmp_path / "a.txt", "a\nb\nc\ndefghijk") == [
        ("line 1", "a\nb\nc\n"),
        ("line 4", "defgh"),
        ("line 4", "ijk"),
    ]


@pytest.mark.parametrize("layout", ["{}", "[{}]", "[\n{}\n]\n[]"])
def test_values_are_the_same_in_a_list_as_on_a_line(tmp_path, layout):
    record = r'{"n": [1.10, 1e-05, 2E3, 7], "gap": NaN, "half": "\ud83d\u0041 \udc00"}'
    [(_, read)] = records_in(tmp_path / "a.json", layout.format(record))
    assert [str(number) for number in read["n"]] == ["1.10", "1e-05", "2E3", "7"]
    assert json.dumps(read["n"]) == "[1.1, 1e-05, 2000.0, 7]"
    assert math.isnan(read["gap"])
    assert read["half"] == "\ud83dA \udc00"


@pytest.mark.usefixtures("_tiny_pieces")
def test_a_list_of_messages_is_one_record(tmp_path):
    chat = [{"content": "a", " Role": "user"}, {"from": "gpt", "value": "b"}]
    text = f"\n{json.dumps(chat, indent=1)}\n{json.dumps([chat, chat])}"
    assert records_in(tmp_path / "a.json", text) == [("line 2", chat), *2 * [("line 12", chat)]]
    assert records_in(tmp_path / "a.json", '["a",\n"b"]') == [("line 1", "a"), ("line 2", "b")]


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("text\nit's; a|b\tc", {"text": "it's; a|b\tc"}),
        ('"text"\n"a, b"', {"text": "a, b"}),
        ("text\tPrice, EUR\n a, b\t1,5", {"text": " a, b", "Price, EUR": "1,5"}),
        ('text;"a,b,c"\nx,y;z', {"text": "x,y", "a,b,c": "z"}),
        ("text|id\na,b|1", {"text": "a,b", "id": "1"}),
        (',text\n0,"a ""b"""', {"column 1": "0", "text": 'a "b"'}),
        ('"id", "text"\n1, "a, b"', {"id": "1", "text": "a, b"}),
        ("\nsep=:\na,b:c\n1:2\n:\n\n", {"a,b": "1", "c": "2"}),
        ("user's,bot's,'x'\n'a,b',c", {"user's": "'a", "bot's": "b'", "'x'": "c"}),
    ],
)
def test_a_tables_header_shows_what_parts_its_fields(tmp_path, text, want):
    assert [record for _, record in records_in(tmp_path / "a.csv", text)] == [want]


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "é\r\n\ufeff🙂\r".encode("utf-8-sig")),
        ("a.txt", "\ufeffé\r\n🙂\n".encode("utf-16-be")),
        ("a.GZ", gzip.compress("é\n🙂\n".encode("utf-16"))),
        ("a.txt.gz", gzip.compress("é\n".encode()) + gzip.compress("🙂\n".encode())),
        ("a.txt.zst", zstd("é\n".encode()) + zstd("🙂\n".encode())),
    ],
    ids=["marks", "wide", "wide and packed", "joined gzip", "joined zstd"],
)
def test_a_text_is_the_same_however_it_is_stored(tmp_path, name, content):
    assert records_in(tmp_path / name, content) == [("line 1", "é\n🙂\n")]


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.csv", "a.jsonl.gz"])
def test_an_empty_file_has_no_records(tmp_path, name):
    assert records_in(tmp_path / name, b"") == []


LINE = b'{"text": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "text".encode("utf-16-le"), "line 1: byte 0x00 in column 2"),
        ("a.txt", "text".encode("utf-32"), "line 1: byte 0x00 in column 1"),
        ("a.txt", "text".encode("utf-16")[:-1], "truncated"),
        ("a.txt", "a\ncafé".encode("cp1252"), "line 2: byte 0xe9 in column 4"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl", gzip.compress(LINE), r"byte 0x8b .* \.gz"),
        ("a.jsonl.gz", LINE, "not what its name says"),
        ("a.jsonl.zst", zstd(LINE * 99)[:-3], "truncated"),
        ("a.jsonl", LINE + b'"cut short', r"line 2: .*\(Unterminated string"),
        ("a.jsonl", LINE + b"," + LINE, "line 2: .*Expecting value at ',"),
        ("a.jsonl", b"// A note\n" + LINE, "line 1: .* at '// A note', column 1"),
        ("a.json", b"[" + LINE + LINE + b"]", "line 2: .*Expecting ','"),
        ("a.json", b"[" + LINE + b',\n{"a": "\\uZZ"}]', "line 3: .*escape"),
        ("a.json", b"[" + LINE + b',\n{"a": 1,\n"a": 2}]', "line 3: the key 'a' appears twice"),
        ("a.jsonl", LINE + b'{"a": ' + b"9" * 5000 + b"}", "line 2: .*digits"),
        ("a.jsonl", b'["q", "a"]\n["r", "b"]', "line 1: a record is a list of texts"),
        ("a.csv", b"\ntext,Text\na,b", "line 2: the key 'text' appears twice"),
        ("a.csv", b"My data\nprompt,completion\n", "line 2: .*nothing above the header"),
        ("a.csv", b"text\n" + b"," * 10**6, "line 2: .*limit of 1000000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_line(tmp_path, name, content, words):
    with pytest.raises(lines.FaultAt, match=words):
        records_in(tmp_path / name, content)


def test_limits_hold_for_each_record_and_not_for_their_list(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "MOST_VALUES", 3)
    monkeypatch.setattr(json_records, "DEEPEST_NESTING", 2)
    monkeypatch.setattr(json_records, "LONGEST_RECORD", 12)
    monkeypatch.setattr(json_records, "_BLOCK_CHARACTERS", 1)
    start = "[" + '{"a": [1.5]},\n' * 9
    assert len(records_in(tmp_path / "a.json", start + "{}]")) == 10
    for last, words in [('{"a":[1,2]}', "values"), ("[[[]]]", "nests"), ('{"a": [1.55]}', "long")]:
        with pytest.raises(lines.FaultAt, match=f"^line 10: .*{words}"):
            records_in(tmp_path / "a.json", start + last + "]")
