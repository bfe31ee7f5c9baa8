"""Subgroups."""

import contextlib

import torch
import torch.distributed as dist

from ..operations import COLLECTIVES, all_reduce, send_around_a_ring
from ..registry import case
from ..trial import Trial


@contextlib.contextmanager
def subgroup(ranks, **options):
    """Gives None on ranks outside the group."""
    group = dist.new_group(list(ranks), **options)
    member = dist.get_rank() in ranks
    yield group if member else None
    if member:
        dist.destroy_process_group(group)


@case(min_ranks=2)
def test_every_collective_works_in_a_group_without_rank_zero(world):
    with subgroup(world.ranks[1:]) as group:
        if group is not None:
            for seed, operation in enumerate(COLLECTIVES):
                Trial(world, operation, seed, group=group).run()


@case(min_ranks=3)
def test_roots_and_peers_of_a_subgroup_are_global_ranks(world):
    first, last = 1, world.size - 1
    with subgroup([first, last]) as group:
        if group is None:
            return
        tensor = torch.tensor([world.rank])
        dist.broadcast(tensor, src=last, group=group)
        world.expect_equal(tensor.item(), last)
        if world.rank == last:
            dist.send(tensor, first, group=group)
        else:
            world.expect_equal(dist.recv(tensor, group=group), last, "sender")
        Trial(world, send_around_a_ring, group=group).run()


@case(min_ranks=2)
def test_disjoint_groups_make_different_calls_at_once(world):
    with subgroup(world.ranks[0::2]) as even, subgroup(world.ranks[1::2]) as odd:
        for operation in COLLECTIVES[world.rank % 2 :: 2]:
            Trial(world, operation, world.rank % 2, group=even or odd).run()


@case(min_ranks=3)
def test_overlapping_groups_take_asynchronous_calls_in_any_order(world):
    memberships = [world.ranks[:-1], world.ranks[1:], world.ranks]
    with contextlib.ExitStack() as stack:
        groups = [(ranks, stack.enter_context(subgroup(ranks))) for ranks in memberships]
        calls = []
        for ranks, group in groups[:: -1 if world.rank % 2 else 1]:
            if group is not None:
                tensor = torch.full((100_000,), 2.0**world.rank)
                calls.append((ranks, tensor, dist.all_reduce(tensor, group=group, async_op=True)))
        for ranks, tensor, work in calls:
            work.wait()
            world.expect_equal(tensor, torch.full_like(tensor, sum(2**rank for rank in ranks)), str(ranks))


@case(min_ranks=2)
def test_messages_of_two_groups_with_one_tag_stay_apart(world):
    source, target = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    with subgroup(world.ranks) as other:
        sends = [dist.isend(torch.tensor([1]), target), dist.isend(torch.tensor([2]), target, group=other)]
        for group, expected in ((other, 2), (None, 1)):
            tensor = torch.tensor([0])
            dist.recv(tensor, source, group=group)
            world.expect_equal(tensor.item(), expected)
        for work in sends:
            work.wait()


@case()
def test_destroyed_group_can_be_made_again(world):
    for turn in range(4):
        with subgroup(world.ranks) as group:
            # The first is never used; the others end after different numbers of calls.
            for seed in range(turn):
                Trial(world, all_reduce, 10 * turn + seed, (20_000,), group=group).run()
    world.expect_group_works()
