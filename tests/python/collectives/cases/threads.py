"""Calls from several threads of each rank."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from ..operations import all_gather_flat, all_reduce, all_to_all_single_uneven, broadcast
from ..registry import case
from ..trial import Trial, blocking, start_then_wait
from ..values import seeded
from .groups import subgroup

THREADS = 3


def in_threads(function, count=THREADS) -> None:
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(function, range(count)))


@case()
def test_threads_may_each_use_a_group_of_their_own(world):
    def work(thread):
        for turn in range(12):
            operation = [all_reduce, broadcast, all_gather_flat, all_to_all_single_uneven][
                (turn + thread) % 4
            ]
            shape, manner = (40 ** (1 + turn % 3),), start_then_wait if turn % 5 == 0 else blocking
            Trial(world, operation, 100 * thread + turn, shape, group=groups[thread], manner=manner).run()

    with contextlib.ExitStack() as stack:
        groups = [stack.enter_context(subgroup(world.ranks)) for _ in range(THREADS)]
        in_threads(work)


@case(min_ranks=2)
def test_threads_may_send_receive_and_reduce_on_one_group_at_once(world):
    source, target = (world.rank - 1) % world.size, (world.rank + 1) % world.size

    def work(thread):
        tag, receives = divmod(thread, 2)
        for turn in range(12):
            shape = (40 ** (1 + turn % 3),)
            if tag == THREADS:
                Trial(world, all_reduce, turn, shape).run()
            elif receives:
                tensor = torch.empty(shape)
                dist.recv(tensor, source, tag=tag)
                world.expect_equal(tensor, seeded((source, tag, turn), shape), f"tag {tag}, message {turn}")
            else:
                dist.send(seeded((world.rank, tag, turn), shape), target, tag=tag)

    in_threads(work, 2 * THREADS + 1)


@case()
def test_call_may_be_awaited_after_the_thread_that_made_it_has_ended(world):
    tensor, works = torch.ones(100_000), []
    in_threads(lambda _: works.append(dist.all_reduce(tensor, async_op=True)), 1)
    works[0].wait()
    world.expect_equal(tensor, torch.full_like(tensor, world.size))
