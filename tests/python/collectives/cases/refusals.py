"""Bad arguments raise at the caller, name their cause, and leave the group usable.

The calls are asynchronous and never awaited, so an error that came only later would be missed.
"""

import torch
import torch.distributed as dist

from ..reference import BITWISE
from ..registry import case
from ..trial import reduce_op
from ..values import FLOATS

LIST_LENGTH = r"list|length|number of|tensors"
SIZE = r"size|elements|shape"


def tensors(count: int, size=2) -> list[torch.Tensor]:
    return [torch.ones(size) for _ in range(count)]


def refuses(world, cause: str, function, *args, **options) -> None:
    with world.expect_refusal(cause):
        function(*args, **options, async_op=True)


def refuses_op(world, name: str, dtype: torch.dtype) -> None:
    op, tensor = reduce_op(name, dtype), torch.ones(world.size, dtype=dtype)
    refuses(world, name, dist.all_reduce, tensor, op)
    refuses(world, name, dist.reduce, tensor, 0, op)
    refuses(world, name, dist.reduce_scatter_tensor, torch.ones(1, dtype=dtype), tensor, op)
    world.expect_group_works()


@case()
def test_bitwise_ops_are_refused_on_floats(world):
    for name in BITWISE:
        for dtype in FLOATS:
            refuses_op(world, name, dtype)


@case()
def test_average_is_refused_on_bool(world):
    refuses_op(world, "AVG", torch.bool)


@case()
def test_ops_without_meaning_are_refused_on_complex(world):
    # reduce and reduce_scatter get no check from torch's Python layer.
    for name in ("MIN", "MAX"):
        refuses_op(world, name, torch.complex64)


@case()
def test_list_of_the_wrong_length_is_refused(world):
    too_long = tensors(world.size + 1)
    refuses(world, LIST_LENGTH, dist.all_gather, too_long, torch.ones(2))
    refuses(world, LIST_LENGTH, dist.reduce_scatter, torch.ones(2), too_long)
    refuses(world, LIST_LENGTH, dist.all_to_all, too_long, tensors(world.size))
    refuses(world, LIST_LENGTH, dist.all_to_all, tensors(world.size), too_long)
    world.expect_group_works()


@case()
def test_output_of_the_wrong_size_is_refused(world):
    whole = 2 * world.size
    for wrong in (whole - 1, whole + world.size):
        refuses(world, SIZE, dist.all_gather_into_tensor, torch.ones(wrong), torch.ones(2))
        refuses(world, SIZE, dist.reduce_scatter_tensor, torch.ones(2), torch.ones(wrong))
    refuses(world, SIZE, dist.all_gather, tensors(world.size, 3), torch.ones(2))
    refuses(world, SIZE, dist.reduce_scatter, torch.ones(3), tensors(world.size))
    world.expect_group_works()


@case()
def test_output_of_another_dtype_is_refused(world):
    whole, part = torch.ones(world.size), torch.ones(1, dtype=torch.float64)
    refuses(world, "type", dist.all_gather_into_tensor, whole, part)
    refuses(world, "type", dist.reduce_scatter_tensor, part, whole)
    world.expect_group_works()


@case()
def test_call_refused_on_the_root_alone_does_not_count_as_a_call(world):
    if world.rank == 0:
        for function in (dist.gather, dist.scatter):
            refuses(world, LIST_LENGTH, function, torch.ones(2), tensors(world.size + 1))
            refuses(world, SIZE, function, torch.ones(2), tensors(world.size, 3))
    world.expect_group_works()


@case()
def test_bad_splits_are_refused(world):
    good = [2] * world.size
    output, tensor = tensors(2, 2 * world.size)
    bad = [[*good, 0], [3] * world.size, [1] * world.size]
    if world.size > 1:
        bad.append([-1, 5, *good[2:]])
    for splits in bad:
        refuses(world, "split", dist.all_to_all_single, output, tensor, good, splits)
        refuses(world, "split", dist.all_to_all_single, output, tensor, splits, good)
    if world.size > 1:
        refuses(world, "split|divi", dist.all_to_all_single, *tensors(2, world.size + 1))
    world.expect_group_works()


@case()
def test_root_outside_the_group_is_refused(world):
    refuses(world, "root|rank", dist.broadcast, torch.ones(1), group_src=world.size)
    refuses(world, "root|rank", dist.reduce, torch.ones(1), group_dst=world.size)
    world.expect_group_works()
