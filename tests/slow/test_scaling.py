"""`turnout bench --scaling` takes ten steps of a 62M model."""

import pytest
from support import turnout


def test_each_speed_up_is_a_rate_over_one_threads():
    _, _, *lines = turnout("bench", {"threads": 3}, "--scaling").stdout.splitlines()
    rows = [[*map(float, line.split())] for line in lines]
    assert [row[0] for row in rows] == [1, 2, 3]
    for _, rate, slowest, fastest, speed_up in rows:
        assert slowest <= rate <= fastest
        assert speed_up == pytest.approx(rate / rows[0][1], abs=0.01)
