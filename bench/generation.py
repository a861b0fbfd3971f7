"""Times generation beside llama.cpp, in interleaved rounds, in tokens a second.

`prompt` reads 512 tokens. `decode` makes up to 128 after a prompt of 8, whose time is included, and
`16 at once` does that for 16 prompts together. Each is timed after a warm-up, without loading.
For llama.cpp, give a bf16 GGUF of the same model, and install llama-cpp-python from source. It
reads the tokens that turnout made, and samples nothing.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import turnout

PROMPT, SHORT, TOKENS, BATCH = 512, 8, 128, 16


def ours(model: str, prompts: list[list[int]], batch: int, tokens: int, **options: Any) -> float:
    """The first batch warms up, and the clock starts when it ends."""
    times: list[float] = []
    replies = turnout.generate(
        model,
        prompts,
        batch=batch,
        tokens=tokens,
        temperature=0,
        device="cpu",
        on_reply=lambda _: times.append(time.perf_counter()),
        on_message=len,
        **options,
    )
    # A reply that ended early would let the next batch start before the clock.
    assert all(len(reply.ids) == tokens for reply in replies), "a reply ended; use another text"
    count = sum(map(len, prompts[batch:])) if tokens == 1 else tokens * len(prompts[batch:])
    return count / (times[-1] - times[batch - 1])


def theirs(llama: Any, prompts: list[list[int]], replies: list[list[int]]) -> float:
    seconds = []
    for prompt, reply in zip(prompts, replies, strict=True):
        llama.reset()
        start = time.perf_counter()
        llama.eval(prompt)
        for token in reply[:-1]:
            llama.eval([token])
        seconds.append(time.perf_counter() - start)
    counted = replies if replies[0] else prompts
    return sum(map(len, counted[1:])) / sum(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--gguf", help="the same model, for llama.cpp")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    from transformers import AutoTokenizer

    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    ids = AutoTokenizer.from_pretrained(args.model)(" ".join(text.split()))["input_ids"]
    long = [ids[start : start + PROMPT] for start in range(0, 3 * PROMPT, PROMPT)]
    candidates = [ids[start : start + SHORT] for start in range(0, 50 * BATCH * 2, 50)]
    made = turnout.generate(args.model, candidates, tokens=TOKENS, temperature=0, on_message=len)
    # Prompts whose replies run to the limit keep every batch full.
    full = [(each, r.ids) for each, r in zip(candidates, made, strict=True) if not r.ended]
    short, replies = ([pair[side] for pair in full[:BATCH]] for side in (0, 1))
    assert len(short) == BATCH

    run = partial(ours, args.model, threads=args.threads)
    contenders: dict[str, Callable[[], float]] = {
        "prompt: turnout": partial(run, long, 1, 1),
        "decode: turnout": partial(run, short[:3], 1, TOKENS),
        "16 at once: turnout": partial(run, 2 * short, BATCH, TOKENS),
    }
    if args.gguf:
        from llama_cpp import Llama

        for flash in (False, True):
            threads = {"n_threads": args.threads, "n_threads_batch": args.threads}
            llama = Llama(args.gguf, n_ctx=PROMPT, flash_attn=flash, verbose=False, **threads)
            name = "llama.cpp" + ", flash attention" * flash
            contenders[f"prompt: {name}"] = partial(theirs, llama, long, [[]] * len(long))
            contenders[f"decode: {name}"] = partial(theirs, llama, short[:3], replies[:3])
    rates: dict[str, list[float]] = {name: [] for name in sorted(contenders, reverse=True)}
    for _ in range(args.rounds):
        for name, each in rates.items():
            each.append(contenders[name]())
    for name, each in rates.items():
        print(f"{name:36} {statistics.median(each):7.1f} ({min(each):.1f} to {max(each):.1f})")


if __name__ == "__main__":
    main()
