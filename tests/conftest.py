import pytest
import torch
from support import ROOT, write_config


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
