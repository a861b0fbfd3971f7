"""Times and measures LoRA of rank 8 on low-bit weights, with random values, on 1,024 tokens a step.

`steps` trains a few layers of Qwen3-30B-A3B, with a vocabulary of 8,192 so that the LM head does
not hide the experts, in bf16 and under each `quantize`, in interleaved rounds. `plan` trains them
with the whole vocabulary, `quantize=4bit optimizer.state=8bit remat.layers`, and compares the peak
with the plan's. `gpt-oss` does that for the whole of gpt-oss-20b from 13 GB of MXFP4 files. Speed
is the median of the steps after the first.

`layer` times an expert layer's forward and backward passes beside each of kt-kernel's 4-bit
methods, after `pip install --no-deps kt-kernel gguf`. Both have skewed routing. turnout's rank is
16, because kt-kernel adapts gate and up apart.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from rounds import Figures, take_turns
from runs import VOCABULARY, run_turnout, step_seconds

TOKENS, RANK = 1024, 8
RUN = f"--lora.rank={RANK} --batch=1 --seq_len={TOKENS} --val_fraction=0 --steps=4"
SMALLEST = "--quantize=4bit --optimizer.state=8bit --remat.layers=true"
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "quantization_config": {"quant_method": "mxfp4"},
}


def write_model(folder: Path) -> None:
    """Random weights for the folder's config, in a shard for each tensor."""
    import torch
    from safetensors.torch import save_file

    [plan] = run_turnout(f"plan --json {RUN}", model=folder / "config.json")
    weight_map: dict[str, str] = {}
    for number, tensor in enumerate(each for each in plan["tensors"] if not each["trained"]):
        name, shape = tensor["name"], tensor["shape"]
        if tensor["quantized"]:
            blocks = [*shape[:2], shape[2] // 32]
            words = torch.randint(-(2**63), 2**63 - 1, [*blocks, 2])
            scales = torch.randint(118, 121, blocks, dtype=torch.uint8)
            stored = {f"{name}_blocks": words.view(torch.uint8), f"{name}_scales": scales}
        else:
            mean = 1 if "norm" in name else 0
            stored = {name: torch.empty(shape, dtype=torch.bfloat16).normal_(mean, 0.02)}
        save_file(stored, folder / f"{number}.safetensors")
        weight_map |= dict.fromkeys(stored, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def in_child(*words: object) -> str:
    """Keeps PyTorch's memory and threads out of this process, and kt-kernel's crashes too."""
    command = [sys.executable, __file__, "child", "--words", *map(str, words)]
    return subprocess.run(command, capture_output=True, check=True).stdout.decode()


def make_model(folder: Path, config: dict[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(config))
    in_child("write", folder)


def time_run(folder: Path, words: str) -> Figures:
    lines = run_turnout(f"train {RUN} {words}", model=folder)
    return TOKENS / step_seconds(lines, 1), lines[-1]["peak_rss_bytes"]


def compare_with_plan(folder: Path, words: str) -> None:
    [plan] = run_turnout(f"plan --json {RUN} {words}", model=folder)
    planned, (rate, peak) = plan["ranks"][0]["peak_bytes"], time_run(folder, words)
    print(
        f"{words}: {rate:.1f} tokens/s in {peak / 2**30:.2f} GiB; planned {planned / 2**30:.2f}",
        flush=True,
    )


def time_kt_kernel(shape: str, method: str) -> float:
    import torch
    from experts import SHAPES, draw_routes
    from kt_peer import kt_step

    tokens, hidden, width, count, top_k = SHAPES[shape]
    x, gate_up, down = (
        torch.empty(sizes, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
        for sizes in ((tokens, hidden), (count, 2 * width, hidden), (count, hidden, width))
    )
    weights, chosen = draw_routes(shape, tokens, count, top_k)
    step, seconds = kt_step(x, chosen, weights, gate_up, down, RANK, method), []
    for _ in range(4):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def compare_layers(shapes: list[str]) -> None:
    for shape in shapes:
        for words in ([], ["--quantize=4bit"]):
            command = ["turnout", "bench", shape, f"--lora_rank={2 * RANK}", *words]
            milliseconds = subprocess.check_output(command, text=True).splitlines()[-1].split()[1]
            print(
                f"{shape:12} turnout {''.join(words):16} {float(milliseconds):8.0f} ms", flush=True
            )
        for method in ("AMXINT4_SFT", "RAWINT4_SFT", "MXFP4_SFT"):
            try:
                [result] = re.findall(r"^took (.*)", in_child(shape, method), re.MULTILINE)
            except subprocess.CalledProcessError as error:
                result = f"did not run ({error.returncode}): {error.stderr[-120:]!r}"
            print(f"{shape:12} kt-kernel {method:14} {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["steps", "plan", "gpt-oss", "layer", "child"])
    parser.add_argument("--layers", type=int, default=2, help="of Qwen3-30B-A3B's 48")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shapes", nargs="+", default=["granite-1b", "qwen3-30b"])
    parser.add_argument("--words", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.mode == "child":
        first, second = options.words
        if first == "write":
            write_model(Path(second))
        else:
            print(f"\ntook {1e3 * time_kt_kernel(first, second):8.0f} ms", flush=True)
        return
    if options.mode == "layer":
        compare_layers(options.shapes)
        return
    qwen = QWEN3_30B | {"num_hidden_layers": options.layers}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if options.mode == "gpt-oss":
            make_model(folder, GPT_OSS_20B)
            for words in ("--remat.layers=false", "--remat.layers=true"):
                compare_with_plan(folder, words)
        elif options.mode == "plan":
            make_model(folder, qwen)
            compare_with_plan(folder, SMALLEST)
        else:
            make_model(folder, qwen | {"vocab_size": VOCABULARY})
            choices = [f"--quantize={bits}" for bits in ("none", "8bit", "4bit")]
            take_turns({each: partial(time_run, folder, each) for each in choices}, options.rounds)


if __name__ == "__main__":
    main()
