"""Reading a file of records a piece at a time."""

import json
import random

import pytest
from turnout._helper import files, json_records, lines
from turnout._helper.chat import ChatTemplate
from turnout._helper.records import Chat


@pytest.fixture
def _tiny_pieces(monkeypatch):
    monkeypatch.setattr(lines, "_PIECE_CHARACTERS", 3)
    monkeypatch.setattr(json_records, "_READ_AHEAD", 1)


def records_in(path, text):
    path.write_text(text)
    return list(files.read_records(path))


def any_value(draw, depth=0):
    if depth < 3 and draw.random() < 0.4:
        items = [any_value(draw, depth + 1) for _ in range(draw.randrange(4))]
        return items if draw.random() < 0.5 else {f"k{i}": item for i, item in enumerate(items)}
    text = "".join(draw.choices('a "\\\n🙂é]},', k=draw.randrange(40)))
    return draw.choice([text, None, True, False, -1.5e-7, 12345, float("-inf")])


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
        ("line 4", "defghi"),
        ("line 4", "jk"),
    ]


def test_a_chat_is_rendered_again_only_if_it_may_have_lost_a_message(monkeypatch):
    source = "{% for m in messages if m.content[0] != '#' %}{{ m.content }};{% endfor %}"
    template = ChatTemplate(source, {}, "2025-01-31", [])
    render, calls = template.render, []
    monkeypatch.setattr(template, "render", lambda *given: calls.append(1) or render(*given))

    def lost(question):
        chat = Chat([{"role": "user", "content": question}], [])
        return template.roles_left_out(chat, render(chat.messages))

    assert [lost("a"), lost("b"), lost("c")] == 3 * [set()]
    assert len(calls) == 1
    assert lost("#d") == {"user"}
