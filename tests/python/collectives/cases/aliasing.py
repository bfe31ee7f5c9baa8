"""Inputs that share memory with outputs, or with themselves."""

import torch
import torch.distributed as dist

from ..registry import case
from ..trial import Trial


def all_gather_from_own_slice(trial: Trial):
    output = trial.output((trial.size * trial.shape[0],))
    mine = output.chunk(trial.size)[trial.rank].copy_(trial.bits(trial.rank))
    trial.call(dist.all_gather_into_tensor, output, mine)
    trial.expect(output, torch.cat([trial.bits(peer) for peer in trial.ranks]))


def all_gather_from_own_entry(trial: Trial):
    outputs = [trial.in_place(trial.bits(trial.rank)) for _ in trial.ranks]
    trial.call(dist.all_gather, outputs, outputs[trial.rank])
    for peer in trial.ranks:
        trial.expect(outputs[peer], trial.bits(peer))


def reduce_scatter_into_own_slice(trial: Trial):
    tensor = trial.in_place(torch.cat([trial.numbers(trial.rank, peer) for peer in trial.ranks]))
    mine = tensor.chunk(trial.size)[trial.rank]
    trial.call_reduction(dist.reduce_scatter_tensor, mine, tensor)
    trial.expect_reduced(mine, trial.rank)


def reduce_scatter_into_own_entry(trial: Trial):
    inputs = [trial.in_place(trial.numbers(trial.rank, peer)) for peer in trial.ranks]
    trial.call_reduction(dist.reduce_scatter, inputs[trial.rank], inputs)
    trial.expect_reduced(inputs[trial.rank], trial.rank)


def scatter_into_own_entry(trial: Trial):
    inputs = [trial.input(trial.bits(trial.root, peer)) for peer in trial.ranks if trial.rank == trial.root]
    output = inputs[trial.root] if inputs else trial.output()
    trial.call(dist.scatter, output, inputs, group_src=trial.root)
    trial.expect(output, trial.bits(trial.root, trial.rank))


@case(
    each=[
        all_gather_from_own_slice,
        all_gather_from_own_entry,
        reduce_scatter_into_own_slice,
        reduce_scatter_into_own_entry,
        scatter_into_own_entry,
    ]
)
def test_input_may_be_this_ranks_part_of_the_output_or_the_reverse(world, operation):
    for count in (1, 1000, 150_001):
        Trial(world, operation, count, (count,), op="AVG").run()


@case()
def test_expanded_input_is_gathered_in_full(world):
    output = torch.empty(world.size * 4, 3)
    dist.all_gather_into_tensor(output, (torch.arange(3.0) + world.rank).expand(4, 3))
    world.expect_equal(output, torch.cat([(torch.arange(3.0) + rank).repeat(4, 1) for rank in world.ranks]))
