"""turnout.torch.experts against a float64 reference."""

import random

import pytest
import torch
from layers import (
    ACTIVATIONS,
    LAYOUTS,
    TOLERANCE,
    assert_near,
    assert_same,
    random_layer,
    reference,
    relaid,
    results,
    saved_bytes,
    trainable,
)
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts
from turnout.torch import LoRA, experts


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_random_layers_match_the_reference(dtype, activation):
    draw = random.Random(0).randint
    for gated, rank in [(True, 0), (False, 0), (True, 4), (False, 3)]:
        sizes = draw(9, 60), draw(8, 70), draw(8, 70), draw(1, 6), draw(1, 4)
        layer = random_layer(*sizes, dtype=dtype, activation=activation, gated=gated, rank=rank)
        got = results(experts, layer)
        assert {tensor.dtype for tensor in got} == {dtype}
        assert_near(got, results(reference, layer), TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"has_biases": True, "gated": False},
        {"limit": 0.5},
        {"has_biases": True, "limit": 0.7, "up_offset": 1, "interleaved": True, "rank": 2},
    ],
    ids=str,
)
def test_biases_and_clamps_match_the_reference_with_each_gradient_alone_too(dtype, options):
    layer = random_layer(dtype=dtype, activation="quick_gelu", **options)
    got, tensors = results(experts, layer), trainable(layer)
    assert_near(got, results(reference, layer), TOLERANCE[dtype])
    assert_same(results(experts, layer | {"save_factor": 0.4}), got)
    for tensor, gradient in zip(tensors, got[1:], strict=True):
        for other in tensors:
            other.requires_grad_(other is tensor)
        assert_same(results(experts, layer)[1:], [gradient])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"limit": 0}, "limit is 0"),
        ({"up_offset": torch.nan}, "up_offset is nan"),
        ({"gated": False, "interleaved": True}, "only for gated"),
        ({"down_bias": torch.zeros(5, 17)}, "down_bias"),
    ],
)
def test_a_bad_bias_or_clamp_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        experts(**random_layer(**options))


