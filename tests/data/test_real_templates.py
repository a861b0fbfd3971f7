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
from turnout._helper import _Requests, chat, layouts, template
from turnout._helper.prompts import PromptEncoder, split_reply
from turnout._helper.tokenizer import ModelTokenizer
from turnout._helper.tokenizer_files import load

WITH_CALLS = [
    *("deepseekv3", "deepseekv3_v2", "deepseekv3_v6", "deepseekv4_1_flash", "gemma4_v10"),
    *("glm4moe", "glm4_7", "gptoss", "gptoss_training", "llama3_1", "lfm2_2_5", "mistral_large_4"),
    *("nemotron_3_nano", "olmo3_instruct", "qwen2_5", "qwen3", "qwen3_5_nothink", "qwen3_coder"),
    *("qwen3_thinking_2507", "qwen3_training", "qwen3_5_think", "qwen3_vl"),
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
        *earlier, text = check(name, messages).shown
        assert len(earlier) == (seed if name.startswith("gptoss") else 0)
        want = theirs(name, messages) + ("<|user|>" if name.startswith("glm") else "")
        if name == "gemma4_v10":
            reply = messages[-1]["content"]
            want = theirs(name, messages[:-1], add_generation_prompt=True) + f"{reply}<turn|>\n"
        assert re.sub("[⟦⟧]", "", text) == want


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
        "qwen3_vl",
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


@pytest.mark.parametrize(
    ("name", "after_reply", "after_call"),
    [
        ("gptoss", "<|return|>", "<|call|>"),
        ("gptoss_training", "<|return|>", "<|call|>"),
        ("gemma4_v10", "<turn|>", "<|tool_response>"),
        ("glm4moe", "<|user|>", "<|observation|>"),
        ("glm4_7", "<|user|>", "<|observation|>"),
        ("qwen3_5_think", "<|im_end|>", "<|im_end|>"),
        ("nemotron_3_nano", "<|im_end|>", "<|im_end|>"),
    ],
)
def test_each_reply_ends_in_a_token_that_stops_generation(name, after_reply, after_call):
    requests = _Requests(print)
    requests.tokenizer, reference = tokenizers_for(name)
    ends = reference.convert_tokens_to_ids([after_reply, after_call])
    assert set(requests.end_tokens(True)) == {*ends, reference.eos_token_id}
    prepared = Prepared(requests.tokenizer, random_chat(random.Random(0), 4, calls=True))
    for text in prepared.trained:
        assert text.endswith(after_call if "argument" in text else after_reply)
    turn = prepared.note["end_of_turn"]
    assert [turn, prepared.note.get("end_of_call", turn)] == ends


def test_a_record_of_multilingual_thinking_is_trained_as_transformers_writes_it():
    messages = [
        {"role": "system", "content": "reasoning language: French", "thinking": None},
        {"role": "user", "content": "Why?", "thinking": None},
        {"role": "assistant", "content": "So.", "thinking": "Voyons."},
    ]
    copies = {"developer": "", "user": "Why?", "analysis": "Voyons.", "final": "So."}
    [text] = Prepared(tokenizers_for("gptoss")[0], copies | {"messages": messages}).shown
    prompt = theirs("gptoss", messages[:2], add_generation_prompt=True)
    assert text == f"{prompt}⟦{theirs('gptoss', messages).removeprefix(prompt)}⟧"
    assert f"Current date: {DATE}" in prompt


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("gemma4_v5", "<|channel>thought\nwhy\n<channel|>so"),
        ("gemma4_v10", "<|channel>thought\nwhy<channel|>so"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>why<|end|><|start|>assistant<|channel|>final<|message|>so",
        ),
    ],
)
def test_reasoning_may_be_in_the_models_own_tokens(name, content):
    apart = [*chat_of("q"), {"role": "assistant", "reasoning": "why", "content": "so"}]
    inline, want = Prepared(tokenizers_for(name)[0], chat_of("q", content), apart).stored
    assert inline == want


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
@pytest.mark.parametrize("result", [{"high": "6:10", "low": 1}, [{"a": None}, 2], [1, 2], {}, "{}"])
def test_a_result_is_encoded_as_often_as_in_transformers(name, result):
    call = {"type": "function", "function": {"name": "tide", "arguments": {"at": 1}}}
    messages = [
        *chat_of("q"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": "a"},
    ]
    tokenizer, reference = tokenizers_for(name)
    today = date.fromisoformat(DATE).strftime
    want = reference.apply_chat_template(messages, strftime_now=today)["input_ids"]
    assert Prepared(tokenizer, messages).ids == [want]


@pytest.mark.parametrize(
    ("results", "order"), [([{}, {}], "fg"), ([{"name": "g"}, {"name": "f"}], "gf")]
)
def test_a_result_without_an_id_answers_its_own_call(results, order):
    messages = [
        *chat_of("q"),
        {"role": "assistant", "tool_calls": [{"name": "f"}, {"name": "g"}]},
        *({"role": "tool", "content": "r", **fields} for fields in results),
        {"role": "assistant", "content": "a"},
    ]
    text = Prepared(tokenizers_for("gemma4_v10")[0], messages).shown[-1]
    assert re.findall(r"response:(\w)", text) == [*order]


def test_a_call_follows_the_empty_thought_of_its_prompt():
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}
    later = [{"role": "tool", "content": "r"}, {"role": "assistant", "content": "a"}]
    first, _ = Prepared(tokenizers_for("gemma4_v10")[0], [*chat_of("q"), call, *later]).shown
    prompt = theirs("gemma4_v10", chat_of("q"), add_generation_prompt=True)
    assert first == f"{prompt}⟦<|tool_call>call:f{{}}<tool_call|><|tool_response>⟧"


