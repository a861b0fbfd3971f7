"""Times LoRA on a real model and real chats, beside transformers with PEFT on the same tokens.

Both sides adapt attention and the experts at rank 16, on packed sequences of 1,024 tokens. A
round's speed is the median of the steps after the first, and rounds.py has the rest of the method.
Each run prints its first loss, which the two sides must share. Without bf16 instructions PyTorch's
bf16 is very slow, so there give `--recipes float32:grouped_mm`.
"""

import argparse
import json
import statistics
import struct
import subprocess
import tempfile
import time
from array import array
from functools import partial
from pathlib import Path

from rounds import Figures, compare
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


def speed_of(name: str, speeds: list[float], first_loss: float) -> float:
    print(f"{name}: first loss {first_loss:.5f}", flush=True)
    return statistics.median(speeds[1:])


def time_turnout(given: list[str], steps: int) -> Figures:
    own = f"--lora.rank={RANK} --steps={steps} --batch=1 --shuffle=false --val_fraction=0"
    with tempfile.TemporaryDirectory() as scratch:
        command = ["turnout", "train", *given, *own.split(), "--device=cpu", f"--out={scratch}/run"]
        subprocess.check_output(command)
        lines = [*map(json.loads, Path(scratch, "run", "metrics.jsonl").read_text().splitlines())]
    speeds = [line["tokens_per_s"] for line in lines]
    return speed_of("turnout", speeds, lines[0]["loss"]), lines[-1]["peak_rss_bytes"]


def time_peft(name: str, recipe: str, sequences: list[list[list[int]]]) -> float:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    dtype, experts, *compiled = recipe.split(":")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, experts_implementation=experts
    )
    model = with_lora(model, RANK)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4, fused=True)
    for layer in model.base_model.model.model.layers if compiled else []:
        layer.compile(dynamic=True)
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
    return speed_of(f"PEFT {recipe}", speeds, losses[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder or hub id")
    parser.add_argument("chats", type=Path)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument(
        "--recipes",
        nargs="*",
        default=["bfloat16:grouped_mm", "bfloat16:eager", "float32:grouped_mm"],
        help="PEFT's, as dtype:experts_implementation[:compiled]",
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    given = [f"--model={options.model}", f"--data={options.chats}", f"--seq_len={SEQ_LEN}"]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.check_output(["turnout", "prepare", *given, f"--to={scratch}"])
        sequences = packed_chats(Path(scratch) / f"{options.chats.name}.tokens")[: options.steps]
    compare(
        {"turnout": partial(time_turnout, given, options.steps)},
        {
            f"PEFT {each}": partial(time_peft, options.model, each, sequences)
            for each in options.recipes
        },
        options.rounds,
    )


if __name__ == "__main__":
    main()
