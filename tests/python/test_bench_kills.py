"""The arithmetic of the kills benchmark, on logs whose answers are known."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

log = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "bench/kills_log.py")))
KILL = log.Kill(time=10.001, rank=1, pid=11)


def stretch(start, numbers, pids, seconds=0.01):
    """Steps that follow one another from `start`, on the ranks that `pids` has."""
    return [
        log.Step(start + (index + 1) * seconds, rank, pid, number, len(pids))
        for index, number in enumerate(numbers)
        for rank, pid in pids.items()
    ]


BEFORE = stretch(0, range(1000), {0: 10, 1: 11})


@pytest.mark.parametrize(
    ("after", "seconds_lost", "steps_lost"),
    [
        pytest.param(stretch(12, range(1000, 3000), {0: 20, 1: 21}), 2, 0, id="a pause"),
        pytest.param(stretch(12, range(900, 3000), {0: 20, 1: 21}), 3, 100, id="steps made again"),
        pytest.param(
            stretch(11, range(1000, 1400), {0: 10}) + stretch(15, range(1400, 3000), {0: 10, 1: 21}),
            3,
            0,
            id="a survivor alone",
        ),
        pytest.param(
            stretch(12, range(1000, 1010), {0: 20, 1: 21}, 0.11)
            + stretch(13.1, range(1010, 3000), {0: 20, 1: 21}),
            3,
            0,
            id="slow first steps",
        ),
    ],
)
def test_a_kill_costs_all_the_time_that_made_no_progress(after, seconds_lost, steps_lost):
    cost = log.cost(BEFORE + after, KILL, end=25.001, calm_seconds=5)
    assert cost.calm_rate == pytest.approx(100)
    assert cost.seconds_lost == pytest.approx(seconds_lost, abs=0.01)
    assert cost.counted_share == pytest.approx(1 - seconds_lost / 15, abs=0.001)
    assert cost.steps_lost == steps_lost


def test_a_job_has_not_settled_while_the_killed_rank_is_away():
    assert log.settled_at(BEFORE + stretch(11, range(1000, 2000), {0: 10}), KILL) is None
