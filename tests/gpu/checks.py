"""The GPU kernels beside float64. They need only PyTorch, so the bundle runs them too.

With no name, all the checks run. Each has a process of its own, because one illegal access spoils
every later call of a process.
"""

import argparse
import contextlib
import copy
import itertools
import random
import sys
import tempfile
import traceback
from unittest import mock

import torch
import turnout.torch
from dense_gate import dense_layer, dense_route, random_options
from jobs import parse_names, run_jobs, run_process
from layers import (
    LAYOUTS,
    TOLERANCE,
    assert_near,
    assert_same,
    random_layer,
    reference,
    results,
)
from torch import distributed
from turnout.torch import LoRA, MoE, _device, _jitter, experts, grouped_mm, route
from turnout.torch._fused import fused_forward
from turnout.torch._grouped_mm import multiply_into

BF16 = torch.bfloat16
ONE_ROUNDING, SUMMED_IN_F32 = 2**-8, 2e-5  # Both are relative to the largest value.
# Few rows and many take different kernels.
GROUP_SIZES = [[0, 1, 7, 0, 0, 65, 0], [300, 0, 129, 513], [0, 0], [5]]


class NeedsGpu(Exception):
    pass


@contextlib.contextmanager
def target(emulates=0, portable=False):
    """Gives the device. Every new tensor is filled with NaN, or the largest integer."""
    _device.choices.emulates, _device.choices.portable = emulates, portable
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.manual_seed(0)
    try:
        yield torch.device("cpu" if emulates else "cuda")
        turnout.torch.synchronize()
    finally:
        torch.use_deterministic_algorithms(False)
        vars(_device.choices).update(vars(_device.GpuChoices()))


@contextlib.contextmanager
def on_cpu_kernels():
    emulates, _device.choices.emulates = _device.choices.emulates, 0
    try:
        yield
    finally:
        _device.choices.emulates = emulates


@contextlib.contextmanager
def refused(words):
    said = ""
    try:
        yield
    except (TypeError, ValueError) as error:
        said = str(error)
    assert words in said, said


def widths(device):
    """Odd ones take the plain kernel. On a GPU, some pass two tiles each way."""
    return [
        (8, 8),
        (24, 40),
        (13, 5),
        *([(520, 328), (1024, 512)] if device.type == "cuda" else []),
    ]


def normal(device, *shape):
    return torch.randn(shape).to(device, BF16)


def cuts(sizes, device):
    ends = list(itertools.accumulate(sizes))
    parts = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
    return torch.tensor(ends, dtype=torch.int32, device=device), parts


def moved(value, device):
    if isinstance(value, LoRA):
        return LoRA(moved(value.a, device), moved(value.b, device), value.scale)
    if isinstance(value, torch.Tensor):
        return value.detach().to(device).requires_grad_(value.requires_grad)
    return value


def layer_on(device, tokens=70, hidden=24, width=40, dtype=BF16, **more):
    layer = random_layer(tokens, hidden, width, dtype=dtype, **more)
    return {name: moved(value, device) for name, value in layer.items()}


def capture(step):
    """The graph, and the results that its replays fill. `step` first runs once to warm up."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        return graph, step()


@contextlib.contextmanager
def never_waiting(device, apart_from):
    """The emulator's tensors are the host's, so there Python's ways of reading one are barred."""

    def barred(name):
        def read(tensor):
            assert tensor is apart_from, f"{name} would wait for the GPU"
            return getattr(torch._C.TensorBase, name)(tensor)

        return mock.patch.object(torch.Tensor, name, read)

    with contextlib.ExitStack() as stack:
        for name in ("item", "tolist", "cpu", "__bool__", "__int__", "__float__", "__index__"):
            stack.enter_context(barred(name))
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def check_forward_and_input_gradient(device):
    for sizes, (n, k), flips in itertools.product(GROUP_SIZES, widths(device), (True, False)):
        offs, parts = cuts(sizes, device)
        a = normal(device, sum(sizes) + 3, k)
        a[-3:] = torch.nan  # Past the last group.
        b = normal(device, len(sizes), n, k).mT if flips else normal(device, len(sizes), k, n)
        want = a.new_zeros(len(a), n, dtype=torch.float64)
        for part, matrix in zip(parts, b, strict=True):
            want[part] = a[part].double() @ matrix.double()
        assert_near([grouped_mm(a, b, offs)], [want], ONE_ROUNDING)


