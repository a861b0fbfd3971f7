"""PyTorch's own calls on a model with sharded experts, beside one process that has them all."""

import copy
import importlib.util
import io
import math
import multiprocessing
import traceback
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from torch.testing import assert_close
from turnout.torch import MoE, _shard_file, keep_experts_from_ddp

pytestmark = pytest.mark.lengthy

RANKS = 2
KINDS = [{}, {"foreach": True}, {"fused": True}]


class Model(nn.Module):
    """3 experts are 2 and 1, and a single one would broadcast to any number."""

    def __init__(self, group, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.before = nn.Linear(8, 8)
        self.moe = MoE(8, 6, 3, expert_bias=True, shared_width=4, group=group)
        self.after = nn.Linear(8, 8)

    def forward(self, x):
        y, aux_loss, _ = self.moe(self.before(x))
        return (self.after(y) * x.cos()).sum() + aux_loss


class Run:
    def __init__(self, is_spread, seed=0, optimizer=torch.optim.AdamW, adapt=None, **options):
        self.is_spread = is_spread
        self.model = self.wrapped = Model(distributed.group.WORLD if is_spread else None, seed)
        if adapt:
            self.model = self.wrapped = adapt(self.model)
        if is_spread:
            keep_experts_from_ddp(self.model)
            self.wrapped = DistributedDataParallel(self.model)
        self.optimizer = optimizer(self.model.parameters(), lr=0.01, **options)

    def backward(self, step=0, scale=lambda loss: loss):
        inputs = torch.randn(RANKS, 9, 8, generator=torch.Generator().manual_seed(step))
        inputs = inputs.to(next(self.model.parameters()).dtype)
        mine = inputs[[distributed.get_rank()]] if self.is_spread else inputs
        scale(sum(self.wrapped(x) for x in mine) / len(mine)).backward()
        return self

    def train(self, *steps):
        for step in steps:
            self.backward(step)
            clip_grad_norm_(self.model.parameters(), 0.5)
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=step % 2 == 1)
        return self

    def gradients(self):
        return gathered({name: each.grad for name, each in self.model.named_parameters()})

    def weights(self):
        return gathered(self.model.state_dict())

    def state(self, **options):
        options = states.StateDictOptions(**options)
        both = states.get_state_dict(self.wrapped, self.optimizer, options=options)
        return dict(zip(["model_state_dict", "optim_state_dict"], both, strict=True))

    def set_state(self, state, **options):
        options = states.StateDictOptions(**options)
        weights, moments = state["model_state_dict"], state["optim_state_dict"]
        states.set_model_state_dict(self.wrapped, weights, options=options)
        states.set_optimizer_state_dict(self.wrapped, self.optimizer, moments, options=options)
        return self

    def load_checkpoint(self, folder):
        state = self.state()
        checkpoint.load(state, checkpoint_id=folder, no_dist=not self.is_spread)
        return self.set_state(state)


def gathered(tensors):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in tensors.items()}


def from_each(value):
    values = [None] * RANKS
    distributed.all_gather_object(values, value)
    return values


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def loaded(contents):
    return torch.load(io.BytesIO(contents), weights_only=True)


def clipping_takes_one_norm(_):
    for foreach in (None, False, True):
        for order in (2, 1, math.inf):
            whole, spread = Run(False).backward(), Run(True).backward()
            want, got = (
                clip_grad_norm_(run.model.parameters(), 0.1, order, True, foreach)
                for run in (whole, spread)
            )
            assert want > 0.1
            assert_close(loaded(saved(got)), want)
            assert f"{got:.2f}" == f"{want:.2f}"
            assert_close(spread.gradients(), whole.gradients())
            assert torch.equal(*from_each(spread.model.moe.gate.weight.grad))
        for run in (whole, spread):
            clip_grad_value_(run.backward(1).model.parameters(), 0.05, foreach)
        assert_close(spread.gradients(), whole.gradients())


