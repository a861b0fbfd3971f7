"""turnout.torch.route against other systems' recorded results and a dense reference."""

import json
import math
import random
import subprocess
import sys

import pytest
import torch
from dense_gate import dense_route, random_options
from layers import assert_same
from support import ROOT
from turnout.torch import route

# From DeepSpeed 0.19.6, Tutel 0.4 and Megatron-Core 0.20.0, each on one CPU rank.
RECORDED = [*map(json.loads, (ROOT / "tests/fixtures/routing.jsonl").read_text().splitlines())]


def spread_out(routing, count):
    """The weights as [tokens, experts]."""
    is_route = routing.experts.unsqueeze(-1) == torch.arange(count)
    return (is_route * routing.weights.unsqueeze(-1)).sum(-2).reshape(-1, count)


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["name"])
def test_presets_give_their_systems_results(case):
    logits, options = torch.tensor(case["logits"], requires_grad=True), case["options"]
    bias = {"bias": torch.tensor(options["bias"])} if "bias" in options else {}
    routing = route(logits, case["top_k"], **options | bias)
    tokens, count = logits.shape
    weights = spread_out(routing, count)
    probe = (torch.arange(tokens).unsqueeze(1) + 2.0 * torch.arange(count)).sin()
    (routing.aux_loss + (probe * weights).sum()).backward()
    got = routing._asdict() | {"weights": weights, "d_logits": logits.grad}
    for name in ("weights", "aux_loss", "z_loss", "d_logits"):
        if case.get(name) is not None:
            torch.testing.assert_close(got[name], torch.tensor(case[name]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_random_options_match_the_dense_reference(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    for shape in [(1, 0), (0, 4), (1, 1), (1, 3), (1, 65), *[(3, 7)] * 25]:
        count, top_k, options = random_options(draw)
        logits = torch.randn(*shape, count) + draw.choice([0, 6]) * (torch.arange(count) == 1)
        for name, tensor in [("mask", torch.rand(shape) < 0.7), ("bias", torch.randn(count) / 4)]:
            options |= {name: tensor} if draw.random() < 0.5 else {}
        if options.get("balance_loss") == "batch":
            options["previous_counts"] = torch.randint(draw.choice([1, 9]), (count,))
        if draw.random() < 0.15:
            options["force"] = draw.choice(["balance", "collapse"])
        got = route(logits.requires_grad_(), top_k, **options)
        want = dense_route(logits, top_k, **options)
        assert (got.counts.tolist(), got.dropped) == (want.counts.tolist(), want.dropped), options

        probe = torch.randn(want.weights.shape)
        pairs = [(spread_out(got, count), want.weights, probe)]
        pairs += [(got.aux_loss, want.aux_loss, None), (got.z_loss, want.z_loss, None)]
        for ours, theirs, d_out in pairs:
            d_ours, d_theirs = (
                torch.autograd.grad(y, logits, d_out, retain_graph=True)[0] for y in (ours, theirs)
            )
            for a, b in [(ours, theirs.float()), (d_ours, d_theirs)]:
                torch.testing.assert_close(
                    a, b, rtol=1e-5, atol=2e-6, msg=lambda m, o=options: f"{m} {o}"
                )


def everything(logits, top_k, **options):
    logits = logits.detach().requires_grad_()
    routing = route(logits, top_k, **options)
    (routing.weights.sin().sum() + routing.aux_loss + routing.z_loss).backward()
    return [*routing, logits.grad]


@pytest.mark.parametrize("policy", ["choice", "position", "probs", "priority", "random"])
def test_appended_padding_moves_nothing(policy):
    logits, options = torch.randn(30, 4), {"capacity_factor": 0.7, "drop_policy": policy, "seed": 3}
    padded = torch.cat([logits, torch.full((15, 4), torch.nan)])
    got = everything(padded, 2, mask=torch.arange(45) < 30, **options)
    assert got[5] > 0
    assert (got[0][30:] == -1).all()
    assert not got[1][30:].any()
    assert not got[-1][30:].any()
    assert_same([t[:30] if t.dim() == 2 else t for t in got], everything(logits, 2, **options))


def test_random_drops_are_even_and_follow_the_seed():
    def survivors(**more):
        options = {"capacity_factor": 1, "drop_policy": "random"} | more
        return route(torch.zeros(40, 4), 1, **options).experts[:, 0] == 0

    runs = torch.stack([survivors(seed=seed) for seed in range(4000)])
    assert (runs.sum(1) == 10).all()
    assert ((runs.double().mean(0) - 0.25).abs() < 0.03).all()  # 4.4 deviations.
    assert torch.equal(survivors(seed=5), runs[5])
    assert not torch.equal(survivors(), survivors())
    assert torch.equal(survivors(training=False), survivors(training=False))


@pytest.mark.parametrize("noise", ["gumbel_first", "gumbel_second"])
def test_gumbel_noise_samples_by_score_and_leaves_the_weights_alone(noise):
    scores = torch.tensor([0.15, 0.5, 0.05, 0.3])
    routing = route(scores.log().expand(20000, 4), 3, noise=noise, normalize=False, seed=1)
    place = int(noise == "gumbel_second")
    want = scores * torch.tensor([1, 1 - place, 1, 1])
    got = routing.experts[:, place].bincount(minlength=4) / 20000
    torch.testing.assert_close(got, want / want.sum(), rtol=0, atol=0.015)
    torch.testing.assert_close(routing.weights, scores[routing.experts])
    for row in routing.experts.unique(dim=0).tolist():
        sampled = row.pop(place)
        assert row == [expert for expert in (1, 3, 0, 2) if expert != sampled][:2]


def test_gaussian_noise_is_added_to_the_logits_and_repeats_in_the_backward_pass():
    logits = torch.randn(5000, 4, requires_grad=True)
    options = {"noise": "gaussian", "noise_scale": 2, "score": "sigmoid", "normalize": False}
    routing = route(logits, 4, **options)
    scores = spread_out(routing, 4)
    noise = scores.detach().logit() - logits
    assert noise.mean().abs() < 0.015
    assert noise.std().item() == pytest.approx(2 / 4, rel=0.02)
    scores.sum().backward()
    torch.testing.assert_close(logits.grad, scores * (1 - scores))


@pytest.mark.parametrize("noise", ["gumbel_first", "gumbel_second", "gaussian"])
def test_evaluation_has_no_noise_and_its_own_capacity(noise):
    logits, options = torch.randn(50, 4), {"noise": noise, "capacity_factor": 0.5}
    assert_same(
        everything(logits, 2, **options, eval_capacity_factor=math.inf, training=False),
        everything(logits, 2),
    )
    assert route(logits, 2, **options, training=False).dropped == 48
    assert route(logits, 2, **options, eval_capacity_factor=math.inf).dropped == 48


def test_tutels_capacity_may_be_zero():
    with pytest.warns(UserWarning, match="every route was dropped"):
        routing = route(torch.randn(8, 4), 2, preset="tutel", capacity_factor=0.4)
    assert (routing.dropped, routing.weights.abs().sum()) == (16, 0)


def test_scores_that_round_alike_are_still_ordered_by_their_logits():
    assert route(torch.tensor([-math.inf, -math.inf, 0, -120]), 2).experts.tolist() == [2, 3]
    assert route(torch.tensor([30.0, 40, 50]), 2, score="sigmoid").experts.tolist() == [2, 1]


def test_logits_of_any_type_and_layout_are_scored_in_float32():
    logits = torch.randn(6, 9).bfloat16().T
    assert_same(everything(logits, 2)[:-1], everything(logits.float().contiguous(), 2)[:-1])
    assert route(logits[0], 2).experts.shape == (2,)


def test_constant_weights_are_warned_of():
    with pytest.warns(UserWarning, match="only the auxiliary losses"):
        route(torch.randn(3, 4), 1, normalize=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"top_k": 7}, "top_k is 7"),
        ({"top_k": 0}, "top_k is 0"),
        ({"top_k": 1.5}, "top_k is 1.5"),
        ({"groups": 4, "top_groups": 1}, "groups is 4; it must divide"),
        ({"groups": 2}, "top_groups is not set"),
        ({"top_groups": 2}, "top_groups is 2; it cannot exceed"),
        ({"groups": 6, "top_groups": 1}, "top_groups is 1; .* cannot hold"),
        ({"groups": 2, "top_groups": 1, "group_best": 4}, "group_best is 4"),
        ({"group_best": 1}, "group_best is 1; it needs groups"),
        ({"min_capacity": -1}, "min_capacity is '-1'"),
        ({"capacity_factor": 0}, "capacity_factor is 0; .* tutel"),
        ({"capacity_factor": math.nan}, "capacity_factor is 'nan'"),
        ({"eval_capacity_factor": -1, "preset": "deepspeed"}, "eval_capacity_factor is -1"),
        ({"capacity": 2}, "capacity is not an option"),
        ({"drop_polcy": "probs"}, "did you mean drop_policy"),
        ({"preset": "fairscale"}, "preset is 'fairscale'"),
        ({"scale": 0}, "scale is '0'"),
        ({"normalize": "yes"}, "normalize is 'yes'"),
        ({"noise_scale": 1}, "noise_scale is 1; .* gaussian"),
        ({"noise": "gumbel_second", "top_k": 1}, "no second expert"),
        ({"noise": "gumbel_first", "bias": torch.zeros(6)}, "noise is .* bias"),
        ({"jitter": 0.01}, "jitter .* MoE"),
        ({"seed": -1}, "seed is -1"),
        ({"bias": torch.zeros(5)}, "bias has shape"),
        ({"mask": torch.ones(3)}, "mask is torch.float32"),
        ({"mask": torch.ones(4).bool()}, "mask has shape"),
        ({"balance_loss": "batch"}, "previous_counts and"),
        ({"balance_loss": "batch", "previous_counts": -torch.ones(6).long()}, "negative count"),
    ],
)
def test_impossible_options_are_refused_by_name(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        route(torch.randn(3, 6), **{"top_k": 2} | options)


def test_python_exits_quietly_after_routing():
    program = "import torch, turnout.torch; turnout.torch.route(torch.ones(1, 4), 2)"
    assert subprocess.check_output([sys.executable, "-c", program], stderr=subprocess.STDOUT) == b""