@pytest.mark.parametrize("size", [0, 1])
@pytest.mark.parametrize("axis", ["tokens", "hidden", "width", "count", "top_k"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_any_axis_may_be_empty_or_single(axis, size, dtype):
    layer = random_layer(**{axis: size}, rank=1, dtype=dtype)
    assert_near(results(experts, layer), results(reference, layer), TOLERANCE[dtype])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_layout_changes_no_bit(layout, dtype):
    layer = random_layer(rank=2, dtype=dtype)
    changed = {name: relaid(value, layout) for name, value in layer.items()}
    assert_same(results(experts, changed), results(experts, layer))


def test_broadcast_inputs_and_gradients():
    layer = random_layer()

    def summed(function):
        def run(**arguments):
            first = {name: value[:1].expand_as(value) for name, value in arguments.items()}
            return function(**first | {"chosen": layer["chosen"]}).sum()

        return run

    assert_near(results(summed(experts), layer), results(summed(reference), layer), 5e-6)


def test_leading_axes_and_other_integer_types():
    layer = random_layer(tokens=24)
    want = experts(**layer)
    batched = {name: layer[name].view(2, 3, 4, -1) for name in ("x", "chosen", "weights")}
    assert torch.equal(experts(**layer | batched), want.view(2, 3, 4, -1))
    assert torch.equal(experts(**layer | {name: layer[name][5] for name in batched}), want[5])
    for dtype in (torch.int32, torch.int16, torch.int8):
        assert torch.equal(experts(**layer | {"chosen": layer["chosen"].to(dtype)}), want)


def test_what_no_route_reaches_is_never_read():
    layer = random_layer(count=5)
    layer["chosen"][layer["chosen"] == 4] = -1
    layer["chosen"][0] = -1
    want = results(experts, layer)
    with torch.no_grad():
        layer["x"][0] = layer["gate_up"][4] = layer["down"][4] = torch.nan
        layer["weights"][layer["chosen"] == -1] = torch.nan
    assert_same(results(experts, layer), want)


def test_each_gradient_alone_is_as_it_is_with_all():
    layer = random_layer(rank=2)
    tensors, want = trainable(layer), results(experts, layer)[1:]
    for tensor, gradient in zip(tensors, want, strict=True):
        for other in tensors:
            other.requires_grad_(other is tensor)
        assert_same(results(experts, layer)[1:], [gradient])


def test_frozen_experts_get_no_gradient_buffer():
    layer = random_layer(tokens=4, hidden=128, width=128, count=16, rank=2)
    for name in ("gate_up", "down"):
        layer[name].requires_grad_(False)
    with torch.profiler.profile(profile_memory=True) as profile:
        results(experts, layer)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 0 < allocated < layer["down"].nbytes / 2


def test_the_backward_pass_needs_half_of_what_transformers_saves():
    sizes = {"hidden_size": 32, "moe_intermediate_size": 112, "num_experts": 8}
    theirs = Qwen3MoeExperts(Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm"))
    matrices = list(theirs.bfloat16().parameters())
    layer = random_layer(64, 32, 112, 8, 2, dtype=torch.bfloat16)
    routes = layer["x"], layer["chosen"].clamp(0, 7), layer["weights"]
    ours = saved_bytes(lambda: experts(*routes, *matrices), matrices)
    assert 0 < ours <= saved_bytes(lambda: theirs(*routes), matrices) / 2


def test_save_factor_trades_memory_and_changes_no_bit():
    layer = random_layer(tokens=20, dtype=torch.bfloat16, rank=2)
    want, everything = results(experts, layer), saved_bytes(lambda: experts(**layer))
    for factor in (0, 0.5, float("inf")):
        changed = layer | {"save_factor": factor}
        assert_same(results(experts, changed), want)
        spared = (1 - min(factor, 1)) * 60 * 26 * 2
        assert saved_bytes(lambda changed=changed: experts(**changed)) == everything - spared


def test_no_grad_and_inference_mode_give_the_same_bits():
    layer = random_layer(dtype=torch.bfloat16, rank=2)
    want = experts(**layer)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            got = experts(**layer | {"x": layer["x"].clone()})
        assert torch.equal(got, want)
        assert not got.requires_grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_multiplies_in_its_type_and_keeps_no_copy_of_the_weights(dtype):
    layer = random_layer(tokens=9, hidden=64, width=64, count=8, rank=2)
    with torch.autocast("cpu", dtype):
        got = results(experts, layer)
        kept = saved_bytes(lambda: experts(**layer), trainable(layer))
    assert [tensor.dtype for tensor in got] == [dtype] + [torch.float32] * 8
    assert_near(got, results(reference, layer), TOLERANCE[dtype])
    assert kept < layer["down"].nbytes / 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    layer = random_layer(dtype=torch.bfloat16)
    want = torch.autograd.grad(experts(**layer).square().sum(), trainable(layer))
    checkpoint(experts, *layer.values(), use_reentrant=reentrant).square().sum().backward()
    assert_same([tensor.grad for tensor in trainable(layer)], want)


def test_the_output_may_be_changed_in_place_and_differentiated_twice():
    layer = random_layer()
    out = experts(**layer).mul_(2).sum()
    first = torch.autograd.grad(out, trainable(layer), retain_graph=True)
    assert_same(torch.autograd.grad(out, trainable(layer)), first)


def test_second_derivatives():
    def penalty(function):
        def run(x, weights, **others):
            out = function(x=x, weights=weights * x[:, :3], **others)
            return torch.autograd.grad(out.square().sum(), x, create_graph=True)[0]

        return run

    layer = random_layer(rank=2)
    assert_near(results(penalty(experts), layer), results(penalty(reference), layer), 1e-5)


def test_forward_mode_and_function_transforms():
    layer = random_layer(rank=2)
    x, down = layer.pop("x"), layer.pop("down")

    def transformed(function):
        def run(x, down=down):
            return function(x=x, down=down, **layer)

        with forward_ad.dual_level():
            yield forward_ad.unpack_dual(run(forward_ad.make_dual(x, x.cos()))).tangent
        yield torch.func.jvp(run, (x, down), (x.sin(), down.sin()))[1]
        yield torch.vmap(torch.func.grad(lambda x: run(x).square().sum()))(torch.stack([x, -x]))

    assert_near(list(transformed(experts)), list(transformed(reference)), 5e-6)


def test_batched_gradients_work_and_nested_forward_mode_is_refused():
    layer = random_layer(tokens=2, hidden=4)
    x = layer.pop("x")
    got, want = (
        torch.autograd.functional.jacobian(lambda x, f=f: f(x=x, **layer), x, vectorize=True)
        for f in (experts, reference)
    )
    assert_near([got], [want], 5e-6)
    with pytest.raises(NotImplementedError, match="forward mode of forward mode"):
        torch.func.jacfwd(torch.func.jacfwd(lambda x: experts(x=x, **layer)))(x)


@pytest.mark.parametrize("name", ["x", "chosen", "weights", "gate_up", "down"])
def test_a_tensor_whose_memory_was_freed_is_refused(name):
    layer = random_layer()
    layer[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        experts(**layer)


def test_meta_tensors_give_shapes():
    layer = {name: value.to("meta") for name, value in random_layer().items()}
    assert experts(**layer).shape == (23, 18)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("x", lambda t: t.tolist(), "x must be a tensor"),
        ("x", lambda t: t.long(), "x is torch.int64"),
        ("x", lambda t: t.to_sparse(), "x is sparse"),
        ("x", lambda t: t[0, 0], "x is a scalar"),
        ("x", lambda t: t[1:], "chosen has shape .* each of x"),
        ("chosen", lambda t: t.float(), "chosen is torch.float32"),
        ("chosen", lambda t: t > 0, "chosen is torch.bool"),
        ("chosen", lambda t: t + 1, "chosen sends token .* to expert 6"),
        ("chosen", lambda t: t - 1, "chosen sends token .* to expert -2"),
        ("chosen", lambda t: t + 2**32, "chosen sends token 0"),
        ("weights", lambda t: t.T, "weights has shape"),
        ("weights", lambda t: t.to("meta"), "weights is on meta"),
        ("gate_up", lambda t: t.mT, r"gate_up has shape \[5, 18, 26\].*\[5, 26, 18\]"),
        ("gate_up", lambda t: t.to(torch.float8_e4m3fn), "gate_up is torch.float8"),
        ("down", lambda t: t[0], "down has shape"),
        ("down", lambda t: t.cfloat(), "down is torch.complex64"),
        ("down_lora", tuple, "down_lora must be"),
        ("down_lora", lambda t: LoRA(t.b, t.a), "down_lora.a has shape"),
        ("gate_up_lora", lambda t: LoRA(t.a[:, :1], t.b), "gate_up_lora.b has shape"),
        ("activation", lambda _: "swiglu", "activation is 'swiglu'"),
        ("gated", lambda _: "no", "gated must be"),
        ("save_factor", lambda _: float("nan"), "save_factor is nan"),
    ],
)
def test_bad_input_is_refused_by_name(name, change, words):
    for dtype in (torch.float32, torch.float64):
        layer = random_layer(rank=2, dtype=dtype)
        with pytest.raises((TypeError, ValueError), match=words):
            experts(**layer | {name: change(layer.get(name))})
