"""Times LoRA on a real model and real chats, beside transformers with PEFT on the same tokens.

Both sides adapt attention and the experts at rank 16, on packed sequences of 1,024 tokens. Speed is
that of the best step, and memory is the process's peak. docs/performance.md compares turnout in
bf16 with PEFT in f32 on `grouped_mm`, because PyTorch's bf16 is slow without bf16 instructions.
"""

import argparse
import json
import multiprocessing
import resource
import struct
import subprocess
import tempfile
import time
from array import array
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from runs import with_lora

RANK, SEQ_LEN = 16, 1024
UNTRAINED = 1 << 31


def packed_chats(prepared: Path) -> list[list[list[int]]]:
    """The sequences that turnout makes: each takes the next chats for as long as they fit."""
    raw = prepared.read_bytes()
    count, chats = struct.unpack_from("<2Q", raw, 24)
    tokens = array("I", raw[48 : 48 + 4 * count]).tolist()
    ends = struct.unpack_from(f"<{chats}Q", raw, 48 + 4 * count)
    sequences: list[list[list[int]]] = []
    for start, end in zip((0, *ends), ends, strict=False):
        chat = tokens[start:end][: SEQ_LEN + 1]
        if not sequences or sum(len(each) - 1 for each in [*sequences[-1], chat]) > SEQ_LEN:
            sequences.append([])
        sequences[-1].append(chat)
    return sequences


def run_peft(
    name: str, recipe: str, sequences: list[list[list[int]]]
) -> tuple[list[float], float, int]:
    """Each step's tokens a second, the first loss, and the peak bytes."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    dtype, experts = recipe.split(":")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, experts_implementation=experts
    )
    model = with_lora(model, RANK)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4, fused=True)
    speeds, losses = [], []
    for chats in sequences:
        start = time.perf_counter()
        ids = torch.tensor([[token % UNTRAINED for chat in chats for token in chat[:-1]]])
        positions = torch.tensor([[i for chat in chats for i in range(len(chat) - 1)]])
        targets = torch.tensor([token for chat in chats for token in chat[1:]])
        wanted = (targets < UNTRAINED).nonzero()[:, 0]
        logits = model(ids, position_ids=positions, logits_to_keep=wanted, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[0].float(), targets[wanted])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        speeds.append(ids.numel() / (time.perf_counter() - start))
        losses.append(loss.item())
    return speeds, losses[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def show(name: str, speeds: list[float], loss: float, peak: int) -> None:
    print(
        f"{name:28} {max(speeds):7.1f} tokens/s {peak >> 20:7} MiB  first loss {loss:.5f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder or hub id")
    parser.add_argument("chats", type=Path)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument(
        "--recipes",
        nargs="*",
        default=["float32:grouped_mm"],
        help="PEFT's, as dtype:experts_implementation",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        given = [f"--model={options.model}", f"--data={options.chats}", f"--seq_len={SEQ_LEN}"]
        subprocess.check_output(["turnout", "prepare", *given, f"--to={scratch}"])
        sequences = packed_chats(Path(scratch) / f"{options.chats.name}.tokens")[: options.steps]
        run = (
            f"--lora.rank={RANK} --steps={options.steps} --batch=1 --shuffle=false --val_fraction=0"
        )
        run += " --device=cpu"
        subprocess.check_output(["turnout", "train", *given, *run.split(), f"--out={scratch}/run"])
        lines = [*map(json.loads, Path(scratch, "run", "metrics.jsonl").read_text().splitlines())]
    show(
        "turnout",
        [line["tokens_per_s"] for line in lines],
        lines[0]["loss"],
        lines[-1]["peak_rss_bytes"],
    )
    for recipe in options.recipes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            show(
                f"PEFT, {recipe}",
                *process.submit(run_peft, options.model, recipe, sequences).result(),
            )


if __name__ == "__main__":
    main()
