"""Random chats under real models' templates, beside transformers' apply_chat_template."""

import functools
import json
import random
import re
from datetime import date

import pytest
from chats import chat_of
from in_process import DATE, Prepared
from real_templates import TOOLS, files_for, random_chat
from turnout import InputError
from turnout._helper import chat, layouts, template
from turnout._helper.tokenizer import ModelTokenizer
from turnout._helper.tokenizer_files import load

WITH_CALLS = [
    *("deepseekv3", "deepseekv3_v2", "deepseekv3_v6", "deepseekv4_1_flash", "gemma4_v10"),
    *("glm4moe", "glm4_7", "gptoss", "gptoss_training", "llama3_1", "lfm2_2_5", "mistral_large_4"),
    *("nemotron_3_nano", "olmo3_instruct", "qwen2_5", "qwen3", "qwen3_5_nothink", "qwen3_coder"),
    *("qwen3_thinking_2507", "qwen3_training"),
]
WITHOUT_CALLS = [
    *("cohere2", "deepseek_r1_distill", "gemma", "gemma3", "llama3", "mistral", "mistral_v3"),
    *("olmo3_think", "phi3", "smollm2"),
]
WORD = re.compile(r"(?:system|offered|asked|result|thought|argument|reply)\d+x")
OWN = ("thought", "argument", "reply")
# What a prompt may hold, or lack, to switch reasoning on or off for the next reply.
PREFILL = re.compile(r"(</?think>|<\|channel>thought|<channel\|>|\s)*$")


@functools.cache
def tokenizers_for(name):
    files = files_for(name)
    return ModelTokenizer(files, "qwen3_moe", DATE), load(files, "qwen3_moe")


def as_read_by(name, message):
    """In the form that the model's documentation asks for."""
    message = json.loads(json.dumps(message))
    message["content"] = message["content"] or ""
    if name.startswith(("gptoss", "lfm2")) and "reasoning_content" in message:
        message["thinking"] = message.pop("reasoning_content")
    for call in message.get("tool_calls", []):
        given = call["function"]["arguments"]
        arguments = json.loads(given) if isinstance(given, str) else given
        is_text = name.startswith("deepseekv3")
        call["function"]["arguments"] = json.dumps(arguments) if is_text else arguments
    return message


def theirs(name, messages, **options):
    if name in ("gemma", "mistral_v3") and messages[0]["role"] == "system":
        system, user, *rest = messages
        messages = [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]
    return tokenizers_for(name)[1].apply_chat_template(
        [as_read_by(name, message) for message in messages],
        strftime_now=date.fromisoformat(DATE).strftime,
        tokenize=False,
        **options,
    )


def check(name, messages, tools=None, compares_prompts=True):
    prepared = Prepared(tokenizers_for(name)[0], {"messages": messages, "tools": tools})
    found = {}
    for text in prepared.shown:
        for span in re.finditer("⟦(.*?)⟧", text, re.DOTALL):
            words = frozenset(WORD.findall(span[1]))
            assert words not in found
            assert len(words) == len(WORD.findall(span[1]))
            assert re.search(r"[>\]]\n?$", span[1]), "it must end its turn"
            found[words] = re.sub("[⟦⟧]", "", text[: span.start()])
    replies = {
        frozenset(WORD.findall(json.dumps(message))): i
        for i, message in enumerate(messages)
        if message["role"] == "assistant"
    }
    assert found.keys() == replies.keys()
    options = {"tools": tools, "add_generation_prompt": True}
    if any("reasoning_content" in message for message in messages):
        options |= {"enable_thinking": True, "thinking": True}
    for words, i in replies.items() if compares_prompts else ():
        prompt = PREFILL.sub("", theirs(name, messages[:i], **options))
        assert PREFILL.sub("", found[words]) == prompt
    assert prepared.goes_on == [*(len(prepared.shown) - 1) * [True], False]
    return prepared


@pytest.mark.parametrize("name", WITH_CALLS + WITHOUT_CALLS)
def test_an_ordinary_chat_is_one_sample_of_transformers_text(name):
    for seed in range(4):
        messages = random_chat(random.Random(seed), seed + 1)
        [text] = check(name, messages).shown
        borrowed = "<|user|>" if name.startswith("glm") else ""
        assert re.sub("[⟦⟧]", "", text) == theirs(name, messages) + borrowed


@pytest.mark.parametrize("name", WITH_CALLS + WITHOUT_CALLS)
def test_a_layout_gives_what_a_search_does(name, monkeypatch):
    draw = random.Random(0)
    texts = ["a", "b c\n", " d", "</s>e", "/nothink", "<tool_response>f</tool_response>", "1"]
    records = [chat_of("q", *draw.choices(texts, k=draw.randrange(1, 5))) for _ in range(20)]
    quick = Prepared(tokenizers_for(name)[0], *records).stored
    monkeypatch.setattr(layouts, "_MOST_LAYOUTS", 0)
    assert Prepared(tokenizers_for(name)[0], *records).stored == quick


@pytest.mark.parametrize("name", WITH_CALLS + WITHOUT_CALLS)
def test_each_reasoning_is_trained_once_after_its_own_prompt(name):
    # These know nothing of reasoning, so transformers would leave it out of later prompts.
    is_inline = "think" not in files_for(name)["chat_template.jinja"] or name == "olmo3_think"
    for seed in range(4):
        messages = random_chat(random.Random(seed), seed + 1, reasons=True)
        prepared = check(name, messages, compares_prompts=not is_inline)
        assert not is_inline or len(prepared.shown) == 1


