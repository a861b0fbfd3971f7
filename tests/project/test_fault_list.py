"""tests/known_bugs.md stays true when tests are renamed or moved."""

import re

from support import ROOT


def test_each_test_that_is_named_exists_and_is_marked_if_slow():
    is_slow = {}
    for file in (ROOT / "tests").rglob("test_*.py"):
        for name in re.findall(r"^def (test_\w+)", file.read_text(), re.MULTILINE):
            is_slow[name] = file.parent.name == "slow"
    for file in (ROOT / "tests").rglob("*.cpp"):
        for parts in re.findall(r"^TEST\w*\((\w+),\s+(\w+)\)", file.read_text(), re.MULTILINE):
            is_slow[".".join(parts)] = False
    page = (ROOT / "tests" / "known_bugs.md").read_text()
    named = re.findall(r"`(test_\w+|\w+\.\w+)`( †)?", page)
    assert len(named) > 50
    assert [name for name, mark in named if is_slow.get(name) != bool(mark)] == []
