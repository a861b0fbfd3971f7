"""`MoE` over a Gloo group, beside one layer that has all the experts."""

import copy
import multiprocessing

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from turnout.torch import MoE, keep_experts_from_ddp

RANKS = 3
TOKENS = [17, 1, 0]
OPTIONS = [
    {},
    {"top_k": 3, "capacity_factor": 0.6, "normalize": True},
    {"force": "collapse"},
    {"expert_bias": True, "shared_width": 4, "residual": True},
]


def layers(**options):
    """7 experts are 3, 3 and 1."""
    for group in (None, distributed.group.WORLD):
        torch.manual_seed(0)
        yield MoE(8, 6, 7, group=group, **options)


def loss_of(layer, x):
    out, aux_loss, _ = layer(x)
    return (out * x.detach().cos()).sum() + aux_loss


def assert_same_gradients(spread, whole, own):
    for (name, ours), theirs in zip(spread.named_parameters(), whole.parameters(), strict=True):
        want = theirs.grad[own.start : own.stop] if name.startswith("experts.") else theirs.grad
        torch.testing.assert_close(ours.grad, want, msg=name)


def gradients_match(rank, options):
    whole, spread = layers(**options)
    inputs = [torch.randn(count, 8, requires_grad=True) for count in TOKENS]
    sum(loss_of(whole, x) for x in inputs).backward()
    x = inputs[rank].detach().requires_grad_()
    loss_of(spread, x).backward()
    torch.testing.assert_close(x.grad, inputs[rank].grad)
    for name, parameter in spread.named_parameters():
        if not name.startswith("experts."):
            distributed.all_reduce(parameter.grad)
    assert_same_gradients(spread, whole, spread.own_experts)
    with torch.no_grad():
        torch.testing.assert_close(spread.eval()(x)[0], whole.eval()(x)[0])
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(spread(x)[0], whole(x)[0], atol=0.01, rtol=0.02)


def ddp_averages_all_gradients_alike(rank):
    whole, spread = layers()
    inputs = torch.randn(RANKS, 5, 8)
    (sum(loss_of(whole, x) for x in inputs) / RANKS).backward()
    keep_experts_from_ddp(spread.requires_grad_(False))
    keep_experts_from_ddp(spread)
    spread = copy.deepcopy(spread).requires_grad_(True)
    spread.load_state_dict(whole.state_dict(), assign=True)
    wrapped = DistributedDataParallel(spread)
    loss_of(wrapped, inputs[rank]).backward()
    assert_same_gradients(spread, whole, spread.own_experts)
    inner = MoE(8, 6, 6, group=distributed.group.WORLD)
    keep_experts_from_ddp(inner)
    with pytest.raises(RuntimeError, match="keep_experts_from_ddp"):
        DistributedDataParallel(torch.nn.Sequential(inner))(inputs[rank])


def a_whole_state_loads(rank):
    whole, spread = layers()
    whole.experts.down_proj.data += torch.arange(7.0).view(7, 1, 1)
    spread.load_state_dict(whole.state_dict())
    assert torch.equal(spread.experts.down_proj, whole.experts.down_proj[3 * rank : 3 * rank + 3])
    spread.load_state_dict(spread.state_dict())
    states = [None] * RANKS
    distributed.all_gather_object(states, spread.state_dict())
    with pytest.raises(RuntimeError, match="not this process's experts"):
        spread.load_state_dict(states[rank - 1])
    x = torch.randn(4, 8)
    torch.testing.assert_close(torch.compile(spread, backend="eager")(x)[0], whole(x)[0])


def work(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    for options in OPTIONS:
        gradients_match(rank, options)
    ddp_averages_all_gradients_alike(rank)
    a_whole_state_loads(rank)
    with pytest.raises(ValueError, match="with none"):
        MoE(8, 6, 4, group=distributed.group.WORLD)
    distributed.barrier()


def test_a_group_computes_what_one_process_does(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with multiprocessing.get_context("spawn").Pool(RANKS) as pool:
        jobs = [pool.apply_async(work, (rank, tmp_path / "store")) for rank in range(RANKS)]
        for job in jobs:
            job.get(timeout=120)


def test_only_a_process_group_is_taken():
    with pytest.raises(TypeError, match="ProcessGroup"):
        MoE(8, 6, 4, group=2)
