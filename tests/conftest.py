import collections
import os

import pytest
import torch
from support import ROOT, write_config

VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
QUICK_TESTS_PER_FILE = 3


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks for `make check` the first case of each file's first tests that are not lengthy."""
    chosen = collections.defaultdict(dict)
    for item in items:
        firsts = chosen[item.path]
        if len(firsts) < QUICK_TESTS_PER_FILE and not item.get_closest_marker("lengthy"):
            firsts.setdefault(item.originalname, item)
    for item in (item for firsts in chosen.values() for item in firsts.values()):
        item.add_marker("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Only tests/gpu sees the machine's GPUs, so that elsewhere device=auto means the CPU."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if item.path.parent.name == "gpu":
        del os.environ["CUDA_VISIBLE_DEVICES"]
        if VISIBLE_GPUS is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = VISIBLE_GPUS


@pytest.fixture
def settings(tmp_path):
    """A small model on English text."""
    return {
        "model": write_config(tmp_path / "config.json"),
        "data": ROOT / "LICENSE",
        "out": tmp_path / "run",
        "steps": 8,
        "batch": 4,
    }


@pytest.fixture(autouse=True)
def _private_and_offline(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
