"""How the benchmarks compare: in interleaved rounds, with each peer at its best.

A peer runs in a process of its own, in two ways. With glibc's default allocator it gives the peer's
memory. With one that keeps freed memory it is spared page faults, which is often faster but
inflates its peak. The faster of the two gives its speed.
"""

import ctypes
import multiprocessing
import resource
import signal
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import TypeVar

Result = TypeVar("Result")
Figures = tuple[float, int]  # Tokens a second, and peak bytes.
Results = dict[str, list[Figures]]
TUNED = ", keeping freed memory"
TIMEOUT_SECONDS = 900


def keep_freed_memory() -> None:
    m_trim_threshold, m_mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(m_trim_threshold, -1)
    libc.mallopt(m_mmap_max, 0)


def _measure(job: Callable[[], float], is_tuned: bool) -> Figures:
    signal.alarm(TIMEOUT_SECONDS)
    if is_tuned:
        keep_freed_memory()
    return job(), 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def in_own_process(job: Callable[[], Result]) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(job).result()


def spread(values: list[float], digits: int = 0) -> str:
    """The median, and the range."""
    figures = (statistics.median(values), min(values), max(values))
    return "{} ({} to {})".format(*(f"{figure:.{digits}f}" for figure in figures))


def _take_round(contenders: dict[str, Callable[[], Figures]], results: Results) -> None:
    for name in list(contenders):
        try:
            figures = contenders[name]()
        except Exception as error:  # A peer may raise anything, and the others go on.
            print(f"{name} failed, or ran out of time or memory: {error!r:.300}", flush=True)
            del contenders[name]
        else:
            results.setdefault(name, []).append(figures)


def _peak(figures: list[Figures]) -> float:
    return statistics.median(peak for _, peak in figures)


def _print(results: Results) -> None:
    for name, figures in results.items():
        rates = [rate for rate, _ in figures]
        print(
            f"{name:48} {spread(rates):>22} tokens/s in {len(rates)} "
            f"{_peak(figures) / 2**20:6.0f} MiB"
        )


def take_turns(contenders: dict[str, Callable[[], Figures]], rounds: int) -> None:
    """A slow minute on a shared machine then costs each contender one round at most."""
    results: Results = {}
    for _ in range(rounds):
        _take_round(contenders, results)
    _print(results)


def compare(
    ours: Mapping[str, Callable[[], Figures]], peers: Mapping[str, Callable[[], float]], rounds: int
) -> None:
    """A peer returns its tokens a second. One that never reaches half the best speed is dropped."""
    rivals: dict[str, Callable[[], Figures]] = {
        name + suffix: partial(in_own_process, partial(_measure, job, bool(suffix)))
        for name, job in peers.items()
        for suffix in ("", TUNED)
    }
    own, own_results = dict(ours), Results()
    results = Results()
    fastest: list[float] = []  # Of any peer, in each round.
    for _ in range(rounds):
        _take_round(own, own_results)
        _take_round(rivals, results)
        fastest.append(max((results[name][-1][0] for name in rivals), default=0))
        bests = {name: max(rate for rate, _ in results[name]) for name in rivals}
        rivals = {
            name: job for name, job in rivals.items() if 2 * bests[name] > max(bests.values())
        }
    _print(own_results | results)
    if not rivals:
        return
    peaks = {name: _peak(results[name]) for name in peers if name in results}
    for name in own:
        ratios = [rate / best for (rate, _), best in zip(own_results[name], fastest, strict=True)]
        print(f"{name}: {spread(ratios, 2)} times the speed of each round's fastest peer")
        for peer, peak in peaks.items():
            print(f"{name}: {_peak(own_results[name]) / peak:.2f} times the memory of {peer}")
