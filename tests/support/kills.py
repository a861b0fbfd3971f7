"""Killing runs at random moments, and checking what is left each time."""

import collections
import random
import shutil
import signal
import time

from support import kill, rank_ids, results, running, steps_logged, train, wait_until

# All the state that a run can have: random numbers, a bias, and the last step's counts.
STATEFUL = {
    "steps": 12,
    "microbatch": 1,
    "threads": 1,
    "save_every": 2,
    "eval_every": 3,
    "val_fraction": 0.02,
    "router.noise": "gaussian",
    "router.bias_rate": 0.01,
    "router.balance_loss": "batch",
}


def saved(out):
    """The tensors of each checkpoint."""
    return {
        folder.name: [file.read_bytes() for file in sorted(folder.glob("*.safetensors"))]
        for folder in out.glob("checkpoints/step-*")
    }


def best_of(out):
    return {file.name: file.read_bytes() for file in (out / "best").iterdir()}


def unfinished(out):
    return {
        (path, path.stat().st_mtime_ns)
        for pattern in ("checkpoints/.partial-*", ".partial-model")
        for path in out.glob(pattern)
    }


def is_saving(out):
    return any(out.glob("checkpoints/.partial-step-????????")) or any(out.glob(".partial-model"))


def is_overtaken(out):
    """Whether training has gone on past a checkpoint that is still being written."""
    writing = out.glob("checkpoints/.partial-step-????????")
    return any(int(path.name[-8:]) < steps_logged(out) for path in writing)


def place_of(left, settings):
    """Every checkpoint but the last is written in the background."""
    names = {path.name for path, _ in left}
    if ".partial-model" in names:
        return "export"
    is_last = steps_logged(settings["out"]) == settings["steps"]
    return "last checkpoint" if is_last else "background"


def kill_once(settings, ranks, draw):
    """Returns where the kill landed, or None if the run ended first."""
    out = settings["out"]
    left_before, sessions = unfinished(out), len([*out.glob("tensorboard/*")])
    has_begun = lambda: len([*out.glob("tensorboard/*")]) > sessions  # noqa: E731
    logged = min(int(max(saved(out), default="step-0")[5:]) + draw.randint(1, 6), settings["steps"])
    has_stepped = lambda: has_begun() and steps_logged(out) >= logged  # noqa: E731
    # A moment is a delay after an event. Delays are spread evenly over their orders of magnitude,
    # so that they suit a machine of any speed.
    event, longest = draw.choice(
        [
            (lambda: True, 0.01 if ranks == 1 else 0.5),
            (has_begun, 0.01),
            (has_stepped, 0.03),
            (lambda: has_stepped() and is_saving(out), 0.01),
            (lambda: has_stepped() and is_overtaken(out), 0.003),
        ]
    )
    delay = longest * 100 ** -draw.random()
    victims = draw.choice([slice(None), *(slice(rank, rank + 1) for rank in range(ranks))])
    with running(settings, ranks, until_step=0) as (process, _):
        wait_until(lambda: len(rank_ids(process, ranks)) == ranks, process)
        pids = rank_ids(process, ranks)
        wait_until(event, process)
        time.sleep(delay)
        if process.poll() is None:
            kill(pids[victims])
        errors = process.communicate(timeout=120)[1]
    assert "damaged" not in errors
    assert "lacks steps" not in errors
    if process.returncode == 0:
        return None
    if ranks > 1 and process.returncode == -signal.SIGSEGV:
        # mpirun itself, rarely, in PMIx as it cleans up. It reports a rank's crash as 128 + 11.
        kill(pids)
    else:
        assert process.returncode in (-9, 9, 128 + 9), (process.returncode, errors)  # 9: MPICH.
    if left := unfinished(out) - left_before:
        return place_of(left, settings)
    return "step" if has_begun() else "start"


def kill_and_resume(settings, ranks, kills):
    """Kills runs so many times, and on until a fifth as many kills have landed inside writes in
    the background. Each run is resumed to its end. Returns where the kills landed."""
    settings, out = settings | STATEFUL, settings["out"]
    unbroken = out.with_name("unbroken")
    train(settings | {"out": unbroken, "keep_checkpoints": settings["steps"]}, ranks)
    checkpoints = saved(unbroken)
    draw, landed = random.Random(0), collections.Counter()

    def is_enough():
        assert landed.total() < 20 * kills
        return landed.total() >= kills and 5 * landed["background"] >= kills

    while not is_enough():
        shutil.rmtree(out, ignore_errors=True)
        latest = ""
        while not is_enough() and (place := kill_once(settings, ranks, draw)):
            landed[place] += 1
            left = saved(out)
            assert all(tensors == checkpoints[name] for name, tensors in left.items())
            assert max(left, default="") >= latest
            latest = max(left, default="")
            assert steps_logged(out) >= int(latest[5:] or 0)
        train(settings, ranks)
        assert results(out) == results(unbroken)
        assert best_of(out) == best_of(unbroken)
        assert not [*out.rglob(".partial*")]
    return landed