def check_weight_gradient(device):
    kinds = itertools.product((BF16, torch.float32), (False, True))
    for sizes, (n, k), (dtype, adds) in itertools.product(GROUP_SIZES, widths(device), kinds):
        offs, parts = cuts(sizes, device)
        d_out, x = (normal(device, sum(sizes) + 3, width) for width in (n, k))
        d_out[-3:] = x[-3:] = torch.nan
        before = normal(device, len(sizes), n, k).to(dtype)
        out = before.clone() if adds else torch.full_like(before, torch.nan)
        multiply_into(out, d_out.T, x, offs, adds)
        want = torch.stack([d_out[part].double().T @ x[part].double() for part in parts])
        want += before.double() * adds
        assert_near([out], [want], ONE_ROUNDING if dtype == BF16 else SUMMED_IN_F32)
        empty = [group for group, size in enumerate(sizes) if size == 0]
        assert torch.equal(out[empty].double(), want[empty])


def check_blocks_that_go_from_group_to_group(device):
    """With two SMs, each block takes many tiles."""
    if device.type != "cuda":
        raise NeedsGpu
    turnout.torch.reserve_sms(torch.cuda.get_device_properties(device).multi_processor_count - 2)
    check_forward_and_input_gradient(device)
    check_weight_gradient(device)


def check_any_layout_and_reserved_sms(device):
    offs, _ = cuts([9, 0, 300], device)
    a, b = normal(device, 309, 24), normal(device, 3, 24, 40)
    c = normal(device, 309, 16)

    def products(relay):
        return [grouped_mm(relay(a), relay(b), offs), grouped_mm(relay(a.T), relay(c), offs)]

    want = products(lambda each: each)
    for name in ("transposed", "reversed_axes", "every_other", "padded"):
        assert_near(products(LAYOUTS[name]), want, 2 * ONE_ROUNDING)
    turnout.torch.reserve_sms(17)
    assert_same(products(lambda each: each), want)


def check_expert_layer(device):
    large = [{"tokens": 700, "hidden": 264, "width": 136}] if device.type == "cuda" else []
    for case in [
        {},
        {"activation": "gelu", "rank": 8},
        {"activation": "gelu_tanh", "gated": False},
        {"activation": "relu2", "tokens": 1, "top_k": 1, "count": 1},
        {"tokens": 0},
        {"count": 130, "width": 8, "top_k": 8},
        {"hidden": 20, "width": 13},
        {"rank": 4},
        {"dtype": torch.float32, "rank": 3},
        {"dtype": torch.float16},
        *large,
    ]:
        layer = layer_on(device, **case)
        got = results(experts, layer)
        want = results(reference, {name: moved(value, "cpu") for name, value in layer.items()})
        assert_near([each.cpu() for each in got], want, TOLERANCE[layer["x"].dtype])
        for factor in (2, 0.5, 0):
            assert_same(results(experts, layer | {"save_factor": factor}), got)


def check_rows_that_no_route_has_are_defined(device):
    """They are among an operator's results, which a compiler's checks may read."""
    layer = layer_on(device, rank=8)
    adapters = [*layer["gate_up_lora"][:2], *layer["down_lora"][:2]]
    tensors = [*(layer[name] for name in ("x", "weights", "gate_up", "down")), *adapters]
    for saved_rows in (layer["chosen"].numel(), layer["chosen"].numel() - 1):
        options = "silu", True, float("inf"), 0.0, False, 1.0, 1.0
        found = fused_forward(*tensors, None, None, layer["chosen"], *options, saved_rows)
        assert all(each.isfinite().all() for each in found)


