"""Reduce ops, and the order and precision of their arithmetic."""

import torch
import torch.distributed as dist

from ..operations import REDUCTIONS, all_reduce, reduce, reduce_scatter_flat
from ..reference import DTYPES_AND_OPS, fold
from ..registry import case
from ..trial import Trial, reduce_op
from ..values import FLOATS, seeded

MAIN_FORMS = [all_reduce, reduce, reduce_scatter_flat]


@case(each=REDUCTIONS)
def test_every_dtype_and_op_matches_the_reference(world, operation):
    pairs = list(enumerate(DTYPES_AND_OPS))
    # The other forms share the pairs out over the five sizes of world.
    for seed, (dtype, op) in pairs if operation in MAIN_FORMS else pairs[world.size % 5 :: 5]:
        # 131 elements fill whole vectors of any width, and leave a tail.
        Trial(world, operation, seed, (131,), dtype, op).run()


@case(each=MAIN_FORMS, only="auto")
def test_bits_are_those_of_a_fold_in_rank_order_at_any_size(world, operation):
    for dtype in FLOATS:
        for op in ("SUM", "AVG", "PRODUCT"):
            for count in (1, 7, 1025, 70_001):
                Trial(world, operation, count, (count,), dtype, op).run()


@case(min_ranks=3, only="auto")
def test_halves_accumulate_in_float32(world):
    for dtype, large in ((torch.float16, 2048.0), (torch.bfloat16, 256.0)):
        # In the dtype itself, large + 1 rounds back to large.
        terms = [large, 1.0, 1.0] + [0.0] * world.size
        for count in (1, 100_000):
            tensor = torch.full((count,), terms[world.rank], dtype=dtype)
            dist.all_reduce(tensor)
            world.expect_equal(tensor, torch.full((count,), large + 2, dtype=dtype))


@case(only="auto")
def test_min_and_max_propagate_nan_from_any_rank(world):
    positions = torch.arange(131) % (world.size + 1)
    for dtype in FLOATS:
        for op in ("MIN", "MAX"):
            tensor = seeded((world.rank,), (131,), dtype)
            tensor[positions == world.rank] = torch.nan
            dist.all_reduce(tensor, reduce_op(op, dtype))
            world.expect_equal(tensor.isnan(), positions < world.size, f"{op} of {dtype}")


@case()
def test_integer_average_truncates_towards_zero(world):
    just_short = 2 * world.size - 1
    # The last is too large for a division in float64.
    totals = torch.tensor([just_short, -just_short, (2**59 + 1) * world.size])
    tensor = totals if world.rank == 0 else torch.zeros_like(totals)
    dist.all_reduce(tensor, dist.ReduceOp.AVG)
    world.expect_equal(tensor.tolist(), [1, -1, 2**59 + 1])


@case()
def test_premul_sum_takes_each_ranks_own_factor_as_a_number_or_a_tensor(world):
    inputs = [torch.arange(9.0) + rank for rank in world.ranks]
    factors = [0.5 * (rank + 1) for rank in world.ranks]
    expected = fold([inputs[rank] * factors[rank] for rank in world.ranks], "SUM")
    for factor in (factors[world.rank], torch.tensor([factors[world.rank]])):
        tensor = inputs[world.rank].clone()
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(factor))
        world.expect_equal(tensor, expected, f"factor {factor!r}")