def an_overflow_in_one_process_stops_all(_):
    run, scaler = Run(True), torch.amp.GradScaler("cpu")
    before = copy.deepcopy(run.weights())
    run.backward(scale=scaler.scale)
    if distributed.get_rank() == 1:
        run.model.moe.experts.down_proj.grad.to_local()[0, 0, 0] = math.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(run.model.parameters(), 1, math.inf, error_if_nonfinite=True)
    scaler.step(run.optimizer)
    assert_close(run.weights(), before, rtol=0, atol=0)


def squared_norms_may_be_added_up_by_hand(_):
    def in_place(gradients):
        total = torch.zeros(1)
        for each in gradients:
            total.add_(torch.linalg.vector_norm(each, dtype=torch.float32) ** 2)
        return total

    whole, spread = Run(False).backward(), Run(True).backward()
    want = sum(each.grad.square().sum() for each in whole.model.moe.experts.parameters())
    gradients = [each.grad for each in spread.model.moe.experts.parameters()]
    for total in [
        sum(each.to_local().square().sum() for each in gradients),
        torch.stack(torch._foreach_norm(gradients)).square().sum(),
        get_total_norm(gradients) ** 2,
        in_place(gradients),
    ]:
        distributed.all_reduce(total)
        assert_close(torch.tensor(total.item()), want)
    for ambiguous in (lambda each: each.data.norm(2), lambda each: each.float().square().sum()):
        with pytest.raises(RuntimeError, match="this process's or all"):
            ambiguous(gradients[0])
    with pytest.raises(RuntimeError, match="remove the all_reduce"):
        distributed.all_reduce(get_total_norm(gradients) ** 2 + torch.ones(()) / RANKS)


def optimizers_take_the_same_steps(_):
    kinds = [*KINDS, {"optimizer": torch.optim.Adafactor}, {"optimizer": torch.optim.Rprop}]
    for options in [*kinds, {"optimizer": torch.optim.SGD, "momentum": 0.9, "foreach": True}]:
        whole, spread = (Run(each, **options).train(0, 1, 2) for each in (False, True))
        assert_close(spread.weights(), whole.weights())


def misplaced_steps_are_refused(_):
    for foreach in (False, True):
        model = Model(distributed.group.WORLD)
        optimizer = torch.optim.AdamW(model.moe.experts.parameters(), foreach=foreach)
        model(torch.ones(2, 8)).backward()
        loss = model(torch.ones(2, 8))
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with pytest.raises(RuntimeError, match="cannot trace sharded experts"):
        torch.compile(optimizer.step, backend="eager")()


def checkpoints_resume_with_or_without_a_group(folder):
    want = Run(False).train(0, 1, 2).weights()
    checkpoint.save(Run(True).train(0).state(), checkpoint_id=folder / "spread")
    checkpoint.async_save(Run(True).train(0).state(), checkpoint_id=folder / "async").result()
    if distributed.get_rank() == 0:
        checkpoint.save(Run(False).train(0).state(), checkpoint_id=folder / "whole", no_dist=True)
    distributed.barrier()
    for name in ("spread", "async", "whole"):
        for is_spread in (True, False):
            run = Run(is_spread, seed=1).load_checkpoint(folder / name)
            assert_close(run.train(1, 2).weights(), want)
    alone = [distributed.new_group([rank]) for rank in range(RANKS)][distributed.get_rank()]
    state = {"model_state_dict": Model(alone, seed=1).state_dict()}
    checkpoint.load(state, checkpoint_id=folder / "spread")
    assert_close(gathered(state["model_state_dict"]), Run(False).train(0).weights())