def check_float32_products(device):
    offs, parts = cuts([9, 0, 70], device)
    a, b = torch.randn(79, 24).to(device), torch.randn(3, 24, 40).to(device)

    def plainly(a, b):
        return torch.cat([a[part].double() @ b[i].double() for i, part in enumerate(parts)])

    operands = {"a": a.requires_grad_(), "b": b.requires_grad_()}
    got = results(lambda a, b: grouped_mm(a, b, offs), operands)
    assert_near(got, results(plainly, operands), TOLERANCE[torch.float32])


def check_float32_weights_under_autocast(device):
    layer = random_layer(33, 16, 24)
    with torch.autocast(device.type, BF16):
        got = results(experts, {name: moved(value, device) for name, value in layer.items()})
    assert got[-1].dtype == torch.float32
    assert_near([each.cpu() for each in got], results(reference, layer), TOLERANCE[BF16])


def check_bad_values_are_reported_and_not_followed(device):
    a, b = normal(device, 10, 8), normal(device, 2, 8, 8)
    for ends in ([7, 3], [4, 10**9], [-5, 2]):
        out = grouped_mm(a, b, torch.tensor(ends, device=device))
        with refused("offsets that fall or pass the rows"):
            turnout.torch.synchronize()
        assert not out.any()
    layer = layer_on(device)
    layer["chosen"][3, 1] = -1
    want = experts(**layer)
    for bad in (-2, 6, 2**40):
        layer["chosen"][3, 1] = bad
        got = experts(**layer)
        with refused(f"a route to expert {bad},"):
            turnout.torch.synchronize()
        assert_same([got], [want])
    counts = torch.tensor([4, -3], device=device)
    route(normal(device, 5, 2), 1, balance_loss="batch", previous_counts=counts)
    with refused("a negative count, -3,"):
        turnout.torch.synchronize()


def check_too_many_reserved_sms_are_refused(device):
    layer = layer_on(device)
    turnout.torch.reserve_sms(1000)
    with refused("1000 SMs cannot be reserved"):
        experts(**layer)
    turnout.torch.reserve_sms(0)


def check_graph_replays_with_other_routes(device):
    if device.type != "cuda":
        raise NeedsGpu
    layer = layer_on(device, 300)
    probe = torch.randn_like(layer["x"])
    inputs = [layer[name] for name in ("x", "weights", "gate_up", "down")]

    def step():
        out = experts(**layer)
        return [out.detach(), *torch.autograd.grad(out, inputs, probe)]

    graph, captured = capture(step)
    for last in (5, 1):
        layer["chosen"].random_(-1, last)
        graph.replay()
        assert_same(captured, step())


def route_outcome(logits, weights, routing):
    """From dense [tokens, experts] weights."""
    probe = (torch.arange(weights.numel()) * 7 % 13 - 6).view(weights.shape).to(weights) / 4
    loss = (weights * probe).sum() + 3 * routing.aux_loss + 0.5 * routing.z_loss
    found = [weights, routing.aux_loss, routing.z_loss, *torch.autograd.grad(loss, logits)]
    return [each.cpu() for each in (*found, routing.counts, torch.as_tensor(routing.dropped))]


def routed_on(device, logits, top_k, **options):
    logits = moved(logits, device)
    routing = route(logits, top_k, **{name: moved(each, device) for name, each in options.items()})
    chosen, weights = (each.view(-1, top_k) for each in routing[:2])
    # Column 0 takes the routes that go nowhere.
    dense = weights.new_zeros(len(chosen), logits.shape[-1] + 1).scatter(1, chosen + 1, weights)
    return route_outcome(logits, dense[:, 1:], routing)


def assert_routed_alike(got, want):
    for ours, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(ours, theirs.to(ours.dtype), rtol=1e-5, atol=1e-5)


