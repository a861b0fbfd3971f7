"""What chat templates and tokenizers do to a chat, beyond the usual."""

import json

import pytest
import tokenizers
import transformers
from chats import CHATML, chat_of, make_chat_model, prepared, trained_parts, write_jsonl
from families import make_model
from support import ROOT, refusal, train, turnout

CALL = {"name": "look", "arguments": {"at": 1}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]}
WRITES_CALL = "{% set f = m.tool_calls[0].function %}{{ f.name }}{{ f.arguments | tojson }}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("model"))


def template_file(folder, text):
    (folder / "t.jinja").write_text(text)
    return folder / "t.jinja"


def chats_file(folder, *chats):
    return write_jsonl(folder / "a.jsonl", [{"messages": chat} for chat in chats])


@pytest.mark.parametrize(
    "body",
    [
        "{% if m.content is none %}" + WRITES_CALL + "{% else %}{{ m.content }}{% endif %}",
        "{{ m.content + '' }}{% if m.tool_calls %}" + WRITES_CALL + "{% endif %}",
    ],
    ids=["needs null", "needs text"],
)
def test_tool_calls_are_trained(tmp_path, model, body):
    template = template_file(tmp_path, CHATML.replace("{{ m.content }}", body))
    shared = {"from": "function_call", "value": json.dumps(CALL)}
    data = chats_file(tmp_path, [*chat_of("q"), CALLING], [*chat_of("q"), shared])
    assert trained_parts(model, data, chat_template=template) == 2 * ['look{"at": 1}<|end|>']


@pytest.mark.lengthy
def test_what_a_template_drops_is_never_passed_over(tmp_path, model):
    data = chats_file(tmp_path, [*chat_of("q"), CALLING])
    assert "leaves out the tool calls of message 2" in refusal(
        "prepare", {"model": model, "data": data}
    )
    template = template_file(
        tmp_path, CHATML.replace("in messages", "in messages if m.role < 'd' or m.role > 't'")
    )
    chat = [{"role": "system", "content": "s", "mood": "calm"}, *chat_of("q", "a")]
    data = chats_file(tmp_path, chat_of("q", "a"), [*chat_of("q", "a"), *chat])
    assert "line 2: the chat template leaves out message 3, which is the system's" in refusal(
        "prepare", {"model": model, "data": data, "chat_template": template}
    )
    _, said = prepared(model, tmp_path / "out", chats_file(tmp_path, chat), chat_template=template)
    assert "not used: 'mood'" in said
    assert "transformers" not in said
    again = refusal("prepare", {"model": model, "data": tmp_path / "out/a.jsonl.tokens"})
    assert "prepared with another chat template" in again


def test_the_turn_ends_under_a_template_that_needs_a_system_message(tmp_path, model):
    demand = "{% if messages[0].role != 'system' %}{{ raise_exception('no') }}{% endif %}"
    data = chats_file(tmp_path, [{"role": "system", "content": "s"}, *chat_of("q", "a")])
    template = template_file(tmp_path, demand + CHATML)
    assert trained_parts(model, data, chat_template=template) == ["a<|end|>"]


def test_a_reply_stops_at_the_end_of_its_turn(tmp_path, model):
    data = chats_file(tmp_path, *40 * [chat_of("q", "a")])
    train({"model": model, "data": data, "out": tmp_path / "r", "steps": 40, "optimizer.lr": 0.02})
    done = turnout("generate", {"prompt": "q", "temperature": 0}, tmp_path / "r", "--chat")
    assert done.stdout.strip() == "a"
    saved = tmp_path / "r/model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    prompt = tokenizer.apply_chat_template(
        chat_of("q"), add_generation_prompt=True, return_tensors="pt"
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        saved, experts_implementation="eager"
    )
    assert tokenizer.decode(theirs.generate(**prompt, max_new_tokens=9)[0]).endswith("\na<|end|>")


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"legacy": False}),
        ("llama", {"legacy": True}),
        ("llama", {"add_prefix_space": False}),
        ("mixtral", {"legacy": False}),
    ],
)
def test_sentencepiece_chats_get_transformers_tokens(tmp_path, family, config):
    model = tmp_path / "model"
    make_model(family, model)
    tokenizer = tokenizers.SentencePieceBPETokenizer()
    tokenizer.train(
        [str(ROOT / "LICENSE")], 200, show_progress=False, special_tokens=["<unk>", "<s>", "</s>"]
    )
    definition = json.loads(tokenizer.to_str())
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [{"type": "Prepend", "prepend": "▁"}, spaces]
    definition |= {"pre_tokenizer": None, "normalizer": {"type": "Sequence", "normalizers": steps}}
    (model / "tokenizer.json").write_text(json.dumps(definition))
    config |= {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "additional_special_tokens": ["<call>"],
        "chat_template": "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}",
    }
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    chat = chat_of("the work", "a<call>", "any other", "You may")
    [[(ids, _)]], _ = prepared(model, tmp_path / "out", chats_file(tmp_path, chat))
    theirs = transformers.AutoTokenizer.from_pretrained(model)
    assert ids == theirs.apply_chat_template(chat)["input_ids"]
