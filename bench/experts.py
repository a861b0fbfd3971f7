"""Times an expert layer's forward and backward passes in PyTorch, and counts what each saves."""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts
from turnout.torch import experts

# Tokens, hidden, width, experts, top-k.
SHAPES = {
    "fine": (4096, 512, 128, 64, 8),
    "granite-1b": (2048, 1024, 512, 32, 8),
    "olmoe": (1024, 2048, 1024, 64, 8),
    "qwen3-30b": (1024, 2048, 768, 128, 8),
    "coarse": (2048, 1024, 3584, 8, 2),
}
# A forward pass, and the parameters to differentiate it by.
Contender = tuple[Callable[[], Tensor], list[Tensor]]


def keep_freed_memory() -> None:
    """Spares every contender the page faults of glibc's defaults."""
    m_trim_threshold, m_mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(m_trim_threshold, -1)
    libc.mallopt(m_mmap_max, 0)


def loop_over_experts(x: Tensor, chosen: Tensor, weights: Tensor, matrices: list[Tensor]) -> Tensor:
    """Each expert's matrices are leaves of their own, so no gradient is stacked."""
    sorted_experts, routes = chosen.flatten().sort(stable=True)
    sizes = sorted_experts.bincount(minlength=len(matrices) // 2).tolist()
    tokens = routes // chosen.shape[1]
    groups = x.index_select(0, tokens).split(sizes), weights.view(-1, 1)[routes].split(sizes)
    outputs = []
    for expert, (rows, scales) in enumerate(zip(*groups, strict=True)):
        gate, up = (rows @ matrices[2 * expert].T).chunk(2, 1)
        outputs.append((functional.silu(gate) * up * scales) @ matrices[2 * expert + 1].T)
    return x.new_zeros(x.shape).index_add(0, tokens, torch.cat(outputs))


def saved_bytes(forward: Callable[[], Tensor], parameters: list[Tensor]) -> int:
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    weights = {parameter.untyped_storage().data_ptr() for parameter in parameters}
    return sum(size for address, size in sizes.items() if address not in weights)


def measure(name: str, dtype: torch.dtype, repeats: int) -> None:
    tokens, hidden, width, count, top_k = SHAPES[name]
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "num_experts": count}
    module = Qwen3MoeExperts(Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm")).to(dtype)
    stacks = [torch.nn.init.uniform_(parameter, -0.03, 0.03) for parameter in module.parameters()]
    single = [stack[e].detach().requires_grad_() for e in range(count) for stack in stacks]
    x = torch.randn(tokens, hidden, dtype=dtype, requires_grad=True)
    popularity = torch.randn(count) / 2
    weights, chosen = (torch.randn(tokens, count) + popularity).softmax(1).topk(top_k)
    weights = weights.to(dtype).requires_grad_()
    contenders: dict[str, Contender] = {
        "turnout": (lambda: experts(x, chosen, weights, *stacks), stacks),
        "transformers": (lambda: module(x, chosen, weights), stacks),
        "loop": (lambda: loop_over_experts(x, chosen, weights, single), single),
    }

    saved = {who: saved_bytes(*contender) for who, contender in contenders.items()}
    seconds: dict[str, list[float]] = {who: [] for who in contenders}
    for _ in range(repeats):
        for who, (forward, parameters) in contenders.items():
            start = time.perf_counter()
            torch.autograd.grad(forward(), [x, weights, *parameters], x.detach())
            seconds[who].append(time.perf_counter() - start)
    gigaflops = 18e-9 * tokens * top_k * hidden * width
    for who in contenders:
        rate = f"{gigaflops / statistics.median(seconds[who]):6.1f} GFLOP/s" if repeats else ""
        share = saved[who] / saved["transformers"]
        print(f"{name:11} {who:12} {rate}  saves {saved[who] / 2**20:6.1f} MiB ({share:.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--repeats", type=int, default=3, help="0 only counts bytes")
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.manual_seed(0)
    for name in arguments.shapes:
        measure(name, getattr(torch, arguments.dtype), arguments.repeats)


if __name__ == "__main__":
    main()