@pytest.mark.parametrize("name", WITH_CALLS)
def test_each_call_is_trained_once_and_no_result(name):
    tools = None if name.startswith("deepseekv3") else TOOLS
    without = (
        "llama3_1",
        "deepseekv3",
        "deepseekv3_v2",
        "qwen2_5",
        "qwen3_coder",
        "olmo3_instruct",
    )
    for seed in range(8):
        reasons = name not in without and seed % 2 == 1
        check(name, random_chat(random.Random(seed), 3, reasons, calls=True), tools)


@pytest.mark.parametrize(
    ("name", "options", "tools", "words"),
    [
        ("deepseekv3", {}, TOOLS, "leaves out 'tools'"),
        ("llama3", {"calls": True}, None, "leaves out the tool calls"),
        ("llama3_1", {"calls": True, "reasons": True}, None, "leaves out the reasoning"),
        ("gemma4", {"reasons": True}, None, "leaves out the reasoning"),
        ("deepseek_r1_distill", {"calls": True}, None, "no end of turn"),
        ("mistral", {"calls": True}, None, "must alternate"),
    ],
)
def test_what_a_template_cannot_write_is_refused(name, options, tools, words):
    with pytest.raises(InputError, match=f"a.jsonl, line 1: .*{words}"):
        check(name, random_chat(random.Random(1), 4, **options), tools)


def test_a_second_call_that_the_template_drops_is_refused():
    call = {"function": {"name": "tide", "arguments": {}}}
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": [call, call]}]
    with pytest.raises(InputError, match="give each call a message of its own"):
        Prepared(tokenizers_for("gptoss")[0], {"messages": messages})


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "deepseekv3", "glm4moe", "mistral_large_4"])
def test_reasoning_is_the_same_under_any_key(name):
    thought = {"type": "thinking", "thinking": "why"}
    replies = [
        *({key: "why", "content": "so"} for key in ("reasoning_content", "reasoning", "thinking")),
        {"content": "<think>\nwhy\n</think>\n\nso"},
        {"content": [thought, {"type": "text", "text": "so"}]},
    ]
    asked = {"role": "user", "content": "q"}
    records = [[asked, {"role": "assistant", **reply}] for reply in replies]
    [trained] = set(Prepared(tokenizers_for(name)[0], *records).trained)
    assert re.search(r"why\W.*so", trained, re.DOTALL)


@pytest.mark.parametrize("name", WITH_CALLS + WITHOUT_CALLS)
def test_a_reply_may_start_with_empty_reasoning(name):
    empty = "<think>\n\n</think>\n\n"
    messages = chat_of("asked1x", f"{empty}reply2x", "asked3x", f"{empty}reply4x")
    prepared = check(name, messages, compares_prompts=False)
    assert re.sub("[⟦⟧]", "", prepared.shown[-1]).startswith(theirs(name, messages))


@pytest.mark.parametrize("name", ["gptoss", "qwen3_coder"])
def test_a_tools_schema_is_written_in_any_form(name):
    function = dict(TOOLS[0]["function"])
    schema = function.pop("parameters")
    forms = [{"parameters": schema}, {"parameters": json.dumps(schema)}, {"input_schema": schema}]
    records = [{"messages": chat_of("q", "a"), "tools": [function | form]} for form in forms]
    [text] = set(Prepared(tokenizers_for(name)[0], *records).shown)
    assert "harbour" in text


def test_a_template_may_look_at_how_a_message_starts():
    """To Qwen3 this user's message is a tool's result, so the reasoning before it stays."""
    messages = [
        {"role": "user", "content": "asked1x"},
        {"role": "assistant", "reasoning_content": "thought2x", "content": "reply3x"},
        {"role": "user", "content": "<tool_response>\nit is result4x\n</tool_response>"},
        {"role": "assistant", "reasoning_content": "then thought5x", "content": "so reply6x"},
    ]
    assert len(check("qwen3", messages).shown) == 1


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_thinking_2507", "glm4moe", "gptoss", "gemma4_v10", "llama3_1"]
)
def test_a_long_chat_gets_what_rendering_every_prompt_gives(name, monkeypatch):
    draw = random.Random(0)
    messages = random_chat(draw, 20, calls=True)
    if name != "llama3_1":
        messages[9 + next(i for i, m in enumerate(messages[9:]) if "tool_calls" in m)][
            "thinking"
        ] = "t"
    quick = Prepared(tokenizers_for(name)[0], messages).stored
    monkeypatch.setattr(chat, "_RENDERED_REPLIES", 999)
    assert Prepared(tokenizers_for(name)[0], messages).stored == quick


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("qwen3", True),
        ("llama3_1", True),
        ("glm4moe", True),
        ("deepseekv3_v6", True),
        ("mistral", False),
    ],
)
def test_a_long_chat_is_rendered_no_more_often_than_a_short_one(name, calls, monkeypatch):
    renders, render = [], template.render_jinja_template
    monkeypatch.setattr(
        template, "render_jinja_template", lambda *a, **k: renders.append(1) or render(*a, **k)
    )
    messages = random_chat(random.Random(0), 150, calls=calls)
    check(name, messages, compares_prompts=False)
    assert len(renders) < 90
