"""turnout.torch.MoE against a dense one-hot layer."""

import copy
import multiprocessing
import random

import peft
import pytest
import torch
from dense_gate import dense_layer, random_options
from layers import assert_near, assert_same
from operators import Calls, check_operators
from torch.utils.checkpoint import checkpoint
from turnout.torch import MoE, _balance, _jitter


def with_gradients(layer, x, out, routing):
    loss = out.sin().sum() + routing.aux_loss + routing.z_loss
    return [out, loss, *torch.autograd.grad(loss, [x, *layer.parameters()])]


@pytest.mark.parametrize("seed", range(4))
def test_random_layers_match_the_dense_reference(seed):
    draw = random.Random(seed)
    for shape in [(1, 0), (1, 1), *[(2, 13)] * 14]:
        count, top_k, options = random_options(draw)
        options |= draw.choice([{}, {}, {}, {"force": "collapse"}])
        shared = draw.choice([{}, {"shared_width": 5}, {"shared_width": 5, "residual": True}])
        kind = draw.choice(
            [
                {},
                {"save_factor": 0.3},
                {"gated": False, "expert_bias": True, "activation": torch.relu},
            ]
        )
        layer = MoE(10, 7, count, top_k, bias_rate=0, **shared, **kind, **options)
        layer.balance.bias.normal_(0, 0.1)
        x = torch.randn(*shape, 10, requires_grad=True)
        mask = draw.choice([None, torch.rand(shape) < 0.7])
        out, _, routing = layer(x, mask)
        want = dense_layer(
            x,
            dict(layer.named_parameters()),
            top_k,
            kind.get("activation", torch.nn.functional.silu),
            mask,
            bias=layer.balance.bias,
            previous_counts=layer.balance.previous_counts,
            **options,
        )
        for ours, theirs in zip(
            with_gradients(layer, x, out, routing), with_gradients(layer, x, *want), strict=True
        ):
            torch.testing.assert_close(ours, theirs.float(), rtol=1e-5, atol=1e-5)


def test_top_k_and_capacity_change_for_one_call():
    layer, x = MoE(8, 6, 4, 2, capacity_factor=2, eval_capacity_factor=3).eval(), torch.randn(20, 8)
    other = MoE(8, 6, 4, 3, capacity_factor=0.4)
    other.load_state_dict(layer.state_dict())
    before = layer(x)[0]
    assert torch.equal(layer(x, top_k=3, capacity_factor=0.4)[0], other(x)[0])
    assert torch.equal(layer(x)[0], before)


def test_padding_may_hold_anything():
    layer, x = MoE(8, 6, 4, shared_width=3, residual=True, jitter=0.1), torch.randn(6, 8)
    x[4:] = torch.nan
    out, _, routing = layer(x.requires_grad_(), torch.tensor([1, 1, 1, 1, 0, 0]))
    assert not out[4:].any()
    assert all(t.isfinite().all() for t in with_gradients(layer, x, out, routing))


def test_jitter_is_uniform_in_training_and_absent_in_evaluation():
    x = torch.ones(300, 100, requires_grad=True)
    factors = _jitter.jitter(x, 0.01, torch.tensor(7))
    assert 0.99 <= factors.min() < 0.9901 < 1.0099 < factors.max() <= 1.01
    assert factors.std().item() == pytest.approx(0.01 / 3**0.5, rel=0.02)
    assert torch.equal(torch.autograd.grad(factors.sum(), x)[0], factors)
    layer = MoE(100, 4, 4, jitter=0.01)
    assert not torch.equal(layer(x)[0], layer(x)[0])
    assert torch.equal(layer.eval()(x)[0], layer(x)[0])


def one_step(layer, call):
    """Two micro-batches with an evaluation between them."""
    torch.manual_seed(1)
    total = 0
    for x in torch.randn(2, 30, 8, requires_grad=True).unbind():
        out, aux_loss, counts = call(x.detach().requires_grad_())
        (out.square().sum() + aux_loss).backward()
        total += counts
        with torch.no_grad():
            layer.eval()(x)
        layer.train()
    layer.end_step()
    assert total.sum() == 2 * 30 * 2
    assert torch.equal(layer.balance.previous_counts, total)
    assert torch.equal(layer.balance.bias, 0.25 * (total.float().mean() - total).sign())
    return [total, *(parameter.grad for parameter in layer.parameters())]


def flat(layer):
    def call(x):
        out, aux_loss, routing = layer(x)
        return out, aux_loss, routing.counts

    return call


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputing_repeats_the_noise_and_counts_nothing_twice(reentrant):
    noisy = {"noise": "gaussian", "jitter": 0.3, "capacity_factor": 0.8, "drop_policy": "random"}
    layer = MoE(8, 6, 4, bias_rate=0.25, balance_loss="batch", **noisy)
    twin = copy.deepcopy(layer)
    got = one_step(twin, lambda x: checkpoint(flat(twin), x, use_reentrant=reentrant))
    assert_same(got, one_step(layer, flat(layer)))


def test_it_compiles_into_one_graph():
    layer = MoE(8, 6, 4, bias_rate=0.25, balance_loss="batch", shared_width=3, residual=True)
    twin = copy.deepcopy(layer)
    assert_near(
        one_step(twin, torch.compile(flat(twin), fullgraph=True)),
        one_step(layer, flat(layer)),
        1e-5,
    )
    noisy = MoE(8, 6, 4, preset="deepspeed", jitter=0.1, noise="gumbel_second")
    compiled = torch.compile(noisy, fullgraph=True, backend="aot_eager")
    for tokens, top_k, factor in [(9, 2, 1.0), (14, 3, 0.5), (20, 2, 0.75)]:
        x, outputs = torch.randn(tokens, 8), []
        for function in (compiled, noisy):
            torch.manual_seed(tokens)
            outputs.append(function(x, top_k=top_k, capacity_factor=factor)[0])
        assert_same(outputs[:1], outputs[1:])


