"""checks.py on the emulator, and on a GPU if there is one."""

import inspect
import os
import subprocess
import sys

import checks
import pytest
import torch
import transformers
import turnout.hf
from checks import BF16, CHECKS, refused, target
from layers import TOLERANCE, assert_near
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

TARGETS = {f"emulated sm_{each}": {"emulates": each} for each in (86, 90, 100)}
if torch.cuda.is_available():
    TARGETS |= {"GPU": {}, "GPU, portable": {"portable": True}}
# scripts/gpu-check runs those that the emulator cannot.
CASES = [
    pytest.param(name, where, id=f"{name}-{label}")
    for name, check in CHECKS.items()
    for label, where in TARGETS.items()
    if "emulates" not in where or "raise NeedsGpu" not in inspect.getsource(check)
]


@pytest.mark.parametrize(("name", "where"), CASES)
def test_check(name, where):
    with target(**where) as device:
        CHECKS[name](device)


@pytest.mark.parametrize("where", TARGETS.values(), ids=list(TARGETS))
def test_the_plugin(where):
    config = transformers.Qwen3MoeConfig(hidden_size=16, moe_intermediate_size=24, num_experts=4)
    module = Qwen3MoeExperts(config)
    for parameter in module.parameters():
        parameter.data = (0.2 * torch.randn(parameter.shape)).to(BF16).double()
    x, chosen, weights = torch.randn(9, 16).to(BF16), torch.randint(4, (9, 2)), torch.rand(9, 2)
    config._experts_implementation = "eager"
    want = module(x.double(), chosen, weights.double())
    config._experts_implementation = turnout.hf._plugin.NAME
    with target(**where) as device:
        got = module.to(device, BF16)(x.to(device), chosen.to(device), weights.to(device))
    assert_near([got.cpu()], [want], TOLERANCE[BF16])


def test_an_old_gpu_is_refused():
    with refused("compute capability 7.5"), target(75) as device:
        CHECKS["expert_layer"](device)


def run_checks(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [sys.executable, checks.__file__, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


def test_the_checks_are_listed():
    assert run_checks("--list").stdout.split() == list(CHECKS)


def test_a_check_that_fails_does_not_stop_the_next():
    names = "random_numbers_are_the_cpus", "float32_products"
    run = run_checks("--emulate", "90", *names, TURNOUT_EMULATOR="broken=JitterRows")
    assert run.returncode == 1
    assert f"FAILED   {names[0]}" in run.stdout
    assert f"emulated {names[1]}" in run.stdout
