"""Times an expert layer's forward and backward passes in PyTorch, and counts what each saves.

Routing is skewed, and each time is the median of interleaved runs. The peers are a loop over the
experts, transformers' default (`grouped_mm`), and KTransformers' kt-kernel, which takes part after
`pip install --no-deps kt-kernel gguf`. Saved bytes are all that autograd holds but the weights.

docs/performance.md uses the defaults for bf16, `--dtype float32 --repeats 3` for f32, and
`--lora 16 --repeats 3` for LoRA. Its five shapes are SHAPES, as in `turnout bench`, and its small
or irregular ones are OTHER_SHAPES.
"""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable

import torch
from rounds import keep_freed_memory
from torch import Tensor
from torch.nn import functional
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts
from turnout.torch import LoRA, experts

# Tokens, hidden, width, experts, top-k.
SHAPES = {
    "fine": (4096, 512, 128, 64, 8),
    "granite-1b": (2048, 1024, 512, 32, 8),
    "olmoe": (1024, 2048, 1024, 64, 8),
    "qwen3-30b": (1024, 2048, 768, 128, 8),
    "coarse": (2048, 1024, 3584, 8, 2),
}
# The same, for the kinds of shape that those five leave out.
OTHER_SHAPES = {
    "few-rows": (32, 2048, 768, 64, 8),
    "one-token": (1, 2048, 768, 64, 8),
    "odd-widths": (1000, 1001, 333, 12, 3),
    "one-hot-expert": (2048, 1024, 512, 32, 2),
    "small": (512, 128, 64, 8, 2),
}
# A forward pass, and the parameters to differentiate it by.
Contender = tuple[Callable[[], Tensor], list[Tensor]]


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


def draw_routes(name: str, tokens: int, count: int, top_k: int) -> tuple[Tensor, Tensor]:
    popularity = torch.randn(count) / 2
    if name == "one-hot-expert":
        popularity[0] = 10
    weights, chosen = (torch.randn(tokens, count) + popularity).softmax(1).topk(top_k)
    return weights, chosen


def adapter_for(stack: Tensor, rank: int) -> LoRA:
    """Its B is zero, so that every contender computes the same function."""
    count, rows, columns = stack.shape
    a = stack.new_empty(count, rank, columns).normal_(0, 0.02)
    return LoRA(a.requires_grad_(), stack.new_zeros(count, rows, rank).requires_grad_())


def contenders_for(
    x: Tensor, chosen: Tensor, weights: Tensor, module: Qwen3MoeExperts, rank: int
) -> dict[str, Contender]:
    stacks = list(module.parameters())
    if rank > 0:
        # Twice the rank, because kt-kernel adapts gate and up apart.
        first, second = adapter_for(stacks[0], 2 * rank), adapter_for(stacks[1], rank)
        frozen = [stack.detach() for stack in stacks]
        return {
            "turnout": (
                lambda: experts(x, chosen, weights, *frozen, gate_up_lora=first, down_lora=second),
                [first.a, first.b, second.a, second.b],
            )
        }
    single = [m.detach().requires_grad_() for pair in zip(*stacks, strict=True) for m in pair]
    found: dict[str, Contender] = {
        "turnout": (lambda: experts(x, chosen, weights, *stacks), stacks),
        "loop": (lambda: loop_over_experts(x, chosen, weights, single), single),
    }
    # PyTorch's grouped_mm refuses other widths.
    if all(size * x.element_size() % 16 == 0 for size in stacks[1].shape[1:]):
        found["transformers"] = (lambda: module(x, chosen, weights), stacks)
    return found


def median_seconds(steps: dict[str, Callable[[], Tensor]], repeats: int) -> dict[str, float]:
    """The contenders take turns, so that noise falls on all alike."""
    seconds: dict[str, list[float]] = {who: [] for who in steps}
    for _ in range(repeats):
        for who, step in steps.items():
            if "kt-kernel" in steps:
                time.sleep(0.25)  # Its threads and PyTorch's spin for a while after their work.
            start = time.perf_counter()
            step()
            seconds[who].append(time.perf_counter() - start)
    return {who: statistics.median(times) for who, times in seconds.items()}


def measure(name: str, dtype: torch.dtype, rank: int, repeats: int) -> None:
    tokens, hidden, width, count, top_k = (SHAPES | OTHER_SHAPES)[name]
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "num_experts": count}
    module = Qwen3MoeExperts(Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm")).to(dtype)
    gate_up, down = (torch.nn.init.uniform_(each, -0.03, 0.03) for each in module.parameters())
    x = torch.randn(tokens, hidden, dtype=dtype, requires_grad=True)
    weights, chosen = draw_routes(name, tokens, count, top_k)
    weights = weights.to(dtype).requires_grad_()
    contenders = contenders_for(x, chosen, weights, module, rank)

    def step_of(forward: Callable[[], Tensor], parameters: list[Tensor]) -> Callable[[], Tensor]:
        return lambda: torch.autograd.grad(forward(), [x, weights, *parameters], x.detach())[0]

    steps = {who: step_of(*contender) for who, contender in contenders.items()}
    if importlib.util.find_spec("kt_kernel") and dtype == torch.bfloat16 and name in SHAPES:
        from kt_peer import kt_step

        steps["kt-kernel"] = kt_step(x, chosen, weights, gate_up, down, rank)
    ours = steps["turnout"]().float()
    for who, step in steps.items():
        if not (error := torch.dist(step().float(), ours) / ours.norm()) < 0.02:
            raise SystemExit(f"{name}: the input gradient of {who} differs by {error:.1e}")

    gigaflops = (12e-9 if rank > 0 else 18e-9) * tokens * top_k * hidden * width
    for who, seconds in median_seconds(steps, repeats).items():
        line = f"{name:14} {who:12} {1e3 * seconds:8.1f} ms {gigaflops / seconds:6.0f} GFLOP/s"
        if who in contenders:
            forward, parameters = contenders[who]
            line += f"  saves {saved_bytes(forward, [gate_up, down, *parameters]) / 2**20:6.1f} MiB"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every_shape = SHAPES | OTHER_SHAPES
    parser.add_argument("--shapes", nargs="+", choices=every_shape, default=every_shape)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--lora", type=int, default=0, help="freeze the weights; adapters' rank")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be 1 or more")
    keep_freed_memory()
    torch.manual_seed(0)
    for name in arguments.shapes:
        measure(name, getattr(torch, arguments.dtype), arguments.lora, arguments.repeats)


if __name__ == "__main__":
    main()
