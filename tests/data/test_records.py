"""What a record's fields and marks mean for the tokens."""

import json

import pytest
from chats import chat_of
from in_process import CHATML, Prepared, opened
from turnout import InputError

PAIR = {"prompt": "q", "completion": "a"}
CHAT = {"messages": chat_of("q", "a")}
END = "<|im_end|>"


@pytest.fixture(scope="module")
def tokenizer():
    return opened()


def as_chat(*messages):
    """`messages` are a role and a text each. A text in ⟦ is trained."""
    return "".join(
        f"<|im_start|>{role}\n{text}{END}{'⟧' if '⟦' in text else ''}\n"
        for role, text in zip(messages[::2], messages[1::2], strict=True)
    )


@pytest.mark.parametrize(
    ("name", "no", "yes"),
    [
        ("label", False, True),
        ("label", "False", "true"),
        ("weight", 0, 1.0),
        ("masked", True, False),
        *((name, False, True) for name in ("train", "training", "train_on_turn", "loss", "chosen")),
        ("kto_tag", False, True),
        ("loss_mask", "0", 1),
    ],
)
def test_a_mark_is_obeyed_on_a_record_a_message_and_a_part(tokenizer, name, no, yes):
    prepared = Prepared(tokenizer, PAIR | {name: no}, PAIR | {"completion": "b", name: yes})
    assert prepared.trained == [f"b{END}"]
    assert prepared.note["warnings"] == [f"left out 1 of 2 records, as their '{name}' asks: line 1"]
    messages = chat_of("q", "a", "q", "b", "q", [{"type": "text", "text": "c", name: no}])
    messages[1][name], messages[3][name] = no, yes
    prepared = Prepared(tokenizer, messages)
    assert prepared.trained == [f"b{END}"]
    assert "unused" not in prepared.note


