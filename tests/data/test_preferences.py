"""The forms of preference pairs, and which of their tokens are scored."""

import json
from array import array

import pytest
from chats import chat_of
from in_process import Prepared, opened
from turnout import InputError
from turnout._helper.preferences import align_replies
from turnout._helper.prepared_file import UNTRAINED

REPLIES = {"chosen": "a", "rejected": "b"}
LISTS = {side: chat_of("", text)[1:] for side, text in REPLIES.items()}
WHOLE = {side: chat_of("q", text) for side, text in REPLIES.items()}
SHAREGPT = {"conversations": [{"from": "human", "value": "q"}]} | {
    side: {"from": "gpt", "value": text} for side, text in REPLIES.items()
}


@pytest.fixture(scope="module")
def tokenizer():
    return opened()


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def shown_after(history):
    return [f"{history}<|im_start|>assistant\n⟦{reply}<|im_end|>\n⟧" for reply in "ab"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q"} | REPLIES,
        {"question": "q", "system": ""} | REPLIES,
        {"instruction": "q", "input": ""} | REPLIES,
        {"prompt": chat_of("q")} | LISTS,
        {"prompt": "q"} | LISTS,
        WHOLE,
        WHOLE | {"prompt": "q", "messages": WHOLE["chosen"], "score_chosen": 8.5},
        WHOLE | {"prompt": chat_of("q")},
        SHAREGPT,
        {"messages": WHOLE["chosen"]} | REPLIES,
        {"prompt": WHOLE["chosen"]} | LISTS,
        {name: json.dumps(value) for name, value in SHAREGPT.items()},
    ],
)
def test_each_form_gives_the_same_pair(tokenizer, record):
    prepared = Prepared(tokenizer, record)
    assert prepared.shown == shown_after(turn("user", "q"))
    assert prepared.version == 3


def test_both_replies_follow_the_whole_history_and_only_they_are_scored(tokenizer):
    history = (
        turn("system", "s") + turn("user", "p") + turn("assistant", "r") + turn("user", "q\n\nx")
    )
    alpaca = {"instruction": "q", "input": "x", "system": "s", "history": [["p", "r"]]} | REPLIES
    whole = {side: chat_of("p", "r", "q\n\nx", text) for side, text in REPLIES.items()}
    assert Prepared(tokenizer, alpaca, whole | {"system": "s"}).shown == 2 * shown_after(history)


def test_odd_pairs_keep_their_form(tokenizer):
    assert Prepared(tokenizer, {"prompt": ""} | REPLIES).shown == shown_after(turn("user", ""))
    numbers = {"question": "q", "chosen": "1", "rejected": "2", "answer": "1"}
    assert Prepared(tokenizer, numbers).version == 3
    flagged = {"prompt": "q", "in_gsm8k_train": False} | REPLIES
    columns = ["prompt=prompt", "chosen=chosen", "rejected=rejected"]
    assert Prepared(tokenizer, flagged, columns=columns).shown == shown_after(turn("user", "q"))
    with pytest.raises(InputError, match="the prompt ends in a reply"):
        Prepared(tokenizer, {"messages": chat_of("q", "other")} | REPLIES)


def test_columns_name_a_pair_or_only_its_chosen_reply(tokenizer):
    named = Prepared(
        tokenizer, {"x": "q", "y": "a", "z": "b"}, columns=["prompt=x", "chosen=y", "rejected=z"]
    )
    assert named.shown == shown_after(turn("user", "q"))
    chosen = Prepared(tokenizer, WHOLE, columns=["messages=chosen"])
    assert (chosen.trained, chosen.version) == (["a<|im_end|>"], 1)


def test_whole_texts_take_no_template_and_part_where_they_differ(tokenizer):
    prepared = Prepared(
        tokenizer,
        {"chosen": "It is blue", "rejected": "It is red</s>"},
        {"chosen": "12", "rejected": "123"},
    )
    want = ["<s>It is⟦ blue</s>⟧", "<s>It is⟦ red</s>⟧", "<s>1⟦2</s>⟧", "<s>1⟦23</s>⟧"]
    assert prepared.shown == want


def test_replies_that_look_like_marks_or_json_stay_text():
    records = [{"prompt": "q=", "chosen": a, "rejected": "0"} for a in ("1", '{"role": 1}')]
    trained = Prepared(opened(None), *records).trained
    assert trained == ["1</s>", "0</s>", '{"role": 1}</s>', "0</s>"]


def test_a_token_that_takes_in_the_prompts_last_moves_both_starts():
    chosen, rejected = array("I", [UNTRAINED, 7]), array("I", [UNTRAINED, 5 | UNTRAINED, 6])
    align_replies(chosen, rejected)
    assert (chosen.tolist(), rejected.tolist()) == ([UNTRAINED, 7], [UNTRAINED, 5, 6])


def test_a_pair_with_an_empty_reply_is_left_out_whole_and_equal_replies_are_named(tokenizer):
    records = ({"prompt": "q", "chosen": "a", "rejected": each} for each in ("", "a", " ", "b"))
    prepared = Prepared(tokenizer, *records)
    assert [text[0] for text in prepared.trained] == list("aaab")
    assert prepared.note["warnings"] == [
        "left out 2 of 4 records, for having no reply to train on: line 1, line 3",
        "chosen and rejected are the same in 1 of 4 records: line 2",
    ]


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ([WHOLE, {"messages": chat_of("q", "a")}], "line 2: preference pairs and other records"),
        ([{"text": "a"}, WHOLE], "preference pairs and other records"),
        ([WHOLE | {"rejected": chat_of("p", "b")}], "part at message 1"),
        ([WHOLE | {"rejected": "b", "prompt": "q"}], "only one of chosen and rejected"),
        ([WHOLE | {"prompt": "another"}], "it has 'prompt' beside"),
        ([{"prompt": "q", "reasoning": "a judge's"} | REPLIES], "it has 'reasoning' beside"),
        ([LISTS], "have no prompt"),
        ([{"task": "q"} | REPLIES], "--columns prompt=NAME,chosen=chosen"),
    ],
)
def test_a_doubtful_pair_is_refused(tokenizer, records, words):
    with pytest.raises(InputError, match=words):
        Prepared(tokenizer, *records)
