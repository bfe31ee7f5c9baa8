"""Every kind of call can be drained, by any one or two of three ranks."""

import itertools
import time

import pytest
import torch
import torch.distributed as dist

import instep

SIZE = 3


def ones(count=2, dtype=torch.float32):
    return torch.ones(count, dtype=dtype)


def each(count=2):
    return [ones(count) for _ in range(SIZE)]


def ring(rank, _):
    following, previous = (rank + 1) % SIZE, (rank - 1) % SIZE
    works = [dist.isend(ones(following + 1), following, tag=4), dist.irecv(ones(rank + 1), previous, tag=4)]
    for work in works:
        work.wait()


def uneven_all_to_all(rank, _):
    sent, expected = [rank + 2 * peer for peer in range(SIZE)], [peer + 2 * rank for peer in range(SIZE)]
    dist.all_to_all_single(ones(sum(expected)), ones(sum(sent)), expected, sent)


def coalesced(gather):
    def call(*_):
        with dist._coalescing_manager():
            for count in (2, 3):
                small, large = ones(count), ones(count * SIZE)
                dist.all_gather_into_tensor(large, small) if gather else dist.reduce_scatter_tensor(
                    small, large
                )

    return call


def in_pair(rank, pair):
    if rank != 1:
        dist.broadcast(ones(), 2, group=pair)
    dist.barrier()


EVERYWHERE = {
    "barrier": lambda *_: dist.barrier(),
    "all_reduce": lambda *_: dist.all_reduce(ones(dtype=torch.int64), dist.ReduceOp.MAX),
    "broadcast": lambda *_: dist.broadcast(ones(), 1),
    "all_gather": lambda *_: dist.all_gather(each(), ones()),
    "flat all_gather": lambda *_: dist.all_gather_into_tensor(torch.ones(SIZE * 2, 3), torch.ones(2, 3)),
    "objects": lambda rank, _: dist.all_gather_object([None] * SIZE, "x" * rank),
    "never waited for": lambda *_: dist.all_reduce(ones(), async_op=True),
    "subgroup": in_pair,
}
ON_GLOO = {
    "monitored_barrier": lambda *_: dist.monitored_barrier(),
    "premul_sum": lambda *_: dist.all_reduce(ones(), dist._make_nccl_premul_sum(2.0)),
    "complex": lambda *_: dist.all_reduce(ones(dtype=torch.complex64)),
    "sparse": lambda *_: dist.all_reduce(torch.ones(3, 2).to_sparse(1)),
    "coalesced all_reduce": lambda *_: dist.all_reduce_coalesced([ones(2), ones(3)]),
    "reduce": lambda *_: dist.reduce(ones(), 1),
    "uneven all_gather": lambda rank, _: dist.all_gather(
        [ones(1 + it) for it in range(SIZE)], ones(1 + rank)
    ),
    "all_gather of lists": lambda *_: dist.all_gather_coalesced(
        [[ones(2), ones(3)] for _ in each()], [ones(2), ones(3)]
    ),
    "coalesced all_gather": coalesced(gather=True),
    "gather": lambda rank, _: dist.gather(ones(), each() if rank == 1 else None, 1),
    "scatter": lambda rank, _: dist.scatter(ones(), each() if rank == 1 else None, 1),
    "reduce_scatter": lambda rank, _: dist.reduce_scatter(
        ones(1 + rank), [ones(1 + it) for it in range(SIZE)]
    ),
    "flat reduce_scatter": lambda *_: dist.reduce_scatter_tensor(ones(), ones(2 * SIZE)),
    "coalesced reduce_scatter": coalesced(gather=False),
    "all_to_all": lambda *_: dist.all_to_all(each(), each()),
    "flat all_to_all": lambda *_: dist.all_to_all_single(torch.ones(SIZE, 2), torch.ones(SIZE, 2)),
    "uneven all_to_all": uneven_all_to_all,
    "send and recv": ring,
}


@pytest.mark.filterwarnings("ignore")
def test_each_call_is_drained_and_the_group_stays_in_step(ranks_on_each_backend):
    calls = EVERYWHERE | ({} if ranks_on_each_backend.backend == "nccl_like" else ON_GLOO)
    failures = [set(failed) for count in (1, 2) for failed in itertools.combinations(range(SIZE), count)]

    def body(rank):
        job, pair, outcomes = instep.Job({}), dist.new_group([0, 2]), []
        for name, failed in itertools.product(calls, failures):
            for attempt, _ in enumerate(job.batches(range(2))):
                with job.step() as step:
                    if attempt == 0 and rank in failed:
                        time.sleep(0.015)
                        step.skip()
                    calls[name](rank, pair)
                outcomes.append(step.committed)
                if attempt == 1:
                    break
            total = ones(1) * rank
            dist.all_reduce(total)
            assert total.item() == 3, (name, failed)
        return outcomes

    assert ranks_on_each_backend(SIZE, body).results == [[False, True] * len(calls) * len(failures)] * SIZE


def test_thread_with_a_group_of_its_own_is_no_part_of_the_step(ranks):
    def body(rank):
        import threading

        job, group, total = instep.Job({}), dist.new_group(), ones(1)
        logger = threading.Thread(target=dist.all_reduce, args=(total,), kwargs={"group": group})
        for _ in job.batches(range(1)):
            with job.step():
                if rank == 0:
                    logger.start()
                    time.sleep(0.1)
        if rank == 1:
            logger.start()
        logger.join()
        return job.step_count, total.item()

    assert ranks(2, body).results == [(1, 2)] * 2


def test_step_with_a_recv_from_any_rank_commits_but_cannot_be_skipped(ranks):
    def body(rank):
        job = instep.Job({})
        for index in job.batches(range(2)):
            with job.step() as step:
                dist.send(ones(), 0) if rank else dist.recv(ones())
                if (rank, index) == (1, 1):
                    step.skip()

    verdict = ranks.failing(2, body).verdict
    assert (verdict["culprits"], "recv from any rank" in verdict["summary"]) == ([1], True)
