"""One process's experts in a file of `torch.save`."""

import time

from torch import Tensor

from turnout.torch._expert_parallel import ExpertParallel

_PATIENCE_SECONDS = 30.0
_SLOWEST_BYTES_PER_SECOND = 10e6
_KEY = "turnout/saving"

_written_by = 0.0  # When the slowest process will have written all that was saved so far.


def as_saved(own: Tensor, parallel: ExpertParallel) -> Tensor:
    """An ordinary tensor that says whose it is, and so loads with no group and `weights_only`."""
    _meet_the_other_savers(parallel, own.nbytes)
    saved = own.detach()
    saved.own_experts = parallel.own.start, parallel.own.stop
    return saved


def experts_in(saved: Tensor) -> range | None:
    ends = getattr(saved, "own_experts", None)
    return None if ends is None else range(*ends)


def _meet_the_other_savers(parallel: ExpertParallel, size: int) -> None:
    """A barrier through the group's store, since a collective on one process alone would hang."""
    global _written_by
    if parallel.ranks == 1:
        return
    store = parallel.store
    everyone = -(-store.add(_KEY, 1) // parallel.ranks) * parallel.ranks
    # The others may still be writing the last file, such as the model's before the optimiser's.
    start = max(time.monotonic(), _written_by)
    while store.add(_KEY, 0) < everyone:
        if time.monotonic() > start + _PATIENCE_SECONDS:
            store.add(_KEY, -1)
            raise RuntimeError(
                f"this process has only experts {parallel.own.start} to {parallel.own.stop - 1} of "
                f"{parallel.total}, and the group's others are not saving theirs. Save a file on "
                "each at the same time, or use torch.distributed.checkpoint; for one file, first "
                "call get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)) "
                "on every process"
            )
        time.sleep(0.002)
    _written_by = max(time.monotonic(), start) + size / _SLOWEST_BYTES_PER_SECOND