def marked(index, **fields):
    messages = chat_of("q", "a")
    messages[index] |= fields
    return {"messages": messages}


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (PAIR | {"label": 0}, "'label' of the record is 0"),
        (PAIR | {"weight": 0.5}, "'weight' of the record is 0.5"),
        (CHAT | {"loss_mask": [0, 1]}, "'loss_mask' of the record"),
        (CHAT | {"train_on_inputs": True}, "'train_on_inputs' of the record"),
        (CHAT | {"mask": "Assistant"}, "'mask' of the record"),
        (marked(1, mask=True), "'mask' of message 2"),
        (marked(1, train_detail=[{"begin_offset": 0}]), "'train_detail' of message 2"),
        (marked(0, train=True), "'train' asks to train message 1"),
        (marked(1, content=[{"text": "a"}, {"text": "b", "train": False}]), "only some parts"),
        (marked(1, reasoning="a", thinking="b"), "two different texts of reasoning"),
        (marked(0, context="more"), "does not read 'context' of message 1"),
        (CHAT | {"documents": [{"text": "d"}]}, "leaves out 'documents'"),
        (CHAT | {"chat_template_kwargs": {"persona": "p"}}, "does not read 'persona'"),
        (CHAT | {"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(tokenizer, record, words):
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{words}"):
        Prepared(tokenizer, PAIR, record)


@pytest.mark.parametrize(
    ("record", "words", "want"),
    [
        (CHAT | {"context": "more"}, "'context' beside 'messages'", f"a{END}"),
        (PAIR | {"choices": {"A": "a"}}, "'choices' beside", f"a{END}"),
        ({"question": "q", "query": "SELECT", "answer": "a"}, "'query' beside", f"a{END}"),
        ({"text": "a", "instruction": "more"}, "'instruction' beside 'text'", "<s>a</s>"),
    ],
)
def test_the_columns_that_a_refusal_advises_work(tokenizer, record, words, want):
    with pytest.raises(InputError, match=words) as refusal:
        Prepared(tokenizer, record)
    columns = str(refusal.value).partition("--columns ")[2].split(",")
    assert Prepared(tokenizer, record, columns=columns).trained == [want]


@pytest.mark.parametrize(
    ("record", "want"),
    [
        (
            {
                "instruction": "q",
                "input": "i",
                "output": "a",
                "history": [["x", "y"]],
                "system": "s",
            },
            ("system", "s", "user", "x", "assistant", "y", "user", "q\n\ni", "assistant", "⟦a"),
        ),
        ({"question": "q", "context": "c", "answer": "a"}, ("user", "q\n\nc", "assistant", "⟦a")),
        (
            {"system_prompt": "s", "input": "i", **PAIR},
            ("system", "s", "user", "q\n\ni", "assistant", "⟦a"),
        ),
        (PAIR | {"reasoning": "r"}, ("user", "q", "assistant", "⟦<think>\nr\n</think>\n\na")),
        (CHAT | {"prompt": "q", "label": "maths"}, ("user", "q", "assistant", "⟦a")),
        (PAIR | {"prompt": json.dumps(chat_of("q"))}, ("user", "q", "assistant", "⟦a")),
        (PAIR | {"choices": ["x", "y"]}, ("user", "q\n\nx\ny", "assistant", "⟦a")),
        (
            {"instruction": "q", "input": "i", "output": "a", "prompt": "Task: q. In: i. Out: a"},
            ("user", "q\n\ni", "assistant", "⟦a"),
        ),
        (PAIR | {"input": float("nan")}, ("user", "q", "assistant", "⟦a")),
        (PAIR | {"reasoning": "off", "thinking": True}, ("user", "q", "assistant", "⟦a")),
        (CHAT | {"chat_template_kwargs": {"persona": ""}}, ("user", "q", "assistant", "⟦a")),
        (
            [{"role": "tool", "content": [{"t": 1}]}, *chat_of("q", "a")],
            ("tool", '[{"t": 1}]', "user", "q", "assistant", "⟦a"),
        ),
        (marked(0, weight=1), ("user", "q", "assistant", "⟦a")),
    ],
)
def test_every_text_of_a_prompt_is_in_it(tokenizer, record, want):
    assert Prepared(tokenizer, record).shown == [as_chat(*want)]


def test_named_columns_take_a_context_but_no_other_version_of_the_prompt(tokenizer):
    record = {"input": "q", "input_fr": "f", "output_fr": "a", "context": "c"}
    prepared = Prepared(tokenizer, record, columns=["prompt=input_fr", "completion=output_fr"])
    assert prepared.shown == [as_chat("user", "f\n\nc", "assistant", "⟦a")]
    assert (prepared.note["unused"], prepared.note["appended"]) == ("'input'", "'context'")


def test_documents_and_variables_reach_a_template_that_reads_them():
    tokenizer = opened(
        "{{ persona }}{% for d in documents or [] %}[{{ d.text }}]{% endfor %}" + CHATML
    )
    record = CHAT | {"documents": ["d", {"text": "e"}], "chat_template_kwargs": {"persona": "p"}}
    assert Prepared(tokenizer, record).shown == [
        "p[d][e]" + as_chat("user", "q", "assistant", "⟦a")
    ]


def test_a_system_message_opens_the_prompt_if_the_template_has_no_such_role():
    tokenizer = opened(CHATML.replace("in messages", "in messages if m.role != 'system'"))
    assert Prepared(tokenizer, PAIR | {"system": "s"}).shown == [
        as_chat("user", "s\n\nq", "assistant", "⟦a")
    ]


def test_without_a_template_a_prompt_does_not_run_into_its_completion():
    pairs = [("Name a colour", "Red"), ("Colour:", " red"), ("1+1=", "2"), ("<s>a\n", "b</s>")]
    records = [{"instruction": prompt, "output": reply} for prompt, reply in pairs]
    assert Prepared(opened(None), *records).shown == [
        "<s>Name a colour\n⟦Red</s>⟧",
        "<s>Colour:⟦ red</s>⟧",
        "<s>1+1=⟦2</s>⟧",
        "<s>a\n⟦b</s>⟧",
    ]


def test_a_text_has_one_start_and_one_end(tokenizer):
    texts = ["Ask", "<s>Ask</s>", "<s>Ask", "Ask</s>\n"]
    prepared = Prepared(tokenizer, *({"text": text, "label": 0, "labels": [1]} for text in texts))
    assert prepared.trained == 4 * ["<s>Ask</s>"]
