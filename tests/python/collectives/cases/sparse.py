"""all_reduce of sparse tensors. Whole numbers keep the sums exact in any order."""

import torch
import torch.distributed as dist

from ..registry import case


def sparse(seed: int, entries: int, shape, sparse_dims: int, dtype) -> torch.Tensor:
    """Its indices are out of order, and may repeat."""
    generator = torch.Generator().manual_seed(seed)
    indices = [torch.randint(size, (entries,), generator=generator) for size in shape[:sparse_dims]]
    values = torch.randint(1, 9, (entries, *shape[sparse_dims:]), generator=generator)
    return torch.sparse_coo_tensor(torch.stack(indices), values.to(dtype), shape)


def check_sum(world, entries: list[int], shape, sparse_dims=1, dtype=torch.float32, async_op=False):
    inputs = [sparse(rank, entries[rank], shape, sparse_dims, dtype) for rank in world.ranks]
    expected = sum(tensor.to_dense() for tensor in inputs)
    tensor = inputs[world.rank]
    work = dist.all_reduce(tensor, async_op=async_op)
    if async_op:
        world.expect_equal(work.get_future().wait()[0].to_dense(), expected, "the future's value")
    world.expect(tensor.is_sparse, "the result is not sparse")
    world.expect_equal(tensor.to_dense(), expected, f"{entries} entries in {shape}")


@case()
def test_sparse_tensors_with_differing_numbers_of_entries_are_summed(world):
    entries = [3 + 5 * rank for rank in world.ranks]
    check_sum(world, entries, (20,))
    check_sum(world, entries, (6, 7), sparse_dims=2, dtype=torch.int64)
    check_sum(world, entries, (9, 2, 3), dtype=torch.float64, async_op=True)
    check_sum(world, [count * 300 for count in entries], (10_000, 32))


@case()
def test_sparse_tensors_with_no_entries_are_summed(world):
    check_sum(world, [4 * (rank % 2) for rank in world.ranks], (9, 2))
    check_sum(world, [0] * world.size, (9, 2))
