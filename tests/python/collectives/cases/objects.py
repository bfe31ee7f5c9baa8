"""Collectives of pickled objects, whose sizes differ between ranks."""

import torch.distributed as dist

from ..registry import case


def object_of(rank: int):
    return None if rank == 2 else {"rank": rank, "text": "é" * (rank * 30_000)}


@case()
def test_objects_are_gathered_on_all_ranks(world):
    objects = ["unset"] * world.size
    dist.all_gather_object(objects, object_of(world.rank))
    world.expect_equal(objects, [object_of(rank) for rank in world.ranks])


@case()
def test_objects_are_gathered_on_one_rank(world):
    root = world.size - 1
    objects = ["unset"] * world.size if world.rank == root else None
    dist.gather_object(object_of(world.rank), objects, dst=root)
    if world.rank == root:
        world.expect_equal(objects, [object_of(rank) for rank in world.ranks])


@case()
def test_objects_are_broadcast(world):
    root = world.size - 1
    objects = [object_of(world.rank), world.rank]
    dist.broadcast_object_list(objects, src=root)
    world.expect_equal(objects, [object_of(root), root])


@case()
def test_objects_are_scattered(world):
    mine = ["unset"]
    dist.scatter_object_list(mine, [object_of(rank) for rank in world.ranks] if world.rank == 0 else None)
    world.expect_equal(mine, [object_of(world.rank)])


@case(min_ranks=2)
def test_objects_are_sent(world):
    if world.rank == 1:
        dist.send_object_list([object_of(1), "second"], dst=0)
    elif world.rank == 0:
        objects = ["unset", "unset"]
        world.expect_equal(dist.recv_object_list(objects, src=1), 1, "sender")
        world.expect_equal(objects, [object_of(1), "second"])
