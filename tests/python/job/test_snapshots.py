"""What a step saves is looked up anew only after a change, so every kind of change must be noticed."""

import random

import numpy
import pytest
import torch

from instep.job import _random, _torch
from instep.job._copies import Tensors

CHANGES = {
    "in place": lambda holder: holder["it"].add_(1),
    "replaced": lambda holder: holder.update(it=torch.ones(2, 3)),
    "new data": lambda holder: setattr(holder["it"], "data", torch.ones(2, 3)),
    "grown": lambda holder: holder["it"].resize_(100, 3).fill_(2),
    "shrunk": lambda holder: holder["it"].resize_(1, 3),
    "transposed": lambda holder: holder["it"].t_(),
    "new dtype": lambda holder: setattr(holder["it"], "data", holder["it"].view(torch.int32)),
    "filled slot": lambda holder: holder.update(other=torch.ones(4)),
    "emptied slot": lambda holder: holder.update(it=None),
}
# A bound method would reach the ranks with a copy of its generator.
DRAWS = [
    lambda: random.random(),
    lambda: random.gauss(0, 1),
    lambda: numpy.random.rand(),
    lambda: numpy.random.randn(),
    lambda: torch.rand(1).item(),
    lambda: torch.randn(1).item(),
    lambda: torch.randn(1, dtype=torch.float64).item(),
]


@pytest.fixture(params=["with a guard", "with none"])
def run(request):
    if request.param == "with none":
        return lambda body: body()
    ranks = request.getfixturevalue("ranks")

    def as_in_a_job(body):
        _torch.show_tensor_layout()
        return body()

    return lambda body: ranks(2, lambda _: as_in_a_job(body)).results[0]


def test_buffers_come_back_as_they_were_after_their_last_change(run):
    def values(holder):
        return {name: it if it is None else (it.dtype, it.tolist()) for name, it in holder.items()}

    def comes_back(change):
        holder = {"it": torch.arange(6.0).reshape(2, 3).clone(), "other": None}
        buffers = Tensors([(holder, name) for name in holder])
        buffers.save()
        change(holder)
        buffers.save()
        saved = values(holder)
        for name, tensor in holder.items():
            holder[name] = torch.zeros(1) if tensor is None else tensor.fill_(-1)
        buffers.restore()
        return values(holder) == saved

    assert run(lambda: [name for name, change in CHANGES.items() if not comes_back(change)]) == []


def test_random_state_is_captured_after_every_kind_of_draw(run):
    def wrong_draws():
        cpu, order, wrong = torch.device("cpu"), random.Random(1), []
        numpy.random.seed(1)
        for index in order.choices(range(len(DRAWS)), k=300):
            state, drawn = _random.capture(cpu), DRAWS[index]()
            _random.capture(cpu)  # as at a vote
            _random.restore(state, cpu)
            _random.restore(_random.capture(cpu), cpu)
            if DRAWS[index]() != drawn:
                wrong.append(index)
        return wrong

    assert run(wrong_draws) == []
