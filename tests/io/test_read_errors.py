"""A file that cannot be read, or that changes while it is read, is not taken for damage or data."""

import os
import subprocess
from pathlib import Path

import pytest
from chats import chat_of, make_chat_model, write_jsonl
from support import command, results, train, turnout, wait_until

# Fails the first FAILURES reads of the optimiser's file, as NFS does after a server's restart.
STALE_READS = r"""
#include <dlfcn.h>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
extern "C" long pread(int file, void* to, unsigned long bytes, long offset) {
  static int left = std::atoi(std::getenv("FAILURES"));
  const auto path = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file));
  if (path.filename() == "optimizer.safetensors" && left-- > 0) return errno = ESTALE, -1;
  return reinterpret_cast<decltype(&pread)>(dlsym(RTLD_NEXT, "pread"))(file, to, bytes, offset);
}
"""


@pytest.fixture
def with_stale_reads(tmp_path):
    library = tmp_path / "stale.so"
    words = ["c++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", "-ldl", "-o", library]
    subprocess.run(words, input=STALE_READS, text=True, check=True)
    return lambda count: os.environ | {"LD_PRELOAD": str(library), "FAILURES": str(count)}


def checkpoints_of(settings):
    return sorted(folder.name for folder in (settings["out"] / "checkpoints").iterdir())


def test_a_passing_read_error_is_not_damage(tmp_path, settings, with_stale_reads):
    train(settings | {"out": tmp_path / "whole"})
    turnout("train", settings | {"time_limit": 0.001}, status=75)
    failed = turnout("train", settings, status=1, env=with_stale_reads(999))
    assert "Stale file handle" in failed.stderr
    assert checkpoints_of(settings) == ["step-00000001"]
    turnout("train", settings, env=with_stale_reads(1))
    assert checkpoints_of(settings) == ["step-00000001", "step-00000008"]
    assert results(settings["out"]) == results(tmp_path / "whole")


@pytest.mark.lengthy
def test_a_file_that_is_rewritten_while_it_is_tokenised_is_not_cached(tmp_path):
    chats = [{"messages": chat_of(f"Say {number}", "No")} for number in range(20_000)]
    data, cache = write_jsonl(tmp_path / "a.jsonl", chats), Path(os.environ["TURNOUT_CACHE"])
    words = command("prepare", {"model": make_chat_model(tmp_path / "model"), "data": data})
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        assert wait_until(lambda: any(cache.glob("*.partial-*")), process)
        with data.open("r+") as file:
            file.write(data.read_text()[:99].replace("Say", "Ask"))
        assert "changed while it was being tokenised" in process.stderr.read()
    assert process.returncode == 2
    assert not list(cache.glob("*/*"))
