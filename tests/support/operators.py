"""Inputs and checks for turnout's PyTorch operators."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

FORMS = ["rows", "depth"]


def operands(form, dtype=torch.float32, sizes=(5, 0, 17, 1), spare=3, outer=11, columns=14):
    cut = sum(sizes) + spare
    shapes = {
        "rows": [(cut, outer), (len(sizes), outer, columns)],
        "depth": [(outer, cut), (cut, columns)],
    }[form]
    a, b = (torch.randn(shape).to(dtype).requires_grad_() for shape in shapes)
    return {"a": a, "b": b, "offs": torch.tensor(sizes).cumsum(0).int()}


class Calls(TorchDispatchMode):
    """Records the arguments with which each of our operators is really called."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "turnout":
            self.seen.append((operator, args))
        return operator(*args, **(kwargs or {}))


def check_operators(calls):
    """Returns how many different ones there were."""
    checked = set()
    for operator, args in calls:
        is_backward = "backward" in operator.name()
        args = [
            a.detach().requires_grad_(a.is_floating_point() and not is_backward)
            if isinstance(a, torch.Tensor)
            else a
            for a in args
        ]
        torch.library.opcheck(operator, args)
        checked.add(operator)
    return len(checked)


THREAD_COUNT = """
import os, torch
from turnout.torch import grouped_mm
count = lambda: len(os.listdir("/proc/self/task"))
a, b, offs = torch.empty(600, 64), torch.empty(1, 64, 600), torch.tensor([600])
torch.set_num_threads(1)
before = count()
grouped_mm(a, b, offs)
assert count() == before, "one thread was asked for"
torch.set_num_threads(5)
before = count()
grouped_mm(a, b, offs)
assert count() == before + 4, "five threads were asked for"
torch.ones(10**7).sum()
assert count() == before + 4, "PyTorch needed threads of its own"
"""
