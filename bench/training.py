"""Times whole training steps in turnout and in transformers, each in a process of its own."""

import argparse
import resource
import statistics
import subprocess
import sys
import time

from runs import CONFIG, VOCABULARY, keep_freed_memory, run_turnout

TOKENS, STEPS, WARM_STEPS = 4096, 6, 2
RECIPES = ["f32", "f32-compiled", "autocast", "bf16", "bf16-compiled"]


def tokens_per_second(step_seconds: list[float]) -> float:
    return TOKENS / statistics.median(step_seconds[WARM_STEPS:])


def time_turnout(setting: str, seq_len: int, vocabulary: int) -> tuple[float, int]:
    sizes = f"--steps={STEPS} --batch={TOKENS // seq_len} --seq_len={seq_len}"
    lines = run_turnout(f"train {sizes} --{setting}", vocabulary=vocabulary)
    return tokens_per_second([line["step_s"] for line in lines]), lines[-1]["peak_rss_bytes"]


def time_transformers(recipe: str, seq_len: int, vocabulary: int) -> tuple[float, int]:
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


def show(name: str, rate: float, peak_bytes: int) -> None:
    print(f"{name:32} {rate:7.0f} tokens/s {peak_bytes / 2**20:6.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="*", choices=RECIPES, default=RECIPES)
    parser.add_argument(
        "--settings", nargs="*", default=["precision=bf16", "precision=f32"], help="a run for each"
    )
    parser.add_argument("--seq_len", type=int, choices=[512, 1024, 2048, 4096], default=512)
    parser.add_argument("--vocabulary", type=int, default=VOCABULARY)
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each recipe")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    sizes = arguments.seq_len, arguments.vocabulary
    if arguments.child:
        show(f"transformers {arguments.child}", *time_transformers(arguments.child, *sizes))
        return
    for setting in arguments.settings:
        show(f"turnout {setting}", *time_turnout(setting, *sizes))
    for recipe in arguments.recipes:
        try:
            command = [sys.executable, __file__, *sys.argv[1:], "--child", recipe]
            child = subprocess.run(command, stderr=subprocess.PIPE, timeout=arguments.timeout)
            if child.returncode != 0:
                print(f"transformers {recipe}: failed with {child.stderr[-200:]!r}", flush=True)
        except subprocess.TimeoutExpired:
            print(f"transformers {recipe}: not done in {arguments.timeout:.0f} s", flush=True)


if __name__ == "__main__":
    main()
