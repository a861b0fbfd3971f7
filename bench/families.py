"""Times training steps of a few layers at published widths, in turnout and in transformers.

Qwen3.5-35B has four layers, three of them Gated DeltaNet, and gpt-oss-20b has two. The vocabulary
is cut to 8,192, so that the LM head does not outweigh them. A step is 2,048 random tokens in two
sequences, in bf16, with AdamW and clipping, and speed is the median of steps 2 to 4. `lora` adapts
the mixers, the shared experts and all the routed experts at rank 16. `full` trains every weight,
with 32 and 8 experts so that it fits in 16 GiB. transformers' process keeps freed memory, which
helps its speed and inflates its peak.

`length` times one DeltaNet layer, with a tiny MLP and vocabulary, on one sequence of 4,096 tokens
and on one of 40,960.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from runs import VOCABULARY, Figures, keep_freed_memory, run_turnout, step_seconds, take_turns

BATCH, SEQ_LEN, STEPS, RANK = 2, 1024, 4, 16
# transformers' defaults for these families are the published models' widths.
MODELS: dict[str, dict[str, Any]] = {
    "qwen3.5-35b": {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 4, "num_experts": 256},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32},
}
FEWER_EXPERTS = {"qwen3.5-35b": {"num_experts": 32}, "gpt-oss-20b": {"num_local_experts": 8}}
# Each is an experts_implementation, with or without torch.compile.
RECIPES = ["grouped_mm", "eager", "grouped_mm-compiled"]


def save_model(keys: dict[str, Any], folder: Path) -> None:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**keys, vocab_size=VOCABULARY, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, save_original_format=False)


def time_turnout(folder: Path, mode: str) -> Figures:
    sizes = f"--steps={STEPS} --batch={BATCH} --microbatch={BATCH} --seq_len={SEQ_LEN}"
    lora = f"--lora.rank={RANK} --val_fraction=0" if mode == "lora" else ""
    lines = run_turnout(f"train {sizes} {lora} --router.aux_weight=0", model=folder)
    return BATCH * SEQ_LEN / step_seconds(lines, 1), lines[-1]["peak_rss_bytes"]


def time_transformers(folder: Path, mode: str, recipe: str) -> Figures:
    import peft
    import torch
    import transformers

    keep_freed_memory()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, experts_implementation=recipe.removesuffix("-compiled")
    )
    if mode == "lora":
        config = peft.LoraConfig(
            r=RANK,
            target_modules=r".*\.\w*_?proj\w*",
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        )
        model = peft.get_peft_model(model, config)
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    forward = torch.compile(model) if recipe.endswith("-compiled") else model
    seconds = []
    for _ in range(STEPS):
        batch = torch.randint(VOCABULARY, (BATCH, SEQ_LEN))
        start = time.perf_counter()
        forward(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return BATCH * SEQ_LEN / statistics.median(seconds[1:]), peak


def in_child(timeout: float, *words: object) -> Any:
    command = [sys.executable, __file__, *sys.argv[1:], "--child", *map(str, words)]
    child = subprocess.run(command, capture_output=True, timeout=timeout, check=True)
    return json.loads(child.stdout.splitlines()[-1])


def time_lengths(folder: Path, rounds: int) -> None:
    config = {"model_type": "qwen3_5_text", "hidden_size": 2048, "num_hidden_layers": 1}
    model = folder / "config.json"
    model.write_text(json.dumps(config | {"intermediate_size": 16, "vocab_size": 64}))

    def run(length: int) -> Figures:
        words = f"train --steps=3 --batch=1 --seq_len={length}"
        lines = run_turnout(words, vocabulary=64, model=model)
        return length / step_seconds(lines, 1), lines[-1]["peak_rss_bytes"]

    take_turns({f"{length} tokens": partial(run, length) for length in (4096, 40960)}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["full", "lora", "length"])
    parser.add_argument("--model", choices=MODELS, default="qwen3.5-35b")
    parser.add_argument("--recipes", nargs="*", choices=RECIPES, default=RECIPES)
    parser.add_argument("--rounds", type=int, default=1, help="the median is shown")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each recipe")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        job, folder = options.child[0], Path(options.child[1])
        if job == "save":
            fewer = FEWER_EXPERTS[options.model] if options.mode == "full" else {}
            save_model(MODELS[options.model] | fewer, folder)
        print(json.dumps(None if job == "save" else time_transformers(folder, options.mode, job)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if options.mode == "length":
            time_lengths(folder, options.rounds)
            return
        in_child(options.timeout, "save", folder)
        contenders: dict[str, Callable[[], Figures]] = {
            "turnout": partial(time_turnout, folder, options.mode)
        }
        for recipe in options.recipes:
            contenders[f"transformers {recipe}"] = partial(
                in_child, options.timeout, recipe, folder
            )
        take_turns(contenders, options.rounds)


if __name__ == "__main__":
    main()
