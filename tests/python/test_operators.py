"""The operators under PyTorch's own machinery: opcheck, the compiler, and threads."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layers import assert_near, assert_same, random_layer, relaid, results
from operators import FORMS, THREAD_COUNT, Calls, check_operators, operands
from turnout.torch import experts, grouped_mm


@pytest.mark.lengthy
def test_every_operator_passes_opcheck():
    transposed = {k: relaid(v, "transposed") for k, v in random_layer(rank=2).items()}
    with Calls() as calls:
        results(experts, random_layer(dtype=torch.bfloat16, save_factor=0.5))
        results(experts, transposed)
        experts(**random_layer(dtype=torch.float64))
        for form in FORMS:
            grouped_mm(**operands(form, torch.bfloat16))
    assert check_operators(calls.seen) == 4


@pytest.mark.lengthy
def test_one_compiled_graph_serves_any_number_of_tokens():
    def layer_then_product(x, down, **others):
        rows = experts(x=x, down=down, **others)
        return grouped_mm(rows, down, torch.tensor([0, 2, 3, 3, 7]))

    compiled = torch.compile(layer_then_product, fullgraph=True, dynamic=True)
    for tokens, stance in [(23, "default"), (40, "fail_on_recompile")]:
        layer = random_layer(tokens, rank=2, save_factor=0.5)
        with torch.compiler.set_stance(stance):
            got = results(compiled, layer)
        assert_near(got, results(layer_then_product, layer), 1e-6)


@pytest.mark.lengthy
def test_compiled_autocast_with_frozen_experts():
    layer = random_layer(rank=2)
    layer["gate_up"].requires_grad_(False)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(results(compiled, layer), results(experts, layer))


def test_calls_from_several_threads_do_not_disturb_each_other():
    layers = [random_layer(200, 64, 48) for _ in range(4)]
    want = [results(experts, layer) for layer in layers]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda layer: results(experts, layer), layers * 5))
    for ours, theirs in zip(got, want * 5, strict=True):
        assert_same(ours, theirs)


def test_another_thread_runs_during_a_kernel():
    from turnout import _core

    out, to_dlpack = torch.full((2048, 512), torch.nan), torch.utils.dlpack.to_dlpack
    given = torch.ones(2048, 2048), torch.ones(1, 2048, 512), torch.tensor([0, 2048]), out
    corners = out.numpy()[::2047, 0]
    worker = threading.Thread(target=_core.grouped_mm, args=(1, *map(to_dlpack, given), False))
    worker.start()
    states = set()
    while worker.is_alive():
        states.add(tuple(value == 2048 for value in corners.tolist()))
    assert (True, False) in states


@pytest.mark.parametrize("first", ["pass", "import turnout"])
@pytest.mark.lengthy
def test_the_kernels_run_on_pytorchs_threads(first):
    environment = os.environ | {"MKL_DYNAMIC": "false"}
    subprocess.run([sys.executable, "-c", first + THREAD_COUNT], check=True, env=environment)