def a_full_state_has_all_the_experts(_):
    for options in KINDS:
        whole = Run(False, **options).train(0)
        state = Run(True, **options).train(0).state(full_state_dict=True, cpu_offload=True)
        if is_first := distributed.get_rank() == 0:
            state = loaded(saved(state))
            assert_close(state["model_state_dict"], whole.weights())
        file = from_each(saved(state) if is_first else None)[0]
        runs = [Run(True, seed=1, **options) for _ in range(3)]
        runs[0].set_state(state, full_state_dict=True, broadcast_from_rank0=True)
        runs[1].set_state(loaded(file), full_state_dict=True)
        runs[2].model.load_state_dict(whole.model.state_dict())
        runs[2].optimizer.load_state_dict(copy.deepcopy(whole.optimizer.state_dict()))
        whole.train(1, 2)
        for run in runs:
            assert_close(run.train(1, 2).weights(), whole.weights())


def one_process_cannot_save_alone(_):
    run = Run(True).train(0)
    if distributed.get_rank() == 0:
        halved = {name: each.cpu().half() for name, each in run.model.state_dict().items()}
        for state in (run.model.state_dict(), run.optimizer.state_dict(), halved):
            with (
                mock.patch.object(_shard_file, "_PATIENCE_SECONDS", 0.05),
                pytest.raises(RuntimeError, match=r"only experts 0 to 1 of 3.*full_state_dict"),
            ):
                saved(state)
    distributed.barrier()


def each_process_may_save_its_own(_):
    rank, run = distributed.get_rank(), Run(True, foreach=True).train(0)
    files = from_each(saved([run.model.state_dict(), run.optimizer.state_dict()]))
    run = Run(True, seed=1)
    for index, part in enumerate([run.model, run.optimizer]):
        with pytest.raises(RuntimeError, match="not this process's experts"):
            part.load_state_dict(loaded(files[1 - rank])[index])
        part.load_state_dict(loaded(files[rank])[index])
    assert_close(run.train(1, 2).weights(), Run(False).train(0, 1, 2).weights())
    with pytest.raises(RuntimeError, match="one process's experts"):
        Model(None).load_state_dict(loaded(files[rank])[0])


def files_of_ordinary_tensors_load(folder):
    """As turnout wrote them while experts were ordinary parameters."""
    whole, run = Run(False, fused=True).train(0), Run(True, seed=1)
    own = run.model.moe.own_experts
    weights, moments = copy.deepcopy([whole.model.state_dict(), whole.optimizer.state_dict()])
    for index, name in enumerate(dict(whole.model.named_parameters())):
        if name.startswith("moe.experts."):
            weights[name] = weights[name][own.start : own.stop]
            for key in ("exp_avg", "exp_avg_sq"):
                moments["state"][index][key] = moments["state"][index][key][own.start : own.stop]
    weights["moe.experts.own_experts"] = torch.tensor([own.start, own.stop])
    with pytest.raises(RuntimeError, match="not this process's experts"):
        run.model.load_state_dict(from_each(weights)[distributed.get_rank() - 1])
    run.model.load_state_dict(weights)
    run.optimizer.load_state_dict(moments)
    checkpoint.save(run.state(), checkpoint_id=folder / "converted")
    whole.train(1, 2)
    for each in (run, Run(False, seed=1).load_checkpoint(folder / "converted")):
        assert_close(each.train(1, 2).weights(), whole.weights())


