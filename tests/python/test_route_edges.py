"""Routes at the edges of capacity, and many of them at once, through the expert layer."""

import math

import pytest
import torch
from layers import assert_same, random_layer, results
from turnout.torch import experts, route


@pytest.mark.parametrize("policy", ["choice", "position", "probs", "priority", "random"])
@pytest.mark.parametrize("factor", [0.01, 1, 100])
@pytest.mark.parametrize("tokens", [1, 3, 65])
def test_any_capacity_is_kept_and_dropped_routes_train_no_expert(tokens, factor, policy):
    logits = torch.randn(tokens, 4) + torch.tensor([2, 0, 0, 0])
    dropless = route(logits, 2, normalize=False)
    routing = route(logits, 2, normalize=False, capacity_factor=factor, drop_policy=policy)
    kept = routing.experts >= 0
    loads = routing.experts[kept].bincount(minlength=4)
    assert torch.equal(loads, dropless.counts.clamp(max=math.ceil(factor * tokens * 2 / 4)))
    if factor == 100:
        assert_same(routing, dropless)

    # Dropping a route is giving it no weight.
    layer = random_layer(tokens, count=4, top_k=2)
    got = results(experts, layer | {"chosen": routing.experts, "weights": routing.weights})
    want = results(
        experts, layer | {"chosen": dropless.experts, "weights": dropless.weights * kept}
    )
    torch.testing.assert_close(got, want)


def test_eight_routes_a_token_add_up_to_the_same_bits_every_time():
    layer = random_layer(200, 48, 24, 32, 8, dtype=torch.bfloat16)
    layer["chosen"] = torch.rand(200, 32).topk(8).indices
    want, threads = results(experts, layer), torch.get_num_threads()
    try:
        for repeat in range(50):
            torch.set_num_threads(1 + repeat % 4)
            assert_same(results(experts, layer), want)
    finally:
        torch.set_num_threads(threads)
