"""`turnout bench`. Its speeds are not tested, only that its figures agree with one another."""

import re
import subprocess
import sys

import pytest
from support import ROOT, refusal, turnout


@pytest.mark.parametrize(
    "settings", [{}, {"load": "hot", "precision": "f32"}, {"load": "even", "threads": 1}]
)
def test_the_rate_is_the_arithmetic_over_the_time(settings):
    title, _, line = turnout("bench", settings, "8192,250,99,5,3").stdout.splitlines()
    assert settings.get("precision", "bf16") in title
    name, milliseconds, *_ = fields = line.split()
    assert name == "8192,250,99,5,3"
    rate = 18e-6 * 8192 * 3 * 250 * 99 / float(milliseconds)
    assert float(fields[5]) == pytest.approx(rate, rel=0.02, abs=0.5)


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ("granite", "one of fine, granite-1b"),
        ("8,8,8,2", "tokens,hidden,width,experts,top_k"),
        ("8,8,0,2,1", "from 1 to"),
        ("8,8,8,2,3", "chooses 3 of only 2 experts"),
        ("8,65536,65536,65536,1", "this machine has"),
        ("256,1048576,1048576,1048576,1048576", "cannot exist"),
        ("1048576,1,1,1048576,1", "long to route"),
    ],
)
def test_a_bad_shape_is_refused(shape, reason):
    assert reason in refusal("bench", {}, shape)


def test_scaling_takes_no_shape():
    assert "excludes" in refusal("bench", {}, "--scaling", "fine")


def test_the_projection_accounts_for_every_region_of_a_step():
    script = [sys.executable, ROOT / "bench" / "many_cores.py", "--threads=4", "--rounds=2"]
    settings = ["model=tiny", f"data={ROOT / 'LICENSE'}", "batch=2"]
    printed = subprocess.check_output([*script, *settings], text=True)
    rows = [line.split() for line in printed.splitlines() if re.match(r"all |\w+\.\w+:\d", line)]
    *places, (_, regions, serial, in_turn, projected) = rows
    assert sum(int(row[1]) for row in places) == int(regions) > 100
    # A step is no faster than its serial code and an even share of its tasks.
    least = float(serial) + (float(in_turn) - float(serial)) / 4
    assert least - 0.1 <= float(projected) <= float(in_turn) + 0.1
