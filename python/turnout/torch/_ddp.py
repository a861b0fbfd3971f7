"""Expert parallelism under DistributedDataParallel, which takes every parameter for a copy."""

from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from turnout.torch._stack import ExpertStack


def keep_experts_from_ddp(model: nn.Module) -> None:
    """Call on the whole model, before wrapping it in DistributedDataParallel.

    DDP then leaves the experts of each `MoE` with a `group` alone, and their gradients are
    averaged over the processes as DDP's are.
    """
    ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for prefix, stack in model.named_modules():
        if not isinstance(stack, ExpertStack) or stack.parallel is None:
            continue
        ranks = distributed.get_world_size()
        if stack.parallel.ranks != ranks:
            raise ValueError(
                f"{prefix} is spread over {stack.parallel.ranks} of {ranks} processes, so its "
                "experts have copies, which DDP cannot keep equal; reduce the gradients yourself"
            )
        ignored |= {name for name, _ in stack.named_parameters(prefix)}
        stack.gradient_scale = 1 / ranks
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(ignored))
