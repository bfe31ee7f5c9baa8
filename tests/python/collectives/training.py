"""A small model, its data, and the same training in one process."""

import torch
from torch import nn

from .values import seeded

STEPS = 3


def make_model(seed=0) -> nn.Sequential:
    # Prime widths give uneven shards with any number of ranks.
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 61), nn.Tanh(), nn.Linear(61, 67), nn.Tanh(), nn.Linear(67, 11))


def loss_of(model: nn.Module, step: int, ranks) -> torch.Tensor:
    """The mean over the batches of `ranks`."""
    inputs = torch.cat([seeded((step, rank, 0), (4, 7)) for rank in ranks])
    targets = torch.cat([seeded((step, rank, 1), (4, 11)) for rank in ranks])
    return nn.functional.mse_loss(model(inputs), targets)


def train(model: nn.Module, ranks, rate=0.5) -> nn.Module:
    for step in range(STEPS):
        model.zero_grad()
        loss_of(model, step, ranks).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= rate * parameter.grad
    return model


def expect_trained_as_in_one_process(world, parameters, rate=0.5, tolerance=1e-5) -> None:
    reference = train(make_model(), world.ranks, rate)
    for actual, (name, expected) in zip(parameters, reference.named_parameters(), strict=True):
        world.expect_close(actual, expected, name, tolerance)