def test_its_operators_pass_opcheck():
    layer = MoE(8, 6, 4, jitter=0.1, bias_rate=0.1, balance_loss="sequence", capacity_factor=0.5)
    with Calls() as calls:
        layer(torch.randn(2, 5, 8, requires_grad=True), torch.rand(2, 5) < 0.8)[0].sum().backward()
    assert check_operators(c for c in calls.seen if "experts" not in c[0].name()) == 4


def test_router_state_keeps_its_precision_and_is_saved():
    layer = MoE(8, 6, 4, bias_rate=0.001, force="collapse")
    layer.balance.bias.fill_(7.0001)
    out, _, routing = layer.bfloat16()(torch.randn(5, 8).bfloat16())
    out.sum().backward()
    layer.end_step()
    assert (out.dtype, routing.weights.dtype) == (torch.bfloat16, torch.float32)
    want = torch.tensor(7.0001) + torch.tensor([-0.001, -0.001, 0.001, 0.001])
    assert torch.equal(layer.state_dict()["balance.bias"], want)


def test_autocast_leaves_the_router_in_float32():
    layer, x = MoE(8, 6, 4, shared_width=3), torch.randn(20, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out, _, routing = layer(x)
    assert out.dtype == torch.bfloat16
    assert_same(routing, layer(x)[2])


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_made_on_the_meta_device_trains_as_its_source_does(assign):
    options = {"bias_rate": 0.25, "balance_loss": "batch"}
    source, layer = MoE(8, 6, 4, **options), MoE(8, 6, 4, device="meta", **options)
    state = copy.deepcopy(source.state_dict()) | {"balance.bias": torch.zeros(4).bfloat16()}
    (layer if assign else layer.to_empty(device="cpu")).load_state_dict(state, assign=assign)
    assert_same(one_step(layer, flat(layer)), one_step(source, flat(source)))


def test_a_step_without_passes_keeps_the_last_counts():
    layer = MoE(8, 6, 4, bias_rate=0.25, balance_loss="batch")
    one_step(layer, flat(layer))
    before = copy.deepcopy(list(layer.buffers()))
    layer.end_step()
    assert_same(list(layer.buffers()), before)


def test_adapters_reach_the_router():
    model = torch.nn.Sequential(MoE(8, 6, 4, shared_width=3, residual=True))
    config = peft.LoraConfig(r=2, target_modules=["gate", "coefficient"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)(torch.randn(9, 8))[0].square().sum().backward()
    assert [p.grad.any() for p in model.parameters() if p.requires_grad] == [True] * 4


def balance_after_a_step(rank=None, store=None):
    """Of four micro-batches, a rank takes every other one."""
    torch.manual_seed(0)
    model = layer = MoE(8, 6, 4, bias_rate=0.25, balance_loss="batch")
    batches = torch.randn(4, 30, 8)
    if rank is not None:
        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        model, batches = torch.nn.parallel.DistributedDataParallel(layer), batches[rank::2]
    for x in batches:
        model(x)[0].sum().backward()
    layer.end_step()
    return layer.balance.bias.tolist(), layer.balance.previous_counts.tolist()


def test_two_processes_balance_as_one_does(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        ranks = pool.starmap_async(balance_after_a_step, [(r, tmp_path / "store") for r in (0, 1)])
        assert ranks.get(timeout=300) == [balance_after_a_step()] * 2


def test_a_forgotten_end_step_is_warned_of(monkeypatch):
    monkeypatch.setattr(_balance, "_MOST_PASSES_IN_A_STEP", 1)
    with pytest.warns(UserWarning, match="end_step"):
        MoE(8, 6, 4, bias_rate=0.1)(torch.randn(3, 8))[0].sum().backward()


def test_experts_with_biases_recompute_to_the_same_bits():
    saving, recomputing = (MoE(10, 7, 4, expert_bias=True, save_factor=each) for each in (2, 0))
    recomputing.load_state_dict(saving.state_dict())
    x = torch.randn(13, 10)
    for layer in (saving, recomputing):
        layer(x)[0].square().sum().backward()
    for want, got in zip(saving.parameters(), recomputing.parameters(), strict=True):
        assert want.grad.any()
        assert torch.equal(got.grad, want.grad)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"top_k": 5}, "top_k is 5"),
        ({"width": 0}, "width is 0"),
        ({"residual": True}, "shared_width is 0"),
        ({"shared_width": -1}, "shared_width is '-1'"),
        ({"jitter": 1}, "jitter is '1'"),
        ({"bias_rate": -1}, "bias_rate is -1"),
        ({"activation": "relu"}, "activation is 'relu'"),
        ({"activation": torch.relu, "save_factor": 0}, "save_factor"),
        ({"groups": 3, "top_groups": 1}, "groups is 3"),
        ({"use_tutel": True}, "use_tutel is not an option"),
        ({"hidden": 9}, "x has shape"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, words):
    with pytest.raises(ValueError, match=words):
        MoE(**{"hidden": 8, "width": 6, "experts": 4} | options)(torch.randn(3, 8))
