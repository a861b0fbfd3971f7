"""Fresh virtual environments, and the main job of each of the wheel's extras."""

import importlib.metadata
import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pyarrow
import pytest
import torch
import transformers
from chats import PAIRS, chat_of, make_chat_model, read_prepared, write_jsonl
from operators import THREAD_COUNT
from pyarrow import parquet
from support import ROOT, command, metrics

CHATS = [{"messages": chat_of(*pair)} for pair in PAIRS]


def the_wheel():
    [path] = (ROOT / "dist").glob("*.whl")
    return path


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)

    def install(self, *words):
        """pip keeps its settings for reaching the index, but sees none of our packages."""
        pip = [sys.executable, "-m", "pip", "--python", self.folder / "bin/python"]
        settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run([*pip, "install", "--no-compile", *words], env=settings, check=True)

    def borrow_torch(self):
        """pip then takes it as installed, and still picks the packages that it needs."""
        [packages] = self.folder.glob("lib/python*/site-packages")
        ours = Path(importlib.metadata.distribution("torch").locate_file(""))
        for pattern in ("torch", "torchgen", "functorch", "torch-*-info"):
            for path in ours.glob(pattern):
                (packages / path.name).symlink_to(path)

    def run(self, *words):
        settings = {
            "PATH": f"{self.folder}/bin:{os.defpath}",
            "MKL_DYNAMIC": "false",
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            "TURNOUT_CACHE": str(self.folder / "cache"),
        }
        return subprocess.check_output(words, cwd=self.folder, env=settings, text=True)

    def python(self, source):
        """It may import the helpers in tests/python."""
        start = f"import sys; sys.path.append({str(ROOT / 'tests/python')!r})\n"
        return self.run("python", "-c", start + source)

    def adapt(self, model, data):
        """Returns the run's folder."""
        out = self.folder / f"run-{data.name}"
        settings = {"model": model, "data": data, "out": out, "steps": 4, "batch": 1}
        settings |= {"val_fraction": 0, "lora.rank": 2, "optimizer.lr": 0.01, "precision": "f32"}
        self.run(*command("train", settings))
        return out


def train_on_chats(environment):
    folder = environment.folder
    assert not list(folder.glob("lib/*/site-packages/torch"))
    model = make_chat_model(folder / "model")
    lines, table = write_jsonl(folder / "a.jsonl", CHATS), folder / "a.parquet"
    parquet.write_table(pyarrow.Table.from_pylist(CHATS), table)
    packed, stream = folder / "a.jsonl.zst", folder / "a.arrow"
    packed.write_bytes(pyarrow.compress(lines.read_bytes(), "zstd", asbytes=True))
    texts = [[json.dumps(message) for message in chat["messages"]] for chat in CHATS]
    as_json = pyarrow.table({"messages": pyarrow.array(texts).cast(pyarrow.list_(pyarrow.json_()))})
    with pyarrow.ipc.new_stream(stream, as_json.schema) as writer:
        writer.write(as_json)
    parquet.write_table(as_json, folder / "json.parquet")

    files = [lines, table, packed, stream, folder / "json.parquet"]
    environment.run(*command("prepare", {"model": model, "to": "tokens"}, "--data", *files))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    want = [tokenizer.apply_chat_template(chat["messages"])["input_ids"] for chat in CHATS]
    for file in files:
        assert [ids for ids, _ in read_prepared(folder / f"tokens/{file.name}.tokens")] == want
    first, second = (
        [step["loss"] for step in metrics(environment.adapt(model, data))] for data in files[:2]
    )
    assert first == second
    assert len(set(first)) == 4


LAYER = """
import turnout
from dense_gate import dense_layer
from layers import assert_near
from turnout.torch import MoE
assert turnout.__file__.startswith(sys.prefix)
layer, x = MoE(10, 7, 4, 2), torch.randn(2, 13, 10, requires_grad=True)
theirs = dense_layer(x, dict(layer.named_parameters()), 2, torch.nn.functional.silu, None)
results = lambda out: [out, *torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()])]
assert_near(results(layer(x)[0]), results(theirs[0]), 2e-5)
"""


def run_the_layer(environment):
    """It must run on PyTorch's threads, and not on those of the runtime that the wheel bundles."""
    for first in ("torch", "turnout"):
        environment.python(f"import {first}{THREAD_COUNT}{LAYER}")


PLUG_IN = """
import torch, turnout.hf
from layers import assert_near
from models import logits_and_gradients, operator_names, some_tokens, tiny_model
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

experts = ["experts.gate_up_proj", "experts.down_proj"]
lora = lambda: LoraConfig(target_modules=[], target_parameters=experts, init_lora_weights=False)
for family in ("gpt_oss", "qwen3_moe"):
    for adapted in (lambda model: model, lambda model: get_peft_model(model, lora())):
        ours, theirs = (adapted(tiny_model(family, name)) for name in ("turnout", "eager"))
        assert_near(logits_and_gradients(ours), logits_and_gradients(theirs), 2e-5)
        names = operator_names(lambda: ours(some_tokens()))
        assert "aten::baddbmm" not in names
        assert any(name.startswith("turnout::") for name in names)

base = AutoModelForCausalLM.from_pretrained("model", experts_implementation="turnout")
ids = torch.tensor([{ids}])
print(base(ids, labels=ids).loss.item())
print(PeftModel.from_pretrained(base, {adapter!r})(ids, labels=ids).loss.item())
"""


def load_an_adapter(environment):
    torch.manual_seed(0)
    model = make_chat_model(environment.folder / "model")
    out = environment.adapt(model, write_jsonl(environment.folder / "a.jsonl", CHATS))
    text = write_jsonl(environment.folder / "b.jsonl", [{"text": "A grant of the work."}])
    environment.run(*command("prepare", {"model": model, "data": text, "to": "tokens"}))
    [(ids, _)] = read_prepared(environment.folder / "tokens/b.jsonl.tokens")
    scoring = command("eval", {"data": text, "precision": "f32"}, out / "adapter", "--json")
    ours = pytest.approx(json.loads(environment.run(*scoring))["loss"], rel=1e-5)
    said = environment.python(PLUG_IN.format(ids=ids, adapter=str(out / "adapter")))
    base, adapted = map(float, said.split()[-2:])
    assert adapted == ours
    assert base != ours


JOBS = {"data": train_on_chats, "torch": run_the_layer, "hf": load_an_adapter}
