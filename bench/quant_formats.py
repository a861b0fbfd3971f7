"""Compares low-bit formats for a real model's routed experts, by loss and by KL divergence.

Each format is applied in PyTorch, and the model runs in transformers in bf16, on the first tokens
of each text in sequences of 512. `4bit` and `8bit` follow the rules of turnout's `quantize`.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor

LLOYD = [-128, -102, -82, -65, -50, -37, -24, -12, 0, 12, 25, 39, 53, 69, 88, 112]
E2M1 = [-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6]
SEQ_LEN = 512


def normal_float() -> list[float]:
    """QLoRA's NF4: quantiles of the normal distribution, seven below zero and eight above."""
    offset = 1 - (1 / 32 + 1 / 30) / 2
    above, below = (torch.special.ndtri(torch.linspace(offset, 0.5, n)[:-1]) for n in (9, 8))
    return sorted((torch.cat([above, torch.zeros(1), -below]) / above[0]).tolist())


def nearest(values: Tensor, levels: list[float] | list[int]) -> Tensor:
    """Through a fine table, which is much faster than a search."""
    table, reach, cells = torch.tensor(levels).float(), 2 * abs(levels[0]), 1 << 15
    centres = (torch.arange(2 * cells) - cells + 0.5) * reach / cells
    lookup = table[torch.bucketize(centres, (table[1:] + table[:-1]) / 2)]
    return lookup[(values * (cells / reach) + cells).int().clamp(0, 2 * cells - 1)]


def extreme(blocks: Tensor) -> Tensor:
    low, high = blocks.aminmax(dim=1, keepdim=True)
    return torch.where(high > -low, high, low) + 1e-30


def scaled(blocks: Tensor, levels: list[float] | list[int], scale: Tensor) -> Tensor:
    scale = scale.bfloat16().float()
    return nearest(blocks / scale, levels) * scale


def lloyd_max(blocks: Tensor) -> Tensor:
    levels = nearest(blocks / extreme(blocks) * -128, LLOYD)
    scale = blocks.square().sum(1, keepdim=True) / (levels * blocks).sum(1, keepdim=True)
    return levels * scale.nan_to_num().bfloat16()


# Each has its block's size, and its bits for a weight.
FORMATS: dict[str, tuple[int, float, Callable[[Tensor], Tensor]]] = {
    "bf16": (32, 16, lambda x: x),
    "8bit": (32, 8.5, lambda x: scaled(x, [*range(-127, 128)], extreme(x).abs() / 127)),
    "4bit": (32, 4.5, lloyd_max),
    "4bit in blocks of 64": (64, 4.25, lloyd_max),
    "NF4": (32, 4.5, lambda x: scaled(x, normal_float(), extreme(x).abs())),
    "int4": (32, 4.5, lambda x: scaled(x, [*range(-8, 8)], extreme(x) / -8)),
    "MXFP4": (32, 4.25, lambda x: scaled(x, E2M1, 2 ** (extreme(x).abs().log2().floor() - 2))),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder or hub id")
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--sequences", type=int, default=4, help="of each text")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    sequences = [
        ids
        for text in options.texts
        for ids in tokenizer(text.read_text(), return_tensors="pt").input_ids.split(SEQ_LEN, 1)[
            : options.sequences
        ]
    ]
    experts = [
        (matrix, matrix.clone())
        for name, stack in model.named_parameters()
        if ".experts." in name and stack.dim() == 3
        for matrix in stack
    ]
    exact: list[Tensor] = []
    for name, (block, bits, quantize) in FORMATS.items():
        for matrix, original in experts:
            matrix.copy_(quantize(original.float().view(-1, block)).view_as(matrix))
        loss = divergence = 0.0
        for i, ids in enumerate(sequences):
            scores = model(ids).logits[0].float().log_softmax(-1)
            exact += [scores] if name == "bf16" else []
            loss += torch.nn.functional.nll_loss(scores[:-1], ids[0, 1:]).item() / len(sequences)
            divergence += (exact[i].exp() * (exact[i] - scores)).sum(-1).mean().item()
        print(
            f"{name:22} {bits:5} bits  loss {loss:.4f}  KL {divergence / len(sequences):.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
