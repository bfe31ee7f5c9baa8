"""What holds for every operation, whatever its tensors are like."""

import random

import torch

from .. import operations
from ..layouts import LAYOUTS
from ..operations import COLLECTIVES, MOVES, send_around_a_ring
from ..reference import DTYPES_AND_OPS
from ..registry import case
from ..trial import Trial, blocking, start_then_wait
from ..values import DTYPES


def for_every_operation(collectives=COLLECTIVES):
    def register(function):
        case(each=collectives)(function)
        return case(each=[send_around_a_ring], min_ranks=2)(function)

    return register


@for_every_operation(MOVES)
def test_every_dtype_arrives_bit_for_bit(world, operation):
    for seed, dtype in enumerate(DTYPES):
        Trial(world, operation, seed, dtype=dtype).run()


@for_every_operation()
def test_empty_and_zero_dimensional_tensors_work(world, operation):
    for seed, shape in enumerate([(0,), (), (2, 0, 3)]):
        Trial(world, operation, seed, shape).run()


@for_every_operation()
def test_non_contiguous_tensors_go_by_logical_order(world, operation):
    # The last choice gives each rank, and each of its tensors, another layout.
    for seed, layouts in enumerate([["strided"], ["transposed"], ["channels_last"], LAYOUTS]):
        Trial(world, operation, seed, (4, 3, 2, 5), layouts=layouts).run()


@for_every_operation()
def test_sizes_around_powers_of_two_match_the_reference(world, operation):
    # The others hold one tensor for each rank, and so reach several MiB sooner.
    single = operation in (operations.all_reduce, operations.broadcast, send_around_a_ring)
    if single:
        counts = {2**power + step for power in range(19) for step in (-1, 0, 1)} | {2**20 - 1, 2**21 + 1}
    else:
        rng = random.Random(f"{operation.__name__} {world.size}")
        counts = {2**power + rng.choice([-1, 0, 1]) for power in range(0, 19, 2)}
    for count in sorted(counts - {0}):
        Trial(world, operation, count, (count,)).run()


@for_every_operation()
def test_random_calls_match_the_reference(world, operation):
    rng = random.Random(f"{operation.__name__} {world.size}")
    for _ in range(8):
        dtype, op = rng.choice(DTYPES_AND_OPS)
        shape = [rng.randint(1, 4) for _ in range(rng.randint(0, 4))]
        if shape:
            shape[rng.randrange(len(shape))] = int(2 ** rng.uniform(0, 12))
        layouts, manner = rng.choices(LAYOUTS, k=3), rng.choice([blocking, start_then_wait])
        Trial(world, operation, rng.randrange(10**6), tuple(shape), dtype, op, layouts, manner=manner).run()


@for_every_operation()
def test_inference_tensors_work(world, operation):
    with torch.inference_mode():
        # An asynchronous call may finish on a thread that is not in inference mode.
        Trial(world, operation, 1).run()
        Trial(world, operation, 2, layouts=["strided"], manner=start_then_wait).run()


# Stock Gloo refuses them in all_reduce_coalesced.
@for_every_operation([each for each in COLLECTIVES if each is not operations.all_reduce_coalesced])
def test_inputs_may_require_grad(world, operation):
    Trial(world, operation, 1, requires_grad=True).run()
    Trial(world, operation, 2, layouts=["strided"], requires_grad=True, manner=start_then_wait).run()
