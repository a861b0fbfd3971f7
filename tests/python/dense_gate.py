"""A router in float64 on dense [tokens, experts] masks, one rule at a time."""

import math
from fractions import Fraction
from typing import NamedTuple

import torch
from torch.nn import functional


class DenseRouting(NamedTuple):
    weights: torch.Tensor  # [tokens, experts]
    aux_loss: torch.Tensor
    z_loss: torch.Tensor
    counts: torch.Tensor
    dropped: int


def _within_best_groups(keys, groups, top_groups, group_best):
    by_group = keys.unflatten(1, (groups, -1))
    best = by_group.topk(group_best).values.sum(-1).topk(top_groups).indices
    is_allowed = functional.one_hot(best, groups).sum(1).bool()
    return by_group.where(is_allowed[..., None], -math.inf).flatten(1)


def _survivors(ids, weights, scores, real, capacity, policy):
    rank = {
        "choice": lambda t, j: (j, t),
        "position": lambda t, j: t,
        "probs": lambda t, j: (-weights[t, ids[t][j]].item(), t),
        "priority": lambda t, j: (j, -scores[t, ids[t]].max().item(), t),
    }[policy]
    routes = [(t, j) for t, row in enumerate(ids) for j in range(len(row)) if real[t]]
    kept = torch.zeros_like(scores)
    for t, j in sorted(routes, key=lambda route: rank(*route)):
        kept[t, ids[t][j]] = kept[:, ids[t][j]].sum() < capacity
    return kept


def _balance(probabilities, load, real):
    shares = load / load.sum() if load.sum() else torch.ones_like(load) / len(load)
    return len(load) * (shares * probabilities[real].sum(0)).sum() / max(real.sum(), 1)


def dense_route(logits, top_k, mask=None, bias=None, previous_counts=None, **options):
    get, (length, count) = options.get, logits.shape[-2:]
    logits = logits.double().reshape(-1, count)
    real = torch.ones(len(logits), dtype=torch.bool) if mask is None else mask.flatten()
    scores = logits.sigmoid() if get("score") == "sigmoid" else logits.softmax(1)

    keys = scores.detach() + (0 if bias is None else bias)
    if "groups" in options:
        keys = _within_best_groups(keys, get("groups"), get("top_groups"), get("group_best", 2))
    ids = keys.topk(top_k).indices
    if get("force"):
        ids = torch.arange(ids.numel()).view(ids.shape) % (
            count if get("force") == "balance" else top_k
        )
    one_hot = functional.one_hot(ids, count).double() * real[:, None, None]
    asked = kept = one_hot.sum(1)

    def normalized(over):
        total = (scores * over).sum(1, keepdim=True)
        return scores / total.where(total > 0, 1) if get("normalize", top_k > 1) else scores

    if "capacity_factor" in options:
        even = Fraction(int(real.sum()) * top_k, count)
        capacity = max(
            math.ceil(even * Fraction(str(get("capacity_factor")))), get("min_capacity", 0)
        )
        ranked = scores if get("normalize_after_drop") else normalized(asked)
        policy = get("drop_policy", "choice")
        kept = _survivors(ids.tolist(), ranked, scores.detach(), real, capacity, policy)
    weights = normalized(kept if get("normalize_after_drop") else asked) * kept * get("scale", 1)

    probabilities = scores / scores.sum(1, keepdim=True)
    if get("balance_loss") == "sequence":
        parts = zip(*(t.split(max(length, 1)) for t in (probabilities, asked, real)), strict=True)
        losses = [_balance(p, a.sum(0), r) for p, a, r in parts if r.any()]
        aux_loss = sum(losses, 0 * logits.sum()) / max(len(losses), 1)
    else:
        loads = {"first_choice": one_hot[:, 0].sum(0), "batch": previous_counts}
        aux_loss = _balance(
            probabilities, loads.get(get("balance_loss"), asked.sum(0)).double(), real
        )
    z_loss = logits.logsumexp(1)[real].square().sum() / max(real.sum(), 1)
    return DenseRouting(weights, aux_loss, z_loss, asked.sum(0).long(), int((asked - kept).sum()))


def dense_layer(x, parameters, top_k, function=functional.silu, mask=None, **options):
    """A whole layer, with every token through every expert. `parameters` has MoE's names."""
    named = {name: tensor.double() for name, tensor in parameters.items()}
    x = x.double()
    routing = dense_route(x @ named["gate.weight"].T, top_k, mask, **options)
    rows = x.reshape(-1, x.shape[-1])

    def outputs(stack):
        inner = torch.einsum("th,eih->tei", rows, named[f"{stack}.gate_up_proj"])
        inner = inner + named.get(f"{stack}.gate_up_proj_bias", 0)
        width = named[f"{stack}.down_proj"].shape[2]
        inner = function(inner[..., :width]) * (inner[..., width:] if inner.shape[2] > width else 1)
        out = torch.einsum("tei,ehi->teh", inner, named[f"{stack}.down_proj"])
        return out + named.get(f"{stack}.down_proj_bias", 0)

    out = (routing.weights[..., None] * outputs("experts")).sum(1)
    if "shared_experts.down_proj" in named:
        shares = torch.ones(2)
        if "coefficient.bias" in named:
            shares = (rows @ named["coefficient.weight"].T + named["coefficient.bias"]).softmax(1)
        out = shares[..., :1] * out + shares[..., 1:] * outputs("shared_experts")[:, 0]
    return out.view(x.shape) * (1 if mask is None else mask[..., None]), routing


def random_options(draw):
    """The number of experts, top_k, and options for `route`."""
    groups, size = draw.randint(1, 3), draw.randint(2, 4)
    top_groups = draw.randint(1, groups)
    offers = [
        {"score": "sigmoid"},
        {"normalize": draw.random() < 0.5},
        {"normalize_after_drop": True},
        {"scale": 2.5},
        {"groups": groups, "top_groups": top_groups, "group_best": draw.randint(1, size)},
        {"capacity_factor": draw.choice([0.01, 0.5, 0.7, 1, 1.25, 100])},
        {"capacity_factor": 0.8, "min_capacity": draw.randint(0, 5)},
        {"drop_policy": draw.choice(["position", "probs", "priority"])},
        {"balance_loss": draw.choice(["first_choice", "sequence", "batch"])},
    ]
    options = {k: v for offer in offers if draw.random() < 0.55 for k, v in offer.items()}
    top_k = draw.randint(1, top_groups * size)
    if top_k == 1:  # Equal weights would leave "probs" to rounding.
        options["normalize"] = False
    return groups * size, top_k, options
