"""A full disk loses nothing that was saved, and the run goes on exactly once there is room."""

import itertools
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from chats import make_chat_model
from support import (
    metrics,
    our_lines,
    results,
    running,
    steps_logged,
    train,
    turnout,
    write_config,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

FULL = "No space left on device"


class Disk:
    """A small file system, and ballast that takes up its room."""

    def __init__(self, root):
        self.root, self.ballast = root, root / "ballast"
        self.ballast.mkdir()

    def leave(self, size=None, files=None):
        """So many free bytes or files; by default, all."""
        for file in self.ballast.iterdir():
            file.unlink()
        free = os.statvfs(self.root)
        if size is not None:
            (self.ballast / "bytes").write_bytes(bytes(free.f_bavail * free.f_frsize - int(size)))
        for number in range(0 if files is None else free.f_favail - files):
            (self.ballast / str(number)).touch()


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """It is mounted in a namespace of its own, which `turnout` is made to enter."""
    point = tmp_path / "disk"
    point.mkdir()
    script = 'mount -t tmpfs -o size=8m,nr_inodes=100 tmpfs "$0" && echo mounted && read _'
    with subprocess.Popen(
        ["unshare", "--map-root-user", "--mount", "sh", "-c", script, point],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        if not holder.stdout.readline():
            pytest.skip("it needs the right to mount in a namespace")
        program = shutil.which("turnout")
        enter = f"nsenter --target={holder.pid} --user --mount --preserve-credentials"
        (tmp_path / "turnout").write_text(f'#!/bin/sh\nexec {enter} "{program}" "$@"')
        (tmp_path / "turnout").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        yield Disk(Path(f"/proc/{holder.pid}/root{point}"))


@pytest.fixture(params=[1, 2], ids=["one rank", "two ranks"])
def ranks(request):
    return request.param


@pytest.fixture
def settings(settings):
    """More steps change none of the earlier ones."""
    constant = {"optimizer.schedule": "constant", "optimizer.warmup": 0}
    return settings | constant | {"steps": 2, "microbatch": 1, "threads": 1}


def failure(settings, ranks=1, status=1, **options):
    [line] = our_lines(turnout("train", settings, ranks=ranks, status=status, **options).stderr)
    return line


def saved(out):
    files = [*out.glob("checkpoints/step-*/*"), *out.glob("model/*")]
    return {file: file.read_bytes() for file in files}


def assert_resumes_exactly(settings, ranks, unbroken):
    train(settings, ranks)
    train(settings | {"out": unbroken}, ranks)
    assert results(settings["out"]) == results(unbroken)
    assert not [*settings["out"].rglob(".partial*")]
    events = EventAccumulator(str(settings["out"] / "tensorboard")).Reload().Scalars("loss")
    want = [(line["step"], pytest.approx(line["loss"])) for line in metrics(unbroken)]
    assert [(event.step, event.value) for event in events] == want


def failures_until_done(settings, disk, ranks, stride):
    """Resumes with room for more and more files, from none again after each save. Yields the path
    that each failure names."""
    out, room = settings["out"], itertools.count(0, stride)
    while True:
        disk.leave(files=next(room))
        before = saved(out)
        done = turnout("train", settings, ranks=ranks, status=None)
        if done.returncode == 0:
            return
        [line] = our_lines(done.stderr)
        assert FULL in line
        assert not [*out.rglob(".partial*")]
        if saved(out) != before:
            assert min(saved(out)) > max(before, default=out)
            room = itertools.count(0, stride)
        yield re.search(rf"{out}([^]:\s]*)", line)[1]


@pytest.mark.parametrize(("ranks", "stride"), [(1, 1), (2, 4)])
def test_each_file_in_turn_finds_no_room(settings, disk, tmp_path, ranks, stride):
    out = settings["out"] = disk.root / "run"
    settings |= {"mesh.expert": ranks, "save_every": 1, "keep_checkpoints": 1}
    failed = [*failures_until_done(settings, disk, ranks, stride)]
    shutil.rmtree(out / "model")  # It found the room that the older checkpoint had left.
    failed += failures_until_done(settings, disk, ranks, stride)
    names = {re.sub(r"\.partial-|-\d+", "", name) for name in failed}
    assert {name.split("/")[1] for name in names if name} >= {"checkpoints", "model"}
    if stride == 1:
        written = {str(path).removeprefix(str(out)) for path in saved(out)}
        assert names >= {re.sub(r"-\d+", "", name) for name in written}
        assert names >= {"/run.json", "/tensorboard"}
    disk.leave()
    assert_resumes_exactly(settings, ranks, tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("checkpoints", "steps", "words"),
    [
        (1.2, 3, r"step-00000003/model.safetensors.*the checkpoint of step 2"),
        (1.7, 3, r"step-00000003/optimizer.safetensors.*the checkpoint of step 2"),
        (1.1, 2, r"partial-model/model.safetensors.*the checkpoint of step 2"),
    ],
    ids=["weights", "moments", "model"],
)
def test_the_disk_fills_within_a_file(settings, disk, tmp_path, ranks, checkpoints, steps, words):
    out = settings["out"] = disk.root / "run"
    settings |= {"mesh.fsdp": ranks, "save_every": 1, "keep_checkpoints": 3}
    train(settings | {"steps": 1}, ranks)
    before = saved(out)
    size = sum(file.stat().st_size for file in out.glob("checkpoints/*/*"))
    disk.leave(size=checkpoints * size)
    settings["steps"] = steps
    line = failure(settings, ranks)
    assert re.search(words, line)
    assert FULL in line
    assert saved(out).items() > before.items()
    disk.leave()
    assert_resumes_exactly(settings, ranks, tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("log", "other"), [("metrics.jsonl", "tensorboard/*"), ("tensorboard", "metrics.jsonl")]
)
def test_the_disk_fills_within_a_log(settings, disk, tmp_path, ranks, log, other):
    out = settings["out"] = disk.root / "run"
    settings |= {"mesh.expert": ranks}
    train(settings, ranks)
    before = saved(out)
    with running(settings | {"steps": 10**9}, ranks, until_step=4) as (process, pids):
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        subprocess.check_call(["fallocate", "--keep-size", "--length=1M", max(out.glob(other))])
        disk.leave(size=0)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        [line] = our_lines(process.communicate(timeout=120)[1])
    assert process.returncode == 1
    assert re.search(f"{out / log}.*{FULL}.*the checkpoint of step 2", line)
    assert saved(out) == before
    disk.leave()
    assert_resumes_exactly(settings | {"steps": steps_logged(out)}, ranks, tmp_path / "unbroken")


def test_no_room_for_a_checkpoint_is_refused_but_what_a_kill_left_is_room(settings, disk):
    out = settings["out"] = disk.root / "run"
    train(settings)
    disk.leave(size=100_000)
    assert "a checkpoint takes" in failure(settings | {"steps": 3}, status=2)
    validates = settings | {"out": disk.root / "other", "val_fraction": 0.1}
    assert "a checkpoint and the best weights take" in failure(validates, status=2)
    (out / "checkpoints" / ".partial-step-00000003").mkdir()
    (disk.ballast / "bytes").rename(out / "checkpoints" / ".partial-step-00000003" / "weights")
    assert len(train(settings | {"steps": 3})) == 3


def test_a_full_token_cache_is_named_and_keeps_no_part(
    settings, disk, tmp_path, ranks, monkeypatch
):
    settings |= {"model": make_chat_model(tmp_path / "model"), "seq_len": 16}
    cache = disk.root / "cache"
    monkeypatch.setenv("TURNOUT_CACHE", str(cache))
    disk.leave(size=8192)
    assert re.search(f"LICENSE.*{cache}.*{FULL}.*TURNOUT_CACHE", failure(settings, ranks))
    assert not settings["out"].exists()
    [lock] = cache.iterdir()
    # As a kill while tokenising leaves it, and as another machine has it while at work.
    (cache / f"{lock.stem}.partial-{socket.gethostname()}-1").touch()
    (others := cache / f"{lock.stem}.partial-another-1").touch()
    disk.leave()
    train(settings, ranks)
    assert sorted(cache.iterdir()) == [lock.with_suffix(".entry"), others]
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path / "cache"))
    train(settings | {"out": tmp_path / "unbroken"}, ranks)
    assert results(settings["out"]) == results(tmp_path / "unbroken")


