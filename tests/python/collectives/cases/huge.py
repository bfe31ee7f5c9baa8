"""Tensors with more bytes, and more elements, than 31 bits can count."""

import torch
import torch.distributed as dist

from ..registry import case
from ..values import PERIOD, seeded

BLOCK = PERIOD * 1024
COUNT = 2**31 + BLOCK + 5


def block_of(rank: int) -> torch.Tensor:
    return seeded((rank,), (BLOCK,), torch.uint8)


@case(huge=True, seconds=200)
def test_tensors_over_2_gib_are_reduced_broadcast_and_sent(world):
    # One tensor a rank, filled and checked block by block.
    tensor = torch.empty(COUNT, dtype=torch.uint8)

    def fill(block):
        for part in tensor.split(BLOCK):
            part.copy_(block[: len(part)])

    def expect_filled(block, what):
        parts = enumerate(tensor.split(BLOCK))
        wrong = [i for i, part in parts if (part.numpy() != block[: len(part)].numpy()).any()]
        world.expect_equal(wrong, [], f"wrong blocks after {what}")

    fill(block_of(world.rank))
    dist.all_reduce(tensor)
    expect_filled(block_of(0) + block_of(1), "all_reduce")

    if world.rank == 1:
        fill(block_of(2))
    dist.broadcast(tensor, 1)
    expect_filled(block_of(2), "broadcast")

    if world.rank == 0:
        fill(block_of(3))
        dist.send(tensor, 1)
    else:
        dist.recv(tensor, 0)
    expect_filled(block_of(3), "send")
