import itertools
from types import SimpleNamespace

import pytest

from pyembed.cli import _timing


@pytest.fixture
def clock(monkeypatch):
    """It moves only when something calls `wait`."""
    waits = []
    fake = SimpleNamespace(wait=waits.append, monotonic=lambda: sum(waits))
    fake.perf_counter = fake.monotonic
    monkeypatch.setattr(_timing, "time", fake)
    return fake


def test_a_time_is_the_mean_over_the_inputs(clock):
    assert _timing.time_calls(clock.wait, [1, 2, 6]) == 3


def test_the_sides_alternate():
    count = itertools.count().__next__
    assert _timing.take_turns([count, count], 3) == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("limits", "rounds"), [((3, 1), 3), ((3, 7), 7), ((3, 7, 5), 5), ((3, float("inf"), 4), 4)]
)
def test_rounds_go_on_while_there_is_time(clock, limits, rounds):
    assert len(_timing.take_turns([lambda: clock.wait(1)], *limits)) == rounds
