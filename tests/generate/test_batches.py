"""Many prompts at once: records, batches, sampling, exact match, and the chat on a terminal."""

import collections
import json
import os
import pty
import socket
import subprocess

import pandas as pd
import pytest
import torch
import transformers
import turnout as package
from chats import chat_of, make_chat_model, write_jsonl
from families import load_model, make_model
from support import command, refusal, turnout


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("batches") / "model", vocab_size=300)


def greedy_reply(model, prompt, tokens, **options):
    """transformers' tokens after a chat or a text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    if isinstance(prompt, list):
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    else:
        ids = tokenizer(prompt)["input_ids"]
    ends = [1, 3] if isinstance(prompt, list) else [1]
    made = load_model(model).generate(
        torch.tensor([ids]), max_new_tokens=tokens, do_sample=False, eos_token_id=ends, **options
    )
    return made[0, len(ids) :].tolist()


GREEDY = {"temperature": 0, "precision": "f32", "tokens": 6, "threads": 1}


def lines_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_records_of_every_form_get_the_replies_of_transformers(model, tmp_path):
    system = {"role": "system", "content": "Be brief."}
    cases = [
        ({"messages": chat_of("Why?", "So.", "And?", "left out")}, chat_of("Why?", "So.", "And?")),
        ({"messages": [system, *chat_of("日本語")]}, [system, *chat_of("日本語")]),
        ({"prompt": "Say it", "completion": "it", "train": False}, chat_of("Say it")),
        ({"question": "No answer?"}, chat_of("No answer?")),
        (
            {"instruction": "Add", "input": "1 2", "system": "Be brief."},
            [system, *chat_of("Add\n\n1 2")],
        ),
        ({"prompt": "Which?", "chosen": "this", "rejected": "that"}, chat_of("Which?")),
        ({"text": "The work"}, "The work"),
    ]
    file = write_jsonl(tmp_path / "prompts.jsonl", [record for record, _ in cases])
    lines = lines_of(turnout("generate", GREEDY | {"prompts": file, "batch": 3}, model))
    assert [line["ids"] for line in lines] == [greedy_reply(model, want, 6) for _, want in cases]
    assert [line.get("reference") for line in lines] == [
        "left out",
        None,
        "it",
        None,
        None,
        "this",
        None,
    ]
    piped = turnout("generate", GREEDY | {"prompts": "-"}, model, input=file.read_text())
    assert lines_of(piped) == lines


def test_a_text_file_has_a_prompt_on_each_line_and_system_makes_them_chats(model, tmp_path):
    file = tmp_path / "prompts.txt"
    file.write_bytes(b"\xef\xbb\xbfOne\r\n\r\n{Two}\r\n")
    lines = lines_of(turnout("generate", GREEDY | {"prompts": file, "system": "S"}, model))
    chats = [[{"role": "system", "content": "S"}, *chat_of(text)] for text in ("One", "{Two}")]
    assert [line["ids"] for line in lines] == [greedy_reply(model, chat, 6) for chat in chats]


def test_a_bad_prompt_is_refused_by_its_place_before_any_reply(model, tmp_path):
    file = write_jsonl(tmp_path / "p.jsonl", [{"prompt": "fine"}, {"prompt": "日" * 99}])
    assert "p.jsonl: line 2: it has 3" in refusal("generate", {"prompts": file}, model)
    assert "missing.jsonl" in refusal("generate", {"prompts": tmp_path / "missing.jsonl"}, model)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"quantize": "4bit"}),
        ("deepseek_v3", {}),
        ("gpt_oss", {}),
        ("qwen3_next", {}),
        ("deepseek_v3", {"device": "emulator", "quantize": "8bit"}),
    ],
    ids=str,
)
def test_a_reply_does_not_depend_on_its_batch(tmp_path, family, options):
    make_model(family, tmp_path, eos_token_id=list(range(0, 256, 6)))
    random = torch.Generator().manual_seed(0)
    lengths = (7, 1, 12) if "device" in options else (7, 1, 12, 2, 9, 1, 5, 15, 3)
    prompts = [torch.randint(200, (length,), generator=random) for length in lengths]

    def replies(prompts, **more):
        made = package.generate(
            tmp_path, prompts, tokens=7, temperature=1, top_k=0, on_message=len, **options, **more
        )
        return [reply.ids for reply in made]

    alone = replies(prompts, batch=1, threads=1)
    assert len({len(ids) for ids in alone}) > 1
    assert replies(prompts[::-1], batch=4, threads=2)[::-1] == alone


def test_a_prompt_of_several_chunks_slides_through_the_window(tmp_path):
    model = make_model("gpt_oss", tmp_path, max_position_embeddings=4096, sliding_window=5)
    ids = torch.randint(200, (3069,), generator=torch.Generator().manual_seed(0)).tolist()
    reply, _ = package.generate(tmp_path, [ids, ids[:9]], **GREEDY | {"tokens": 12})
    with torch.no_grad():
        logits = model(torch.tensor([ids + reply.ids]), use_cache=False).logits[0]
    assert logits[len(ids) - 1 : -1].argmax(-1).tolist() == reply.ids


@pytest.mark.parametrize(
    "own",
    [
        {"temperature": 0.1, "top_k": 0, "top_p": 0.6},
        {"temperature": 0.2, "top_k": 5, "top_p": 0.8, "repetition_penalty": 3.0},
        {"temperature": 0.1, "top_k": 0, "min_p": 0.2},
        {"temperature": 0.1, "top_k": 0},
    ],
    ids=str,
)
def test_samples_follow_transformers_under_the_models_own_settings(tmp_path, own):
    model = make_model("qwen3_moe", tmp_path)
    config = own | {"do_sample": True, "max_new_tokens": 1}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    prompt = [5, 6, 7]
    prompt[0] = int(model(torch.tensor([prompt])).logits[0, -1].argmax())
    scored = model.generate(
        torch.tensor([prompt]), **config, output_scores=True, return_dict_in_generate=True
    )
    want, draws = scored.scores[0][0].softmax(-1), 3000
    replies = package.generate(tmp_path, [prompt] * draws, precision="f32", batch=256, threads=1)
    counts = collections.Counter(token for reply in replies for token in reply.ids)
    got = torch.tensor([counts[token] / draws for token in range(len(want))])
    assert sum(counts.values()) == draws
    assert want.max() < 0.9
    assert not got[want == 0].any()
    # Five standard deviations of a binomial, and two draws for the rarest tokens.
    assert ((got - want).abs() <= 5 * (want * (1 - want) / draws).sqrt() + 2 / draws).all()


def test_exact_match_counts_the_replies_that_the_model_gives(model, tmp_path):
    answers = {"red": "warm", "blue": "cold", "grass": "green"}
    chats = [{"messages": chat_of(*pair)} for pair in answers.items()]
    learn = {"steps": 60, "batch": 1, "optimizer.lr": 0.01, "threads": 1, "out": tmp_path / "run"}
    turnout("train", {"model": model, "data": write_jsonl(tmp_path / "a.jsonl", chats)} | learn)
    others = [("red", "war"), ("blue", "cold too"), ("grass", "<think>hm</think> green ")]
    data = write_jsonl(tmp_path / "b.jsonl", chats + [{"messages": chat_of(*o)} for o in others])
    done = turnout(
        "eval", {"data": data, "threads": 1}, tmp_path / "run", "--exact_match", "--json"
    )
    assert json.loads(done.stdout).items() >= {"exact_match": 4 / 6, "replies": 6}.items()
    long = write_jsonl(
        tmp_path / "c.jsonl", [*chats, {"messages": chat_of("red", "warm", "blue " * 9, "no")}]
    )
    cut = turnout(
        "eval", {"data": long, "max_len": 40, "threads": 1}, tmp_path / "run", "--exact_match"
    )
    assert "(3 of 3)" in cut.stdout
    assert "leaves out 1 chat that max_len cuts" in cut.stderr


def test_a_chat_on_a_terminal_remembers_its_turns_until_it_is_cleared(model):
    ours, theirs = pty.openpty()
    os.write(ours, b"One\nTwo\\\nlines\n" + "日".encode() * 99 + b"\n/clear\nOne\n\x04")
    done = subprocess.run(
        command("generate", GREEDY | {"system": "S"}, model),
        stdin=theirs,
        capture_output=True,
        timeout=300,
        check=True,
    )
    os.close(ours)
    os.close(theirs)
    options = GREEDY | {"system": "S"}
    [first] = package.generate(model, "One", **options)
    [second] = package.generate(model, chat_of("One", first.text, "Two\nlines"), **options)
    assert done.stdout.decode() == f"{first.text}\n{second.text}\n{first.text}\n"
    assert b"there is room for 128" in done.stderr


def test_a_prompt_may_come_through_a_socket(model):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"Some text")
        ours.shutdown(socket.SHUT_WR)
        assert turnout("generate", GREEDY, model, stdin=theirs).stdout.startswith("Some text")


def test_python_takes_a_table_and_one_list_of_ids(model):
    table = pd.DataFrame({"prompt": ["a", "b"], "role": "x", "day": pd.Timestamp("2020-01-01")})
    want = package.generate(model, [chat_of("a"), chat_of("b")], **GREEDY)
    assert package.generate(model, table, **GREEDY) == want
    assert package.generate(model, [5, 6], top_k=-1, temperature=9) == package.generate(
        model, [[5, 6]], top_k=0, temperature=9
    )


def test_python_stops_at_an_exception_and_names_a_wrong_type(model):
    def fail(reply):
        raise KeyError(reply.ids)

    with pytest.raises(KeyError):
        package.generate(model, [[5], [6]], tokens=1, on_reply=fail)
    with pytest.raises(TypeError, match="top_p cannot be 'high'"):
        package.generate(model, [[5]], top_p="high")
    with pytest.raises(package.InputError, match="top_p must be from 0 to 1"):
        package.generate(model, [[5]], top_p=2)
