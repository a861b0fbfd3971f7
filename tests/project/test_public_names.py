"""All that users' programs may rely on. docs/dev/contributing.md has the promise."""

import dataclasses
import importlib
import inspect
import json
import re
import subprocess
import typing

from chats import write_jsonl
from support import ROOT, refusal, train, turnout
from turnout.torch import MoE
from usage import options_of, setting_names, verbs

FIXTURES = ROOT / "tests" / "fixtures"


def assert_pinned(kind, names):
    lines = (FIXTURES / "public_names.txt").read_text().splitlines()
    pinned = {line.partition(" ")[2] for line in lines if line.startswith(f"{kind} ")}
    names = set(names)
    assert sorted(pinned - names) == [], "these were released, and must stay"
    assert sorted(names - pinned) == [], "if these are to be public, add them to public_names.txt"


def commands():
    for verb in verbs():
        yield verb
        yield from (f"{verb} --{option}" for option in options_of(verb) - {"help"})


def settings_and_choices():
    for name in setting_names():
        yield name
        choices = refusal("plan", {name: ""}).partition("it must be one of ")[2]
        yield from (f"{name}={choice}" for choice in re.findall(r"\w+", choices))


def arguments_of(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name == "self":
            continue
        if each.kind == each.VAR_KEYWORD:
            unpacked = typing.get_args(each.annotation)
            keywords = unpacked[0].__annotations__ if unpacked else ["**"]
            yield from (f"{name}({keyword})" for keyword in keywords)
            continue
        position = "" if each.kind == each.KEYWORD_ONLY else f"{place}: "
        default = getattr(each.default, "__name__", repr(each.default))
        yield f"{name}({position}{each.name}{'' if each.default is each.empty else '=' + default})"


def python_names(module):
    names = {name for name, value in vars(module).items() if not inspect.ismodule(value)}
    assert {name for name in names if not name.startswith("_")} == set(module.__all__)
    for short in module.__all__:
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        yield name
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        elif not (inspect.isclass(value) and issubclass(value, Exception)):
            yield from arguments_of(name, value)


def members_of_moe():
    for name, member in vars(MoE).items():
        if not name.startswith("_") and name != "extra_repr":
            yield f"turnout.torch.MoE.{name}"
            if callable(member):
                yield from arguments_of(f"turnout.torch.MoE.{name}", member)


def keys_in(name, value):
    for item in value if isinstance(value, list) else [value]:
        for key, inner in item.items() if isinstance(item, dict) else ():
            yield f"{name}.{key}"
            yield from keys_in(f"{name}.{key}", inner)


def test_commands_and_their_options():
    assert_pinned("command", commands())


def test_settings_and_their_choices():
    assert_pinned("setting", settings_and_choices())


def test_python_names_and_their_arguments():
    modules = map(importlib.import_module, ("turnout", "turnout.torch", "turnout.hf"))
    assert_pinned(
        "python", [*(n for each in modules for n in python_names(each)), *members_of_moe()]
    )


def test_the_keys_of_a_layers_state():
    parts = {"expert_bias": True, "shared_width": 8, "residual": True}
    assert_pinned("state", MoE(8, 8, 4, bias_rate=0.1, balance_loss="batch", **parts).state_dict())


def test_the_keys_of_metrics_and_of_json_output(settings):
    settings |= {"steps": 1, "val_fraction": 0.1, "mtp.depth": 1}
    train(settings)
    trained = {"model": settings["out"] / "model", "out": settings["out"].with_name("second")}
    keys = list(keys_in("metrics", train(settings | trained)))
    split = {"mesh.expert": 2, "microbatch": 1, "out": settings["out"].with_name("split")}
    keys += keys_in("metrics", train(settings | split, ranks=2))
    for verb in ("plan", "eval"):
        keys += keys_in(verb, json.loads(turnout(verb, settings, "--json").stdout))
    records = [{"prompt": f"q{i}", "chosen": "a", "rejected": "b"} for i in range(20)]
    file = write_jsonl(settings["out"].with_name("pairs.jsonl"), records)
    replies = {"data": file, "columns": "prompt=prompt,completion=chosen"}
    scored = turnout("eval", replies, trained["model"], "--exact_match", "--json")
    keys += keys_in("eval", json.loads(scored.stdout))
    answered = turnout("generate", {"prompts": file, "tokens": 1}, trained["model"])
    keys += keys_in("generate", [*map(json.loads, answered.stdout.splitlines())])
    pairs = settings | {"data": file, "mtp.depth": 0}
    pairs |= trained | {"out": settings["out"].with_name("third"), "batch": 1}
    keys += keys_in("metrics", train(pairs))
    keys += keys_in("eval", json.loads(turnout("eval", pairs, "--json").stdout))
    timed = turnout("check", {"shape": "toy", "device": "emulator"}, "copy", "--time", "--json")
    keys += keys_in("check", [*map(json.loads, timed.stdout.splitlines())])
    assert_pinned("key", keys)


def test_the_library_exports_only_its_headers_names():
    library = ROOT / "build" / "release" / "src" / "libturnout.so"
    nm = subprocess.check_output(["c++", "-print-prog-name=nm"], text=True).strip()
    symbols = subprocess.check_output([nm, "-DC", "--defined-only", library], text=True)
    assert_pinned("symbol", re.findall(r"^\w+ \w (?:\w+ for )?(turnout::\w+)", symbols, re.M))


def test_a_program_for_the_first_release_compiles():
    flags = ["-std=c++20", "-fsyntax-only", f"-I{ROOT / 'include'}"]
    subprocess.run(["c++", *flags, FIXTURES / "client-v1.cc"], check=True)
