"""Seeded jobs with failures and uneven data, against one process that trains on the committed batches."""

import random

import pytest
import torch

from .parts import same_bits
from .trainers import ACCUMULATE, KINDS, PLACES, Trainer
from .worlds import BACKENDS

JOBS_IN_A_WORLD = 3


def random_job(seed, size, kind):
    """For each rank, its batches in the groups of one step. A rank may have none, or several bad in a row."""
    chance = random.Random(f"{seed} {size} {kind}")
    even = chance.choice([None, 3])
    length = ACCUMULATE if kind == "accumulate" else 1
    job = []
    for rank in range(size):
        keys = iter(range(1000 * rank, 1000 * (rank + 1)))
        groups = []
        for _ in range(even or chance.randrange(5)):
            while chance.random() < 0.3:
                # Where every rank leaves the block, nothing is lost, so rank 0 never does.
                place = chance.choice(PLACES if rank else PLACES[:-1])
                bad = chance.randrange(length)
                groups.append([(next(keys), place if number == bad else None) for number in range(length)])
            groups.append([(next(keys), None) for _ in range(length)])
        if groups and not even:
            groups[-1] = groups[-1][: chance.randint(1, length)]
        job.append(groups)
    return job


def is_good(group):
    return all(place is None for _, place in group)


def check_world(ranks, seeds, size, kind):
    jobs = [random_job(seed, size, kind) for seed in seeds]

    def body(rank):
        runs = []
        for job in jobs:
            for groups in (job[rank], list(filter(is_good, job[rank]))):
                trainer = Trainer(kind)
                steps = trainer.run([batch for group in groups for batch in group])
                runs.append((steps, trainer.parameters(), trainer.buffers()))
        return runs

    outcome = ranks(size, body)
    for number, job in enumerate(jobs):
        disturbed, calm = ([runs[2 * number + which] for runs in outcome.results] for which in (0, 1))
        for groups, (steps, parameters, _) in zip(job, disturbed, strict=True):
            assert [keys for keys in steps if keys] == [
                [key for key, _ in it] for it in groups if is_good(it)
            ], job
            assert same_bits(parameters, disturbed[0][1]), job
        reference = Trainer(kind)
        reference.follow(
            [[keys for keys in step if keys] for step in zip(*(run[0] for run in disturbed), strict=True)]
        )
        torch.testing.assert_close(
            disturbed[0][1], reference.parameters(), msg=lambda text, job=job: f"{text} {job}"
        )
        torch.testing.assert_close(
            disturbed[0][2], reference.buffers(), msg=lambda text, job=job: f"{text} {job}"
        )
        assert same_bits(disturbed[0][1], calm[0][1]) and same_bits(disturbed[0][2], calm[0][2]), job
    own_skips = [event for event in outcome.of("skip") if not event["filler"]]
    assert len(own_skips) == sum(not is_good(group) for job in jobs for groups in job for group in groups)


def worlds(rounds):
    """Each kind meets each backend, with a size that changes from one to the next."""
    return [
        (backend, kind, 1 + (number + place + turn) % 4 if turn else 2 + (number + place) % 3, turn)
        for place, backend in enumerate(BACKENDS)
        for number, kind in enumerate(KINDS)
        for turn in rounds
        if not (kind == "sparse" and backend == "nccl_like")  # NCCL has no sparse all_reduce either
    ]


@pytest.mark.parametrize(
    ("backend", "kind", "size", "turn"),
    [
        *worlds([0]),
        *[("shared_memory", kind, 1, 0) for kind in ("batch_norm", "static_graph", "scaler")],
        *[pytest.param(*world, marks=pytest.mark.slow) for world in worlds(range(1, 13))],
    ],
)
def test_job_ends_as_one_process_would_on_the_committed_batches(
    worlds_on, nccl_like, backend, kind, size, turn
):
    check_world(worlds_on(backend), range(turn * JOBS_IN_A_WORLD, (turn + 1) * JOBS_IN_A_WORLD), size, kind)