def test_results_within_a_reply_are_refused():
    results = [{"name": "f", "response": {"high": 6}}]
    reply = {"role": "assistant", "tool_calls": [{"name": "f"}], "tool_responses": results}
    with pytest.raises(InputError, match="'tool_responses' would be trained"):
        Prepared(tokenizers_for("gemma4_v10")[0], [*chat_of("q"), reply])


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
    if name.startswith(("gptoss", "gemma4", "mistral_large")):  # They have other tokens for it.
        assert prepared.shown == check(name, chat_of(*WORD.findall(str(messages)))).shown
    else:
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


@pytest.mark.parametrize(
    ("name", "thinks_by_default"),
    [
        *((name, True) for name in ("qwen3_5_think", "nemotron_3_nano", "glm4_7")),
        *((name, False) for name in ("qwen3", "qwen3_5_nothink", "glm4moe", "gemma4_v10")),
    ],
)
def test_generate_has_the_prompt_of_replies_with_and_without_reasoning(name, thinks_by_default):
    tokenizer = ModelTokenizer(files_for(name), "qwen3_moe", DATE)
    question, reply = chat_of("q", "a")
    for message, thinking in [
        (reply, False if thinks_by_default else None),
        (reply | {"reasoning_content": "r"}, True),
    ]:
        prepared = Prepared(tokenizer, [question, message])
        [encoded] = PromptEncoder(tokenizer, True, "", thinking, []).of_json(['"q"'])
        prompt = encoded["ids"]
        assert prepared.ids[0][: len(prompt)] == prompt
        warns = any("--thinking=false" in warning for warning in prepared.note["warnings"])
        assert warns == (thinking is False)


@pytest.mark.parametrize("name", ["gptoss", "qwen3"])
def test_a_generated_reply_is_split_as_its_record_was(name):
    tokenizer = ModelTokenizer(files_for(name), "qwen3_moe", DATE)
    question, reply = chat_of("q", "the answer")
    for reasoning in ("", "why"):
        prepared = Prepared(tokenizer, [question, reply | {"reasoning_content": reasoning}])
        text = prepared.trained[0].removesuffix(tokenizer.dialect().end_of_turn)
        assert split_reply(text, tokenizer) == (reasoning, "the answer")
    assert split_reply(text[: text.index("why") + 2], tokenizer) == ("wh", "")