def check_route(device):
    draw = random.Random(0)
    cases = [(shape, *random_options(draw)) for shape in [(1, 0), (1, 1), *[(2, 13)] * 30]]
    # On a GPU, more tokens than the grid has warps.
    many = (5, 2001) if device.type == "cuda" else (2, 5)
    cases += [(many, 32, 8, {}), (many, 512, 8, {"score": "sigmoid", "balance_loss": "sequence"})]
    for shape, count, top_k, options in cases:
        logits = torch.randn(*shape, count, requires_grad=True)
        if shape == many:  # No two are equal, which the reference would order in its own way.
            logits = (logits.argsort() * (6 / count) - 3).requires_grad_()
        elif draw.random() < 0.5:
            options["bias"] = 0.1 * torch.randn(count)
        if draw.random() < 0.5:
            options["mask"] = torch.rand(shape) < 0.7
        if options.get("balance_loss") == "batch":
            options["previous_counts"] = torch.randint(9, (count,))
        want = dense_route(logits, top_k, **options)
        got = routed_on(device, logits, top_k, **options)
        assert_routed_alike(got, route_outcome(logits, want.weights, want))
        assert_same(routed_on(device, logits, top_k, **options), got)


def check_random_numbers_are_the_cpus(device):
    logits = torch.randn(3000 if device.type == "cuda" else 40, 12, requires_grad=True)
    for options in [
        {"noise": "gaussian", "noise_scale": 10},
        {"noise": "gumbel_first"},
        {"noise": "gumbel_second"},
        {"drop_policy": "random", "capacity_factor": 0.6},
    ]:
        with on_cpu_kernels():
            want = routed_on("cpu", logits, 3, seed=2**62 + 1, **options)
        assert_routed_alike(routed_on(device, logits, 3, seed=2**62 + 1, **options), want)
    with on_cpu_kernels():
        want = _jitter.jitter(logits, 0.25, torch.tensor(7))
    got = _jitter.jitter(logits.to(device), 0.25, torch.tensor(7, device=device))
    assert_near([got.cpu()], [want], 2**-22)


def moe_outcome(layer, x, out, routing):
    loss = out.float().sin().sum() + routing.aux_loss + routing.z_loss
    return [out.detach(), *torch.autograd.grad(loss, [x, *layer.parameters()])]


def check_moe(device):
    for dtype, kind, options in [
        (BF16, {}, {}),
        (BF16, {"shared_width": 8, "residual": True}, {"score": "sigmoid"}),
        (torch.float32, {"shared_width": 5}, {"capacity_factor": 0.8, "drop_policy": "probs"}),
        (torch.float32, {"expert_bias": True}, {"groups": 2, "top_groups": 1}),
    ]:
        layer = MoE(16, 24, 6, dtype=dtype, **kind, **options)
        x, mask = torch.randn(2, 17, 16).to(dtype).requires_grad_(), torch.rand(2, 17) < 0.8
        dense = dense_layer(x, dict(layer.named_parameters()), 2, mask=mask, **options)
        want = moe_outcome(layer, x, *dense)
        layer, x = copy.deepcopy(layer).to(device), moved(x, device)
        out, _, routing = layer(x, mask.to(device))
        got = moe_outcome(layer, x, out, routing)
        assert_near([each.cpu() for each in got], want, TOLERANCE[dtype])


def training_step(device, **options):
    """A layer with all that a router remembers, its input, and a function that takes a step."""
    options |= {"bias_rate": 0.25, "balance_loss": "batch", "capacity_factor": 0.9}
    layer = MoE(16, 24, 6, shared_width=8, residual=True, **options).to(device, BF16)
    x = normal(device, 50, 16).requires_grad_()
    mask = (torch.rand(50) < 0.8).to(device)

    def step():
        out, _, routing = layer(x, mask)
        found = moe_outcome(layer, x, out, routing)
        layer.end_step()
        return [*found, routing.counts]

    return layer, x, step


