"""What `turnout generate` takes from its input and from the model's own files."""

import json

import pytest
from chats import make_chat_model
from support import change_json, refusal, train, turnout


@pytest.fixture
def model(tmp_path):
    return make_chat_model(tmp_path / "model")


def ids_made(model, **settings):
    done = turnout("generate", {"prompt_ids": "5,6,7"} | settings, model)
    return done.stdout.split()[3:], done.stderr


def test_a_prompt_may_be_piped_in(settings):
    train(settings)
    arguments = ("generate", {"tokens": 9}, settings["out"])
    piped = turnout(*arguments, input="Some text\n").stdout
    assert piped == turnout(*arguments, "--prompt=Some text", input="ignored").stdout
    assert piped.startswith("Some text")


def test_a_model_that_does_not_sample_is_greedy_unless_told(model):
    sampled, greedy = ids_made(model, tokens=20), ids_made(model, tokens=20, temperature=0)
    assert sampled != greedy
    (model / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    assert ids_made(model, tokens=20) == greedy
    assert ids_made(model, tokens=20, temperature=0.8) == sampled


def test_both_ends_of_a_fraction_can_be_given(model):
    uncut, greedy = ids_made(model, tokens=20), ids_made(model, tokens=20, temperature=0)
    (model / "generation_config.json").write_text(json.dumps({"top_p": 0}))
    assert ids_made(model, tokens=20) == greedy != uncut
    assert ids_made(model, tokens=20, top_p=1) == uncut
    assert ids_made(model, tokens=20, top_p=1, min_p=1) == greedy
    assert "top_p must be from 0 to 1" in refusal("generate", {"top_p": 1.5}, model)


def test_a_model_with_a_tokenizer_stops_when_its_window_is_full(model):
    made, said = ids_made(model, tokens=500)
    assert len(made) == 128 - 3 + 1
    assert "max_position_embeddings, 128" in said


def test_an_escape_in_a_path_stays_text(tmp_path, settings):
    out = tmp_path / "a\x1b[31m\x9bb"
    said = [
        turnout("train", settings | {"out": out}),
        turnout("eval", {"data": settings["data"]}, out),
        turnout("export", {}, out),
        turnout("report", {}, out),
        turnout("export", {}, out, status=2),
    ]
    assert all("a?[31m?b" in done.stdout + done.stderr for done in said)
    assert not {"\x1b", "\x9b"} & set("".join(done.stdout + done.stderr for done in said))


def test_thinking_reaches_the_template_and_needs_a_chat(model):
    switch = "{% if enable_thinking is not defined or enable_thinking %}Let me think{% endif %}"
    template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}" + switch + "{% endif %}"
    change_json(model / "tokenizer_config.json", chat_template=template)
    given = {"prompt": "q", "tokens": 8, "temperature": 0}
    default, on, off = (
        turnout("generate", given | more, model, "--chat").stdout
        for more in ({}, {"thinking": "true"}, {"thinking": "false"})
    )
    assert default == on != off
    assert "set chat too" in refusal("generate", given | {"thinking": "false"}, model)
