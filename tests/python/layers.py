"""Random expert layers, and what they should compute."""

import torch
from torch.nn import functional
from turnout.torch import LoRA

ACTIVATIONS = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.clamp(min=0) ** 2,
    "quick_gelu": lambda x: x / (1 + (-1.702 * x).exp()),
}
# Tolerances are relative to the largest value. A layer's result has been rounded about four times.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def random_layer(tokens=23, hidden=18, width=13, count=5, top_k=3, *, dtype=torch.float32, **more):
    """Keyword arguments for `experts`. Some routes are missing, written both ways."""
    rank, has_biases = more.pop("rank", 0), more.pop("has_biases", False)
    columns = width * (2 if more.get("gated", True) else 1)

    def normal(*shape):
        return (torch.randn(shape) / max(shape[-1], 1) ** 0.5).to(dtype).requires_grad_()

    layer = {
        "x": torch.randn(tokens, hidden).to(dtype).requires_grad_(),
        "chosen": torch.randint(-1, count + 1, (tokens, top_k)),
        "weights": normal(tokens, top_k),
        "gate_up": normal(count, columns, hidden),
        "down": normal(count, hidden, width),
    }
    if rank:
        layer["gate_up_lora"] = LoRA(normal(count, rank, hidden), normal(count, columns, rank), 0.7)
        layer["down_lora"] = LoRA(normal(count, rank, width), normal(count, hidden, rank), 1.5)
    if has_biases:
        layer |= {"gate_up_bias": normal(count, columns), "down_bias": normal(count, hidden)}
    return layer | more


def reference(x, chosen, weights, gate_up, down, activation="silu", gated=True, **more):
    """In float64, with every token through every expert and the adapters merged."""

    def merged(weight, lora):
        return weight.double() + (lora.scale * lora.b.double() @ lora.a.double() if lora else 0)

    rows = torch.einsum("th,eih->tei", x.double(), merged(gate_up, more.get("gate_up_lora")))
    width, limit = down.shape[2], more.get("limit", torch.inf)
    rows = rows + more.get("gate_up_bias", 0)
    if more.get("interleaved"):
        rows = rows.unflatten(-1, (width, 2)).mT.flatten(-2)
    up = rows[..., width:].clamp(-limit, limit) + more.get("up_offset", 0) if gated else 1
    rows = ACTIVATIONS[activation](rows[..., :width].clamp(max=limit)) * up
    rows = torch.einsum("tei,ehi->teh", rows, merged(down, more.get("down_lora")))
    rows = rows + more.get("down_bias", 0)
    is_chosen = chosen.unsqueeze(-1) == torch.arange(len(down))
    return torch.einsum("tke,tk,teh->th", is_chosen.double(), weights.double(), rows)


def trainable(arguments):
    values = [v for a in arguments.values() for v in (a if isinstance(a, LoRA) else [a])]
    return [v for v in values if isinstance(v, torch.Tensor) and v.requires_grad]


def results(function, arguments):
    """The output and every gradient."""
    out = function(**arguments)
    probe = (torch.arange(out.numel()) * 7 % 13 - 6).reshape(out.shape) / 4
    return [out, *torch.autograd.grad(out, trainable(arguments), probe.to(out))]


def assert_near(got, want, tolerance):
    for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        scale = theirs.abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(
            ours.double(),
            theirs.double(),
            rtol=0,
            atol=tolerance * scale,
            msg=lambda message, index=index: f"result {index}: {message}",
        )


def assert_same(got, want):
    assert_near(got, want, 0)


def saved_bytes(function, apart_from=()):
    """What autograd holds for the backward pass."""
    held = {}

    def keep(tensor):
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        function()
    for tensor in apart_from:
        held.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in held.values())


def _misaligned(tensor):
    memory = bytearray(tensor.numel() * tensor.element_size() + 1)
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape).copy_(tensor)


def _reversed_axes(tensor):
    axes = list(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


# Each keeps a tensor's values and changes how they are stored.
LAYOUTS = {
    "transposed": lambda t: t.mT.contiguous().mT if t.dim() > 1 else t,
    "reversed_axes": _reversed_axes,
    "every_other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "padded": lambda t: functional.pad(t, (3, 2))[..., 3:-2],
    "negated_lazily": lambda t: torch._neg_view(-t),
    "misaligned": _misaligned,
    "parameter": lambda t: torch.nn.Parameter(t, t.is_floating_point()),
}


def relaid(value, layout):
    if isinstance(value, LoRA):
        return LoRA(relaid(value.a, layout), relaid(value.b, layout), value.scale)
    return LAYOUTS[layout](value.detach()).requires_grad_(value.requires_grad)