def modules_are_converted_and_copied(_):
    def from_meta(model):
        state = copy.deepcopy(model.state_dict())
        model.to("meta").to_empty(device="cpu").load_state_dict(state)
        return model

    def drawn_again(model):
        for each in model.parameters():
            nn.init.normal_(each, std=0.3)
            each.data = each.data * 0.5
        return model

    for adapt in (copy.deepcopy, nn.Module.double, from_meta, drawn_again):
        whole, spread = (Run(each, adapt=adapt).train(0, 1) for each in (False, True))
        assert_close(spread.weights(), whole.weights())
    twin = copy.deepcopy(spread.model).share_memory()
    for run in (whole, spread):
        run.backward().model.to("cpu").double()
    # The reference is in f32.
    assert_close(spread.gradients(), whole.gradients(), rtol=1.3e-6, atol=1e-5)
    weight = spread.model.moe.experts.down_proj
    nn.init.zeros_(weight)
    assert_close(
        twin.moe.experts.down_proj.full_tensor(), whole.model.moe.experts.down_proj.float()
    )
    with torch.inference_mode():
        assert_close(twin(torch.ones(2, 8)), whole.model.float()(torch.ones(2, 8)))
        assert_close(gathered(twin.state_dict()), whole.weights())
    with pytest.raises(RuntimeError, match="to_local"):
        weight.data[0] = 1
    with pytest.raises(RuntimeError, match="to_local"):
        weight.data[torch.tensor([0])] = 1
    with pytest.raises(RuntimeError, match="full_tensor"):
        torch.empty(weight.shape).copy_(weight)
    with pytest.raises(RuntimeError, match="full_tensor"):
        torch._foreach_copy_([torch.empty(weight.shape)], [weight.detach()])
    with pytest.raises(RuntimeError, match="one process's experts"):
        whole.model.load_state_dict(spread.model.state_dict(), assign=True)


def a_penalty_on_the_weights_has_its_gradient(_):
    whole, spread = Run(False), Run(True)
    for run in (whole, spread):
        penalty = sum(each.square().sum() + each.norm() for each in run.model.parameters())
        run.backward(scale=penalty.add)
    assert_close(spread.gradients(), whole.gradients())
    for run in (whole, spread):
        run.model.zero_grad()
        sum(
            t.square().sum() for t in gathered(dict(run.model.named_parameters())).values()
        ).backward()
        clip_grad_norm_(run.model.parameters(), 0.5)
    assert_close(spread.gradients(), whole.gradients())


def adapters_on_the_experts_train(_):
    import peft

    def adapt(model):
        targets = ["moe.experts.gate_up_proj", "moe.experts.down_proj"]
        config = peft.LoraConfig(r=2, target_modules=["before"], target_parameters=targets)
        return peft.get_peft_model(model, config)

    whole, spread = (Run(each, adapt=adapt, foreach=True).train(0, 1, 2) for each in (False, True))
    assert_close(spread.weights(), whole.weights())
    assert_close(*(gathered(run.model.merge_and_unload().state_dict()) for run in (spread, whole)))


CHECKS = [
    clipping_takes_one_norm,
    an_overflow_in_one_process_stops_all,
    squared_norms_may_be_added_up_by_hand,
    optimizers_take_the_same_steps,
    misplaced_steps_are_refused,
    checkpoints_resume_with_or_without_a_group,
    a_full_state_has_all_the_experts,
    one_process_cannot_save_alone,
    each_process_may_save_its_own,
    files_of_ordinary_tensors_load,
    modules_are_converted_and_copied,
    a_penalty_on_the_weights_has_its_gradient,
    adapters_on_the_experts_train,
]


def serve(rank, folder, pipe):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=60), RANKS, rank
    )
    while check := pipe.recv():
        try:
            check(folder)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
            return  # The others then fail at once, where they would have waited for this one.


class Group:
    def __init__(self, folder):
        context = multiprocessing.get_context("spawn")
        self.pipes, self.processes = [], []
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=serve, args=(rank, folder, theirs)))
            with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
                self.processes[-1].start()

    def failures(self, check):
        for pipe in self.pipes:
            pipe.send(check)
        reports = [pipe.recv() if pipe.poll(120) else "no answer" for pipe in self.pipes]
        return [each for each in reports if each]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()


@pytest.fixture(scope="module")
def groups():
    """Starting processes takes longer than all the checks, so they serve until one fails."""
    running = []
    yield running
    for group in running:
        group.stop()


@pytest.mark.parametrize("check", CHECKS)
def test_over_a_group(check, groups, tmp_path):
    if check is adapters_on_the_experts_train and not importlib.util.find_spec("peft"):
        pytest.skip("needs PEFT")
    if not groups:
        groups.append(Group(tmp_path))
    if failures := groups[0].failures(check):
        groups.pop().stop()
        pytest.fail("\n".join(failures), pytrace=False)
