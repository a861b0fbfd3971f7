"""Records that are read as prompts, which need no reply."""

import pytest
from turnout import InputError
from turnout._helper.records import RecordReader


@pytest.mark.parametrize(
    ("columns", "record", "texts"),
    [
        ([], {"Question": "Why?"}, ["Why?", ""]),
        ([], {"instruction": "Add.", "input": "1, 2"}, ["Add.\n\n1, 2", ""]),
        ([], {"prompt": "Why?", "response": "So."}, ["Why?", "So."]),
        (["prompt=ask"], {"ask": "Why?", "answer": "So."}, ["Why?", ""]),
    ],
)
def test_a_prompt_without_a_reply_gets_an_empty_one(columns, record, texts):
    chat = RecordReader(columns, needs_reply=False).read(record)
    assert [message.content for message in chat.messages] == texts


def test_training_still_needs_the_reply_and_a_named_prompt_must_be_there():
    with pytest.raises(InputError, match="but needs"):
        RecordReader([]).read({"question": "Why?"})
    with pytest.raises(InputError, match="columns is 'prompt=ask'"):
        RecordReader(["prompt=ask"])
    with pytest.raises(InputError, match="no field 'ask'"):
        RecordReader(["prompt=ask"], needs_reply=False).read({"question": "Why?"})
