"""`MoE` over a Gloo group, beside one layer that has all the experts."""

import copy
import multiprocessing

import pytest
import torch
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from turnout.torch import MoE, keep_experts_from_ddp

pytestmark = pytest.mark.lengthy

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
        got, want = ours.grad, theirs.grad
        if name.startswith("experts."):
            got, want = got.to_local(), want[own.start : own.stop]
        torch.testing.assert_close(got, want, msg=name)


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
    for init_sync in (True, False):
        with pytest.raises(RuntimeError, match="keep_experts_from_ddp"):
            DistributedDataParallel(torch.nn.Sequential(inner), init_sync=init_sync)(inputs[rank])


def a_whole_state_loads(rank):
    whole, spread = layers()
    whole.experts.down_proj.data += torch.arange(7.0).view(7, 1, 1)
    spread.load_state_dict(whole.state_dict())
    own = spread.experts.down_proj.to_local()
    assert torch.equal(own, whole.experts.down_proj[3 * rank : 3 * rank + 3])
    spread.load_state_dict(spread.state_dict())
    states = [None] * RANKS
    distributed.all_gather_object(states, spread.state_dict())
    with pytest.raises(RuntimeError, match="not this process's experts"):
        spread.load_state_dict(states[rank - 1])
    x = torch.randn(4, 8)
    torch.testing.assert_close(torch.compile(spread, backend="eager")(x)[0], whole(x)[0])


def a_checkpoint_loads_on_fewer_processes(rank, folder):
    def state_of(layer, steps):
        optimizer = torch.optim.AdamW(layer.parameters())
        for _ in range(steps):
            for each in layer.parameters():
                each.grad = each.detach().cos()
            optimizer.step()
        weights, moments = get_state_dict(layer, optimizer)
        return {"weights": weights, "moments": moments["state"]}

    whole, spread = layers()
    checkpoint.save(state_of(spread, 2), checkpoint_id=folder)
    pair = distributed.new_group([1, 2])
    if rank > 0:
        state = state_of(MoE(8, 6, 7, group=pair), 1)
        checkpoint.load(state, checkpoint_id=folder, no_dist=True)
        state = tree_map_only(DTensor, DTensor.full_tensor, state)
        torch.testing.assert_close(state, state_of(whole, 2))


def work(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    for options in OPTIONS:
        gradients_match(rank, options)
    ddp_averages_all_gradients_alike(rank)
    a_whole_state_loads(rank)
    a_checkpoint_loads_on_fewer_processes(rank, store.with_name("checkpoint"))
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
