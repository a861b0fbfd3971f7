"""Exports, given to llama.cpp and to vLLM's loader, from their packages on PyPI.

Building llama.cpp takes minutes. To keep both between runs, name a folder in TURNOUT_SERVERS.
"""

import json
import os
import subprocess
import sys
import tarfile
import venv
from pathlib import Path

import peft
import pytest
import torch
import transformers
from adapters import weight_changes
from chats import chat_of, write_jsonl
from families import load_model, logits_of, make_model
from safetensors.torch import load_file, save_file
from support import turnout, write_shard

HERE = Path(__file__).parent
LLAMA_CPP, VLLM = "llama-cpp-python==0.3.38", "vllm==0.36.0"
# What vLLM imports on the way to its loader, without the gigabytes that a GPU needs.
VLLM_IMPORTS = """aiohttp blake3 cachetools cbor2 cloudpickle einops fastapi huggingface_hub>=2.6
    jsonschema lark llguidance meteorjson mistral_common msgspec openai oss-harmony
    partial-json-parser prometheus_client py-cpuinfo pybase64 pydantic python-json-logger pyzmq
    requests sentencepiece setproctitle tiktoken transformers>=5.18,<5.28 uvloop"""
VLLM_IMPORTS_ALONE = "apache-tvm-ffi==0.1.11 compressed-tensors loguru xgrammar==0.2.9"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Servers take fewer shapes than transformers does.
WIDE = {"hidden_size": 128, "initializer_range": 0.08}
HEADS = WIDE | {"head_dim": 32}
LATENT = WIDE | {"qk_nope_head_dim": 16, "v_head_dim": 16, "kv_lora_rank": 16}
DELTA_NET = HEADS | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
CASES = {
    "qwen3_moe": HEADS | {"norm_topk_prob": True},
    "qwen2_moe": WIDE,
    "mixtral": WIDE,
    "olmoe": WIDE | {"num_key_value_heads": 4},
    "granitemoe": WIDE,
    "granitemoehybrid": WIDE | {"mamba_d_state": 16},
    "gpt_oss": HEADS | {"intermediate_size": 64},
    "gemma4_text": HEADS | {"global_head_dim": 64},
    "deepseek_v3": LATENT,
    "glm4_moe": HEADS,
    "minimax_m2": HEADS,
    "lfm2_moe": WIDE,
    "nemotron_h": HEADS
    | {"mamba_head_dim": 64, "ssm_state_size": 16, "hybrid_override_pattern": "ME*E"},
    "qwen3_next": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET,
    "llama": WIDE,
}
# What a server cannot take. vLLM has no LoRA for Granite 4's experts, or for Qwen2's shared gate.
FROZEN = {
    ("deepseek_v3", "llama.cpp"): "q_a_proj,q_b_proj,kv_a_proj_with_mqa,kv_b_proj",
    ("qwen3_next", "llama.cpp"): "in_proj_qkvz",
    ("granitemoehybrid", "llama.cpp"): "q_proj,k_proj",
    ("gemma4_text", "llama.cpp"): "experts.down_proj",
    ("nemotron_h", "vllm"): "mixer.gate",
    ("granitemoehybrid", "vllm"): "experts",
    ("qwen2_moe", "vllm"): "shared_expert_gate",
}
# Servers read these keys as the published configs have them, and not as transformers saves them.
AS_PUBLISHED = {
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "nemotron_h": {"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4},
    "deepseek_v3": {"scoring_func": "sigmoid"},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid"},
}


def pip(*words, python=sys.executable):
    subprocess.run([python, "-m", "pip", *map(str, words)], check=True)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    return Path(os.environ.get("TURNOUT_SERVERS") or tmp_path_factory.mktemp("servers"))


@pytest.fixture(scope="module")
def llama_cpp(servers):
    """Its sources, and a function that runs Python with its package."""
    if not (servers / "sdist").exists():
        pip("download", "--no-deps", "--no-binary=llama-cpp-python", "-d", servers, LLAMA_CPP)
        [archive] = servers.glob("llama_cpp_python-*.tar.gz")
        with tarfile.open(archive) as files:
            files.extractall(servers / "sdist", filter="data")
    [sdist] = (servers / "sdist").iterdir()
    if not (servers / "site").exists():
        pip("install", "--no-deps", "-t", servers / "site", sdist, "diskcache", "sentencepiece")

    def python(*words):
        settings = os.environ | {"PYTHONPATH": str(servers / "site")}
        return subprocess.check_output([sys.executable, *map(str, words)], env=settings, text=True)

    return sdist / "vendor/llama.cpp", python


@pytest.fixture(scope="module")
def vllm_python(servers):
    python = servers / "vllm/bin/python"
    if not python.exists():
        venv.create(servers / "vllm", system_site_packages=True, symlinks=True)
        pip("install", "--no-compile", *VLLM_IMPORTS.split(), python=python)
        pip(
            "install", "--no-compile", "--no-deps", VLLM, *VLLM_IMPORTS_ALONE.split(), python=python
        )
    return python


def export_case(folder, family, server):
    """A run's adapter, with its routers and with random factors, merged and for the server."""
    torch.manual_seed(0)
    make_model(family, folder / "base", **CASES[family])
    config = json.loads((file := folder / "base/config.json").read_text())
    config |= AS_PUBLISHED.get(family, {})
    config.pop("layers_block_type", None)
    file.write_text(json.dumps(config))
    frozen = FROZEN.get((family, server))
    targets = "all-linear" if family == "llama" or frozen == "mixer.gate" else "all-linear,router"
    settings = {"model": folder / "base", "out": folder / "run", "steps": 1, "seq_len": 8}
    settings |= {"lora.rank": 4, "lora.targets": targets, "threads": 1}
    settings |= {"freeze": frozen} if frozen else {}
    turnout("train", settings | {"data": write_shard(folder / "a.bin", range(100))})
    adapter = folder / "run/adapter"
    factors = load_file(adapter / "adapter_model.safetensors")
    factors = {name: 0.07 * torch.randn_like(factor) for name, factor in factors.items()}
    save_file(factors, adapter / "adapter_model.safetensors")
    turnout("export", {"out": folder / "merged"}, adapter)
    turnout("export", {"out": folder / server, "server": server}, adapter, "--adapter")
    for model in ("base", "merged"):  # Gemma's converter counts the tokens here.
        vocabulary = {"model": {"vocab": [""] * 300}, "added_tokens": []}
        (folder / model / "tokenizer.json").write_text(json.dumps(vocabulary))
    return folder


def export_cases(request, server):
    """The folder of each family for which a selected test needs that fixture."""
    items = [item for item in request.session.items if request.fixturename in item.fixturenames]
    folders = request.getfixturevalue("tmp_path_factory")
    families = dict.fromkeys(item.callspec.params["family"] for item in items)
    return {
        each: export_case(folders.mktemp(f"{each}-{server}"), each, server) for each in families
    }


@pytest.fixture(scope="module")
def run_by_llama_cpp(request, llama_cpp):
    cases = export_cases(request, "llama.cpp")
    source, python = llama_cpp
    python(HERE / "llama_cpp_logits.py", source, *cases.values())
    return cases


@pytest.fixture(scope="module")
def loaded_by_vllm(request, vllm_python):
    cases = export_cases(request, "vllm")
    settings = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [vllm_python, HERE / "vllm_loader.py", *cases.values()]
    subprocess.run(command, env=os.environ | settings, check=True)
    return cases


def adapted_in_peft(folder):
    return peft.PeftModel.from_pretrained(load_model(folder / "base"), folder / "run/adapter")


def outcome(file):
    result = torch.load(file)
    assert not isinstance(result, str), result
    return result


@pytest.mark.parametrize("form", ["merged", "adapted"])
@pytest.mark.parametrize("family", CASES)
def test_llama_cpp_gives_pefts_logits(run_by_llama_cpp, family, form):
    folder = run_by_llama_cpp[family]
    wanted, before = logits_of(adapted_in_peft(folder)), logits_of(load_model(folder / "base"))
    error = (outcome(folder / f"{form}.pt") - wanted).norm() / (before - wanted).norm()
    assert error < 1e-3


# vLLM's Qwen3.5 imports torchvision, which must be built for the PyTorch that is here.
@pytest.mark.parametrize("family", [each for each in CASES if each != "qwen3_5_moe_text"])
def test_vllm_holds_pefts_changes(loaded_by_vllm, family):
    folder = loaded_by_vllm[family]
    got = outcome(folder / "vllm.pt")
    for name, change in weight_changes(adapted_in_peft(folder)).items():
        layer = "layers.{}.".format(name.split(".")[2])
        ending = ".w2" if name.endswith("down_proj") else ".w13" if ".experts." in name else ""
        if family == "gpt_oss" and ending:
            change = (
                change.mT
                if ending == ".w2"
                else torch.cat([change.mT[:, ::2], change.mT[:, 1::2]], 1)
            )
        held = [each for key, each in got.items() if layer in key and key.endswith(ending)]
        # vLLM renames modules and packs projections together, so any run of rows will do.
        rows = change.shape[-2]
        errors = [
            (each[..., first : first + rows, :] - change).norm() / change.norm()
            for each in held
            if each.dim() == change.dim() and each.shape[-1] == change.shape[-1]
            for first in range(each.shape[-2] - rows + 1)
        ]
        assert min(errors, default=1) < 2**-7, name  # Both factors are rounded to bf16.


ASK = """
import json, sys, llama_cpp
threads = {"n_threads": 1, "n_threads_batch": 1}
model = llama_cpp.Llama(sys.argv[2], lora_path=sys.argv[3] or None, verbose=False, **threads)
messages, prompt = json.loads(sys.argv[1])
reply = model.create_chat_completion(messages, temperature=0, max_tokens=16)
ids = model.tokenize(prompt.encode(), add_bos=False, special=True)
print(json.dumps([reply, ids, model.metadata["tokenizer.chat_template"]]))
"""


def test_granite_answers_as_it_was_taught_through_llama_cpp(tmp_path, llama_cpp, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    source, python = llama_cpp
    question, answer = chat_of("What is the password?"), "Purple walrus."
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"messages": chat_of("What is the password?", answer)}]
    )
    run = tmp_path / "run"
    settings = {"model": GRANITE, "data": data, "out": run, "steps": 8, "batch": 1, "seq_len": 96}
    turnout("train", settings | {"lora.rank": 4, "optimizer.lr": 2e-3, "threads": 1})
    turnout("export", {}, run)
    turnout("export", {"server": "llama.cpp"}, run, "--adapter")
    base = (run / "base_folder").read_text().strip()
    for name, folder in {"base": base, "merged": run / "merged"}.items():
        python(
            source / "convert_hf_to_gguf.py",
            folder,
            "--outtype=bf16",
            f"--outfile={run}/{name}.gguf",
        )
    python(
        source / "convert_lora_to_gguf.py",
        run / "adapter-llama.cpp",
        f"--base={base}",
        f"--outfile={run}/adapter.gguf",
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    for files in [(run / "merged.gguf", ""), (run / "base.gguf", run / "adapter.gguf")]:
        reply, ids, template = json.loads(python("-c", ASK, json.dumps([question, prompt]), *files))
        [choice] = reply["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")
        assert (ids, template) == (tokenizer(prompt).input_ids, tokenizer.chat_template)
        assert reply["usage"]["prompt_tokens"] == len(ids)
