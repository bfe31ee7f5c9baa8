"""Small things that the tests' training loops are made of."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import instep


def run_out_of_memory(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


def batch_of(key, rows=4, dtype=torch.float64):
    """The same for one key, a whole number, on every rank."""
    return torch.randn(rows, 4, dtype=dtype, generator=torch.Generator().manual_seed(key))


def network(*middle, dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Tanh(), nn.Linear(4, 4)).to(dtype)


def wrapped(module, **options):
    """With a bucket for each parameter, once DDP has reordered them."""
    return DDP(module, **{"bucket_cap_mb": 1e-6} | options) if dist.is_initialized() else module


class Training:
    """A model, SGD with momentum, and their Job."""

    def __init__(self, *middle, ddp=None, state=None, dtype=torch.float64, **options):
        self.module = network(*middle, dtype=dtype)
        self.model = wrapped(self.module, **(ddp or {}))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        extra = state(self) if state else {}
        self.job = instep.Job({"model": self.model, "optimizer": self.optimizer} | extra, **options)
        self._dtype = dtype

    def loss(self, key):
        return self.model(batch_of(key, dtype=self._dtype)).square().mean()

    def backward(self, key):
        self.optimizer.zero_grad()
        self.loss(key).backward()

    def train(self, key):
        self.backward(key)
        self.optimizer.step()

    def run(self, keys):
        for key in self.job.batches(keys):
            with self.job.step():
                self.train(key)
        return self.weights()

    def weights(self):
        return {name: value.clone() for name, value in self.module.state_dict().items()}


def same_bits(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