@pytest.mark.parametrize(("size", "name"), [(6000, "metrics.jsonl"), (50_000, "model.safetensors")])
def test_a_limit_on_file_sizes_acts_as_a_full_disk(settings, tmp_path, size, name):
    settings |= {"keep_checkpoints": 1}
    train(settings)
    before = saved(settings["out"])
    settings["steps"] = 30
    line = failure(
        settings, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    )
    assert re.search(f"{name}: cannot write it.*the checkpoint of step 2", line)
    assert saved(settings["out"]) == before
    assert_resumes_exactly(settings, 1, tmp_path / "unbroken")


def test_a_write_that_fails_in_the_background_ends_the_run(settings, tmp_path, ranks):
    """The files are large enough to bypass the page cache, and the limit is not a whole page."""
    wide = write_config(tmp_path / "wide.json", hidden_size=128, moe_intermediate_size=256)
    settings |= {"model": wide, "seq_len": 4, "steps": 10**9, "save_every": 5}
    with running(settings, ranks, until_step=11) as (process, pids):
        resource.prlimit(pids[0], resource.RLIMIT_FSIZE, (5_000_001, 5_000_001))
        [line] = our_lines(process.communicate(timeout=60)[1])
    last = max(settings["out"].glob("checkpoints/*"))
    assert process.returncode == 1
    assert re.search(f"optimizer.*too large.*checkpoint of step {int(last.name[5:])}$", line)
    assert not [*settings["out"].rglob(".partial*")]


def test_a_limit_on_one_ranks_files_ends_all(settings):
    settings |= {"mesh.fsdp": 2, "keep_checkpoints": 1}
    train(settings, ranks=2)
    before = saved(settings["out"])
    # Shared memory is made of files, so the limit must come after MPI has started.
    with running(settings | {"steps": 10**9}, 2, until_step=5) as (mpirun, pids):
        resource.prlimit(pids[0], resource.RLIMIT_FSIZE, (200_000, 200_000))
        os.kill(pids[0], signal.SIGUSR1)
        [line] = our_lines(mpirun.communicate(timeout=60)[1])
    assert (mpirun.returncode, "cannot write" in line) == (1, True)
    assert saved(settings["out"]) == before
