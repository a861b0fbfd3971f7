"""Times whole training steps in turnout and in transformers, by the method of rounds.py.

The model of runs.py takes six steps of 4,096 random tokens, with AdamW and clipping. A round's
speed is the median of steps 3 to 6. Without bf16 instructions PyTorch's bf16 is very slow, so there
give `--recipes f32 f32-compiled`.
"""

import argparse
import statistics
import time
from functools import partial

from rounds import Figures, compare
from runs import CONFIG, VOCABULARY, run_turnout

TOKENS, STEPS, WARM_STEPS = 4096, 6, 2
RECIPES = ["f32", "f32-compiled", "autocast", "bf16", "bf16-compiled"]


def tokens_per_second(step_seconds: list[float]) -> float:
    return TOKENS / statistics.median(step_seconds[WARM_STEPS:])


def time_turnout(setting: str, seq_len: int, vocabulary: int) -> Figures:
    sizes = f"--steps={STEPS} --batch={TOKENS // seq_len} --seq_len={seq_len}"
    lines = run_turnout(f"train {sizes} --{setting}", vocabulary=vocabulary)
    return tokens_per_second([line["step_s"] for line in lines]), lines[-1]["peak_rss_bytes"]


def time_transformers(recipe: str, seq_len: int, vocabulary: int) -> float:
    import torch
    import transformers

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
    return tokens_per_second(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="*", choices=RECIPES, default=RECIPES)
    parser.add_argument(
        "--settings", nargs="*", default=["precision=bf16", "precision=f32"], help="a run for each"
    )
    parser.add_argument("--seq_len", type=int, choices=[512, 1024, 2048, 4096], default=512)
    parser.add_argument("--vocabulary", type=int, default=VOCABULARY)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    sizes = arguments.seq_len, arguments.vocabulary
    compare(
        {f"turnout {each}": partial(time_turnout, each, *sizes) for each in arguments.settings},
        {
            f"transformers {each}": partial(time_transformers, each, *sizes)
            for each in arguments.recipes
        },
        arguments.rounds,
    )


if __name__ == "__main__":
    main()
