"""What a Job says of the batches that it skips."""

import pytest

import instep


def test_skip_is_logged_once_with_its_place_and_its_cause_as_text(ranks):
    def body(rank):
        job = instep.Job({}, skip_on=ValueError)
        for _ in job.epochs(2):
            for key in job.batches(range(2)):
                with job.step():
                    if (rank, job.step_count, key) == (1, 3, 1):
                        raise ValueError("torn \x1b[31mimage\nmore")

    (skip,) = ranks(2, body).of("skip")
    assert (skip["rank"], skip["epoch"], skip["batch"], skip["step"]) == (1, 1, 1, 3)
    assert skip["text"].startswith("rank 1 skips batch 1 in epoch 1: ValueError: torn ")
    assert "\x1b" not in skip["text"] and "more" not in skip["text"]


@pytest.mark.parametrize(("period", "warnings"), [(101, 0), (50, 2)])
def test_more_than_one_skip_in_a_hundred_gets_a_warning_each_thousand_steps(ranks, period, warnings):
    def body(rank):
        job = instep.Job({})
        for index in job.batches(range(2000)):
            with job.step() as step:
                if index % period == 0:
                    step.skip()

    assert len(ranks(2, body).of("warning")) == warnings
