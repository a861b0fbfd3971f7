"""The GPU kernels beside float64. They need only PyTorch, so the bundle runs them too.

python checks.py [--emulate ARCHITECTURE] [NAME ...]
"""

import argparse
import contextlib
import copy
import itertools
import sys
import tempfile
import traceback

import torch
import turnout.torch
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
from turnout.torch import LoRA, MoE, _device, experts, grouped_mm
from turnout.torch._grouped_mm import multiply_into

BF16 = torch.bfloat16
ONE_ROUNDING, SUMMED_IN_F32 = 2**-8, 2e-5  # Of the largest value.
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
    """On a GPU, also past two tiles each way."""
    return [(8, 8), (24, 40), *([(520, 328), (1024, 512)] if device.type == "cuda" else [])]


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


def layer_on(device, tokens=70, hidden=24, width=40, **more):
    layer = random_layer(tokens, hidden, width, dtype=BF16, **more)
    return {name: moved(value, device) for name, value in layer.items()}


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
        *large,
    ]:
        layer = layer_on(device, **case)
        got = results(experts, layer)
        want = results(reference, {name: moved(value, "cpu") for name, value in layer.items()})
        assert_near([each.cpu() for each in got], want, TOLERANCE[BF16])
        for factor in (2, 0.5, 0):
            assert_same(results(experts, layer | {"save_factor": factor}), got)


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


def check_what_is_unsupported_is_refused(device):
    with refused("multiple of 8"):
        experts(**layer_on(device, hidden=20))
    with refused("multiple of 8"):
        experts(**layer_on(device, rank=4))
    layer = layer_on(device)
    with refused("in bfloat16, not torch.float32"):
        experts(**layer | {"x": layer["x"].float()})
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

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    for last in (5, 1):
        layer["chosen"].random_(-1, last)
        graph.replay()
        assert_same(captured, step())


def check_moe_over_a_process_group(device):
    """NCCL on a GPU. One process has no peers, but takes the same path."""

    def outcome(layer, x):
        out, aux_loss, _ = layer(x)
        (out.float().square().sum() + aux_loss).backward()
        found = [out, *(each.grad for each in layer.parameters()), layer.balance.counts.clone()]
        return [each.cpu() for each in found]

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", type=int, default=0)
    parser.add_argument("names", nargs="*", default=list(CHECKS))
    options = parser.parse_args()
    failures = 0
    for portable, name in itertools.product((False, True), options.names):
        try:
            with target(options.emulate, portable) as device:
                CHECKS[name](device)
            verdict = "emulated" if options.emulate else "passed"
        except NeedsGpu:
            verdict = "skipped"
        except Exception:
            traceback.print_exc()
            verdict, failures = "FAILED", failures + 1
        print(f"{verdict:9}{name}{', on the portable kernels' if portable else ''}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
