"""Barriers hold every rank until the last has come."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist

from ..registry import case


def barrier():
    dist.barrier()


def asynchronous_barrier():
    dist.barrier(async_op=True).wait()


def monitored_barrier():
    dist.monitored_barrier()


def monitored_barrier_for_all_ranks():
    dist.monitored_barrier(timeout=timedelta(seconds=30), wait_all_ranks=True)


@case(each=[barrier, asynchronous_barrier, monitored_barrier, monitored_barrier_for_all_ranks])
def test_no_rank_leaves_before_the_last_arrives(world, meet):
    for late in sorted({0, world.size - 1}):
        if world.rank == late:
            time.sleep(0.03)
            world.signal(f"{late} arrived")
        meet()
        world.expect(world.signalled(f"{late} arrived"), f"left before rank {late} arrived")


@case(min_ranks=2)
def test_barrier_finishes_earlier_asynchronous_calls_first(world):
    tensor = torch.ones(500_000)
    work = dist.all_reduce(tensor, async_op=True)
    dist.barrier()
    world.expect_equal(tensor, torch.full_like(tensor, world.size))
    work.wait()
