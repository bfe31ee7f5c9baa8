"""all_reduce in two levels, on two hosts of two ranks."""

import gc
import inspect
import os
import re
from pathlib import Path

import torch
import torch.distributed as dist

from ..operations import all_reduce, all_reduce_coalesced
from ..reference import DTYPES_AND_OPS
from ..registry import case
from ..trial import Trial, reduce_op
from ..values import FLOATS, bytes_of, seeded
from ..world import wait_until
from .asynchrony import ahead_of_the_others
from .groups import subgroup
from .memory import segments


def bytes_written() -> int:
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


@case(only="hosts")
def test_each_host_sends_its_sum_once(world):
    tensor = torch.ones(5_000_001)
    before = bytes_written()
    dist.all_reduce(tensor)
    share = (bytes_written() - before) / tensor.nbytes
    world.expect(tensor.min() == tensor.max() == world.size, "wrong sum")
    # In Gloo's ring of four, each rank sends one and a half times the tensor.
    world.expect(0.45 < share < 0.55, f"this rank sent {share:.2f} of the tensor")


@case(only="hosts")
def test_every_dtype_and_op_matches_the_reference_past_the_size_of_a_greeting(world):
    for seed, (dtype, op) in enumerate(DTYPES_AND_OPS):
        Trial(world, all_reduce, seed, (4099,), dtype, op).run()


@case(only="hosts")
def test_all_ranks_get_the_same_bits(world):
    for dtype in FLOATS:
        for op in ("SUM", "AVG", "PRODUCT"):
            for count in (7, 5000, 270_001):
                tensor = seeded((world.rank, count), (count,), dtype, op)
                dist.all_reduce(tensor, reduce_op(op, dtype))
                dist.broadcast(first := bytes_of(tensor), 0)
                world.expect_equal(bytes_of(tensor), first, f"{op} of {dtype}[{count}]")


@case(only="hosts")
def test_large_tensors_may_be_strided_coalesced_or_of_a_dtype_that_gloo_lacks(world):
    Trial(world, all_reduce, 1, (1500, 1001), op="AVG", layouts=["transposed", "offset"]).run()
    Trial(world, all_reduce_coalesced, 2, (700_001,), layouts=["strided", "contiguous"]).run()
    Trial(world, all_reduce, 3, (2_200_001,), torch.int16, "BXOR").run()


@case(only="hosts")
def test_calls_on_both_routes_may_be_outstanding_together(world):
    sizes = [3, 200_000, 5000, 1, 400_000]
    sums = [torch.full((size,), world.rank + 1.0) for size in sizes]
    copies = [torch.full((size,), world.rank + 1.0) for size in sizes]
    with ahead_of_the_others(world, early=world.size - 1):
        for root, (total, copy) in enumerate(zip(sums, copies, strict=True)):
            dist.all_reduce(total, async_op=True)
            dist.broadcast(copy, root % world.size, async_op=True)
        last = dist.barrier(async_op=True)
    last.wait()
    for root, (total, copy) in enumerate(zip(sums, copies, strict=True)):
        world.expect_equal(total, torch.full_like(total, sum(world.ranks) + world.size))
        world.expect_equal(copy, torch.full_like(copy, root % world.size + 1))


@case(only="hosts")
def test_subgroups_of_any_shape_reduce(world):
    shapes = [([0, 1], {}), ([2, 3], {}), ([1, 2], {}), ([0, 1, 3], {})]
    if "sort_ranks" in inspect.signature(dist.new_group).parameters:
        shapes.append(([3, 0, 2, 1], {"sort_ranks": False}))
    for members, options in shapes:
        with subgroup(members, **options) as group:
            for count in (5, 150_001) if group is not None else ():
                Trial(world, all_reduce, count, (count,), group=group).run()


@case(only="hosts")
def test_destroyed_group_gives_back_its_memory_connections_and_threads(world):
    def held():
        gc.collect()
        return [len(segments()), *(len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task"))]

    before = held()
    with subgroup(world.ranks) as group:
        world.expect_group_works(group)
        world.expect(all(now > then for now, then in zip(held(), before, strict=True)), "nothing is held")
    del group
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), "all to be freed")
