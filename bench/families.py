"""Times training steps of a few layers at published widths, in turnout and in transformers.

Qwen3.5-35B has four layers, three of them Gated DeltaNet, and gpt-oss-20b has two. The vocabulary
is cut to 8,192, so that the LM head does not outweigh them. A step is 2,048 random tokens in two
sequences, in bf16, with AdamW and clipping, and speed is the median of steps 2 to 4. `lora` adapts
the mixers, the shared experts and all the routed experts at rank 16. `full` trains every weight,
with 32 and 8 experts so that it fits in 16 GiB. rounds.py has the rest of the method.

`length` times one DeltaNet layer, with a tiny MLP and vocabulary, on one sequence of 4,096 tokens
and on one of 40,960.
"""

import argparse
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from rounds import Figures, compare, in_own_process, take_turns
from runs import VOCABULARY, run_turnout, step_seconds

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


def time_transformers(folder: Path, mode: str, recipe: str) -> float:
    import peft
    import torch
    import transformers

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
    return BATCH * SEQ_LEN / statistics.median(seconds[1:])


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
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if options.mode == "length":
            time_lengths(folder, options.rounds)
            return
        fewer = FEWER_EXPERTS[options.model] if options.mode == "full" else {}
        in_own_process(partial(save_model, MODELS[options.model] | fewer, folder))
        peers = {
            f"transformers {recipe}": partial(time_transformers, folder, options.mode, recipe)
            for recipe in options.recipes
        }
        compare({"turnout": partial(time_turnout, folder, options.mode)}, peers, options.rounds)


if __name__ == "__main__":
    main()
