"""Functional collectives, which DTensor and compiled programs call."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from ..registry import case


def inputs_of(world) -> list[torch.Tensor]:
    """Whole numbers keep the sums exact in any order."""
    return [torch.arange(world.size * 6.0).view(-1, 3) * (rank + 1) for rank in world.ranks]


@case()
def test_functional_collectives_give_new_tensors(world):
    inputs, group = inputs_of(world), dist.group.WORLD
    mine, total = inputs[world.rank].clone(), sum(inputs)
    # All are in flight before the first is awaited.
    results = {
        "sum": (functional.all_reduce(mine, "sum", group), total),
        "avg": (functional.all_reduce(mine, "avg", group), total / world.size),
        "broadcast": (functional.broadcast(mine, world.size - 1, group), inputs[-1]),
        "all_gather": (functional.all_gather_tensor(mine, 1, group), torch.cat(inputs, dim=1)),
        "reduce_scatter": (
            functional.reduce_scatter_tensor(mine, "sum", 0, group),
            total.chunk(world.size)[world.rank],
        ),
        "all_to_all": (
            functional.all_to_all_single(mine, None, None, group),
            torch.cat([tensor.chunk(world.size)[world.rank] for tensor in inputs]),
        ),
    }
    for name, (result, expected) in results.items():
        world.expect_equal(functional.wait_tensor(result), expected, name)
    world.expect_equal(mine, inputs[world.rank], "input after the calls")


@case()
def test_coalesced_functional_collectives_treat_each_tensor_apart(world):
    inputs, group = inputs_of(world), dist.group.WORLD
    mine, total = [inputs[world.rank], inputs[world.rank] * 2], sum(inputs)
    results = {
        "all_reduce": (functional.all_reduce_coalesced(mine, "sum", group), total),
        "all_gather": (functional.all_gather_into_tensor_coalesced(mine, group), torch.cat(inputs)),
        "reduce_scatter": (
            functional.reduce_scatter_tensor_coalesced(mine, "sum", [0, 0], group),
            total.chunk(world.size)[world.rank],
        ),
    }
    for name, ((first, second), expected) in results.items():
        world.expect_equal(functional.wait_tensor(first), expected, name)
        world.expect_equal(functional.wait_tensor(second), expected * 2, name)


@case()
def test_gradients_flow_back_through_a_functional_all_gather(world):
    weights = inputs_of(world)
    mine = torch.ones(2, 3, requires_grad=True)
    gathered = functional.all_gather_tensor_autograd(mine, 0, dist.group.WORLD)
    (gathered * weights[world.rank]).sum().backward()
    world.expect_equal(mine.grad + 0, sum(weights).chunk(world.size)[world.rank])