def check_moe_never_waits(device):
    layer, x, step = training_step(device, jitter=0.1, noise="gaussian", drop_policy="random")
    with never_waiting(device, apart_from=layer.balance.passes):
        *_, counts = step()
        route(x, 2, noise="gumbel_first", seed=5)
    assert torch.equal(layer.balance.previous_counts, counts)
    assert torch.equal(layer.balance.bias, 0.25 * (counts.sum() - 6 * counts).sign())


def check_graph_replays_a_step_of_moe(device):
    if device.type != "cuda":
        raise NeedsGpu
    for options in ({}, {"expert_bias": True}):
        layer, x, step = training_step(device, **options)
        graph, captured = capture(step)
        for _ in range(2):
            x.detach().normal_()
            before = copy.deepcopy(layer.state_dict())
            graph.replay()
            got = [*captured, *(each.clone() for each in layer.buffers())]
            layer.load_state_dict(before)
            assert_same(got, [*step(), *layer.buffers()])


def check_graph_replays_draw_new_noise(device):
    if device.type != "cuda":
        raise NeedsGpu
    logits = torch.zeros(500, 8, device=device)
    graph, (drawn, seeded) = capture(
        lambda: [route(logits, 2, noise="gaussian", seed=seed).experts for seed in (None, 5)]
    )
    graph.replay()
    first = drawn.clone()
    graph.replay()
    assert not torch.equal(drawn, first)
    assert torch.equal(seeded, route(logits, 2, noise="gaussian", seed=5).experts)


def check_moe_over_a_process_group(device):
    """NCCL on a GPU. One process has no peers, but takes the same path."""

    def outcome(layer, x):
        out, aux_loss, _ = layer(x)
        (out.float().square().sum() + aux_loss).backward()
        found = [out, *(each.grad for each in layer.parameters()), layer.balance.counts.clone()]
        return [getattr(each, "to_local", each.detach)().cpu() for each in found]

    with tempfile.TemporaryDirectory() as folder:
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        try:
            for options in ({}, {"expert_bias": True, "shared_width": 8}):
                options |= {"bias_rate": 0.01, "dtype": BF16}
                whole, x = MoE(16, 24, 4, **options), normal("cpu", 50, 16)
                spread = MoE(16, 24, 4, group=distributed.group.WORLD, device=device, **options)
                spread.load_state_dict(copy.deepcopy(whole.state_dict()))
                with on_cpu_kernels():
                    want = outcome(whole, x)
                assert_near(outcome(spread, x.to(device)), want, TOLERANCE[BF16])
                spread.end_step()
                assert spread.balance.bias.any()
        finally:
            distributed.destroy_process_group()


CHECKS = {name[6:]: each for name, each in globals().copy().items() if name.startswith("check_")}


def run_here(name, emulates):
    """On the architecture's own kernels and then the portable ones. Returns whether both passed."""
    for portable in (False, True):
        try:
            with target(emulates, portable) as device:
                CHECKS[name](device)
            verdict = "emulated" if emulates else "passed"
        except NeedsGpu:
            verdict = "skipped"
        except Exception:
            traceback.print_exc()
            verdict = "FAILED"
        print(f"{verdict:9}{name}{', on the portable kernels' if portable else ''}", flush=True)
        if verdict == "FAILED":
            return False
    return True


def run_apart(name, options):
    command = [sys.executable, __file__, "--emulate", options.emulate, name]
    printed, cause = run_process(command, options.seconds)
    if cause and "FAILED" not in printed:
        printed += f"FAILED   {name}: {cause}"
    return cause is None, printed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", type=int, default=0, metavar="ARCHITECTURE", help="as 90")
    options = parse_names(parser, CHECKS)
    if len(options.names) == 1:
        return 0 if run_here(options.names[0], options.emulate) else 1
    return run_jobs(lambda name: run_apart(name, options), options.names)


if __name__ == "__main__":
    sys.exit(main())
