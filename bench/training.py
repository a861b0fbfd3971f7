"""Times whole training steps in turnout and in transformers, each in a process of its own.

The model of runs.py takes six steps of 4,096 random tokens, with AdamW and clipping. Speed is the
median of steps 3 to 6, and memory is the process's peak. Only the transformers process keeps freed
memory, which helps its speed and inflates its peak.

docs/performance.md uses the defaults on Zen 4, and `--recipes f32 f32-compiled` on Zen 3. Its rows
for `--seq_len` and `--vocabulary` add `--settings precision=bf16 --recipes bf16 bf16-compiled`. For
recomputation it uses `--recipes --settings remat.save_factor=0 remat.layers=true`, run twice.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

from runs import CONFIG, VOCABULARY, Figures, keep_freed_memory, run_turnout, take_turns

TOKENS, STEPS, WARM_STEPS = 4096, 6, 2
RECIPES = ["f32", "f32-compiled", "autocast", "bf16", "bf16-compiled"]


def tokens_per_second(step_seconds: list[float]) -> float:
    return TOKENS / statistics.median(step_seconds[WARM_STEPS:])


def time_turnout(setting: str, seq_len: int, vocabulary: int) -> Figures:
    sizes = f"--steps={STEPS} --batch={TOKENS // seq_len} --seq_len={seq_len}"
    lines = run_turnout(f"train {sizes} --{setting}", vocabulary=vocabulary)
    return tokens_per_second([line["step_s"] for line in lines]), lines[-1]["peak_rss_bytes"]


def time_transformers(recipe: str, seq_len: int, vocabulary: int) -> Figures:
    import torch
    import transformers

    keep_freed_memory()
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**CONFIG | {"vocab_size": vocabulary}, use_cache=False)
    model = transformers.Qwen3MoeForCausalLM(config)
    model.to(torch.bfloat16 if "bf16" in recipe else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    forward = torch.compile(model) if "compiled" in recipe else model
    seconds = []
    for _ in range(STEPS):
        batch = torch.randint(vocabulary, (TOKENS // seq_len, seq_len))
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=recipe == "autocast"):
            loss = forward(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return tokens_per_second(seconds), 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def time_in_child(recipe: str, timeout: float) -> Figures:
    command = [sys.executable, __file__, *sys.argv[1:], "--child", recipe]
    child = subprocess.run(command, capture_output=True, timeout=timeout, check=True)
    rate, peak_bytes = json.loads(child.stdout.splitlines()[-1])
    return rate, peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="*", choices=RECIPES, default=RECIPES)
    parser.add_argument(
        "--settings", nargs="*", default=["precision=bf16", "precision=f32"], help="a run for each"
    )
    parser.add_argument("--seq_len", type=int, choices=[512, 1024, 2048, 4096], default=512)
    parser.add_argument("--vocabulary", type=int, default=VOCABULARY)
    parser.add_argument("--rounds", type=int, default=1, help="the median is shown")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each recipe")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    sizes = arguments.seq_len, arguments.vocabulary
    if arguments.child:
        print(json.dumps(time_transformers(arguments.child, *sizes)))
        return
    contenders: dict[str, Callable[[], Figures]] = {}
    for setting in arguments.settings:
        contenders[f"turnout {setting}"] = partial(time_turnout, setting, *sizes)
    for recipe in arguments.recipes:
        contenders[f"transformers {recipe}"] = partial(time_in_child, recipe, arguments.timeout)
    take_turns(contenders, arguments.rounds)


if __name__ == "__main__":
    main()
