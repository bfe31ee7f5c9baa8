"""`job.once` and `job.evaluate`."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

from .parts import Training, same_bits


def test_validation_through_ddp_on_one_rank_changes_nothing_in_training(ranks_on_each_backend):
    def validate(training):
        training.model.eval()
        random.random()
        torch.manual_seed(5)
        with torch.no_grad():
            training.loss(7)
        return training.loss(8).detach()

    def train(rank, validates):
        random.seed(rank)
        training, scores = Training(nn.BatchNorm1d(4), nn.Dropout()), []
        for key in training.job.batches(range(rank, 6, 2)):
            with training.job.step():
                training.train(key)
            if validates:
                scores.append(
                    [training.job.once(validate, training), *training.job.evaluate(validate, training)]
                )
        return dict(training.module.named_parameters()), random.random(), scores

    for (weights, draw, scores), (calm, calm_draw, _) in ranks_on_each_backend(
        2, lambda rank: (train(rank, True), train(rank, False))
    ).results:
        assert same_bits(weights, calm) and draw == calm_draw
        assert len(scores) == 3 and all(once == first == second for once, first, second in scores)


def test_function_sees_a_group_of_one(ranks_on_each_backend):
    def measure(rank):
        total, parts, objects = torch.tensor([rank + 1.0]), [torch.zeros(1)], [None]
        dist.all_reduce(total)
        dist.all_gather(parts, total, async_op=True).wait()
        dist.all_gather_object(objects, "own")
        dist.barrier()
        with pytest.raises(ValueError, match="group of one"):
            dist.all_gather([torch.zeros(1), torch.zeros(1)], total)
        return dist.get_world_size(), dist.get_rank(), parts[0].item(), objects

    def body(rank):
        job = Training().job
        nested = job.once(job.evaluate, len, "ab")
        return (
            job.once(measure, rank),
            job.evaluate(measure, rank),
            nested,
            dist.get_world_size(),
            dist.get_rank(),
        )

    first, second = (1, 0, 1, ["own"]), (1, 0, 2, ["own"])
    assert ranks_on_each_backend(2, body).results == [
        (first, [first, second], [2], 2, rank) for rank in (0, 1)
    ]


def test_exception_reaches_all_ranks_which_may_go_on(ranks):
    class Unpicklable(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    def fail(error):
        if error:
            raise error

    def body(rank):
        training = Training()
        with pytest.raises(KeyError, match="label"):
            training.job.once(fail, KeyError("label"))
        with pytest.raises(Unpicklable if rank else RuntimeError, match="a b"):
            training.job.evaluate(fail, Unpicklable("a", "b") if rank else None)
        with pytest.raises(TypeError, match="cannot be pickled"):
            training.job.once(lambda: (it for it in ()))
        return training.run([rank])

    assert same_bits(*ranks(2, body).results)


def test_verdict_blames_only_the_rank_that_raised(ranks):
    verdict = ranks.failing(3, lambda rank: Training().job.evaluate(lambda: 1 / (rank - 1))).verdict
    assert (verdict["kind"], verdict["culprits"]) == ("exception", [1])
