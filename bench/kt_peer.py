"""KTransformers' fine-tuning kernel as a peer: pip install --no-deps kt-kernel gguf"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from kt_kernel import KTMoEWrapper  # type: ignore[import-not-found]
from kt_kernel.sft.base import KExpertsSFTBuffer  # type: ignore[import-not-found]
from torch import Tensor


def load_weights(layer: Any, method: str, matrices: list[Tensor]) -> None:
    """The two methods that take only packed weights get random ones of the same shapes."""
    order = torch.arange(len(matrices[0]))
    if method not in ("RAWINT4_SFT", "MXFP4_SFT"):
        layer.load_weights_from_tensors(*matrices, order)
        return
    packed = {}
    for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
        packed[f"{name}_proj"] = torch.randint(256, matrix[..., ::2].shape, dtype=torch.uint8)
        packed[f"{name}_scale"] = matrix.new_full(matrix[..., ::32].shape, 2**-8)
    if method == "RAWINT4_SFT":
        layer.load_rawint4_weights(SimpleNamespace(**packed, group_size=32), order)
    else:
        by_expert = {name.removesuffix("_proj"): [*stack] for name, stack in packed.items()}
        layer.load_mxfp4_weights(by_expert, order)


def kt_step(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    rank: int,
    method: str = "AMXBF16_SFT",
) -> Callable[[], Tensor]:
    """A forward and a backward pass, which gives the gradient of `x`.

    With a rank, the weights are frozen. Without one, the packed copies of the weights that it keeps
    would have to be made again after each update, which is not timed.
    """
    count, hidden, width = down.shape
    x, weights = x.detach(), weights.detach().float()
    KExpertsSFTBuffer.clear_cache()  # It would keep the last layer's widths.
    layer = KTMoEWrapper(
        layer_idx=0,
        num_experts=count,
        num_experts_per_tok=chosen.shape[1],
        hidden_size=hidden,
        moe_intermediate_size=width,
        gpu_experts_mask=None,
        cpuinfer_threads=torch.get_num_threads(),
        threadpool_count=1,
        weight_path="",
        chunked_prefill_size=len(x),
        method=method,
        mode="sft",
        lora_rank=rank,
        full_weight_grad=rank == 0,
        **{"swiglu_limit": 10.0, "group_size": 32, "zero_point": False}
        if method == "MXFP4_SFT"
        else {},
    )
    matrices = [*(half.contiguous() for half in gate_up.detach().chunk(2, 1)), down.detach()]
    load_weights(layer, method, matrices)
    if rank == 0:
        layer.init_full_weight_grad_buffers(*matrices)
    else:
        factors = []
        for _, rows, columns in (matrix.shape for matrix in matrices):
            factors += [
                x.new_empty(count, rank, columns).normal_(0, 0.02),
                x.new_zeros(count, rows, rank),
            ]
        layer.init_lora_weights(*factors, *map(torch.zeros_like, factors))

    def step() -> Tensor:
        layer.forward(x, chosen, weights)
        d_x, _ = layer.backward(x)
        layer.release_authoritative_optimizer_grads()
        return d_x

    return step
