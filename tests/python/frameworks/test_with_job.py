"""A Job around a loop whose model, optimizer and loader a framework has wrapped."""

import pytest

from callbacks.runs import events
from frameworks.cases import PROGRAMS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.mark.parametrize("framework", ["accelerate", "fabric", "compile"])
def test_rank_that_is_killed_in_the_second_epoch_changes_no_bit(start, tmp_path, framework):
    result = start(tmp_path, "run", PROGRAMS / "with_job.py", framework).wait(500)
    assert result.status == 0, result.stderr
    assert [event["kind"] for event in events(result, "verdict")] == ["killed"]
    assert events(result, "resumed")[-1]["step"] == 8
    assert not events(result, "steps_lost") and not events(result, "warning"), result.stderr
    assert result.stdout.count("trained: True") == result.stdout.count("same weights: True") == 2


@pytest.mark.parametrize("framework", ["accelerate", "fabric", "compile"])
def test_lost_steps_fillers_and_accumulation_end_as_under_plain_ddp(start, tmp_path, framework):
    result = start(tmp_path, "run", PROGRAMS / "lost_steps.py", framework).wait(500)
    assert result.status == 0, result.stderr
    assert result.stdout.count("trained alike: True") == 4
    assert result.stderr.count("OutOfMemoryError: planted") == 12, result.stderr
