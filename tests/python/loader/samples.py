"""Datasets for the loader's tests, and a strict comparison of batches."""

import collections
import ctypes
import os
import random
import signal
import time

import numpy
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

Pair = collections.namedtuple("Pair", ["left", "right"])

SHAPES = {
    "tensor": lambda n: torch.arange(6.0).view(2, 3) + n,
    "number": lambda n: n,
    "nested": lambda n: {"a": [torch.tensor(n), n / 2], "b": {"text": f"é{n}", "bytes": b"%d" % n}},
    "named": lambda n: Pair(numpy.full((2, 2), n, numpy.int16), numpy.float32(n)),
    "dtypes": lambda n: [torch.full((3,), n % 2).to(it) for it in (torch.bool, torch.bfloat16, torch.cfloat)],
    "empty": lambda n: (torch.empty(0, 3), torch.arange(12).view(3, 4).t() * n),
    "varying": lambda n: {"tokens": torch.arange(n * 997 % 5000), "array": numpy.arange(n % 7)},
}


class Indexed(Dataset):
    def __init__(self, length, shape="number"):
        self.length, self.shape = length, shape

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return SHAPES[self.shape](int(index))


class AtOnce(Indexed):
    def __getitems__(self, indices):
        return [self[index + 1] for index in indices]


class Batched(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitems__(self, indices):
        return [self.inner[index] for index in indices]


def noise():
    return torch.rand(1).item(), random.random(), numpy.random.rand()


class Augmented(Indexed):
    def __getitem__(self, index):
        return index, *noise()


class Stream(IterableDataset):
    """The workers' parts differ in length, and the last may be empty."""

    def __init__(self, length, shape="number", noisy=False):
        self.length, self.shape, self.noisy = length, shape, noisy

    def part(self):
        info = get_worker_info()
        number = info.id if info else 0
        return range(1000 * number, 1000 * number + max(0, self.length - 7 * number))

    def sample(self, key):
        return (key, *noise()) if self.noisy else SHAPES[self.shape](key)

    def __iter__(self):
        return map(self.sample, self.part())


class StatefulStream(Stream):
    done = 0

    def __iter__(self):
        for key in self.part()[self.done :]:
            self.done += 1
            yield self.sample(key)
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class StreamThatResumesOnce(Stream):
    """Its state stays at the end of a pass until the next begins."""

    start = done = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        return self.rest()

    def rest(self):
        for key in self.part()[self.done :]:
            self.done += 1
            yield self.sample(key)

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]


class StreamOfStatefulIterators(Stream):
    class Iterator:
        def __init__(self, stream):
            self.stream, self.keys = stream, list(stream.part())

        def __next__(self):
            if not self.keys:
                raise StopIteration
            return self.stream.sample(self.keys.pop(0))

        def state_dict(self):
            return {"keys": self.keys}

        def load_state_dict(self, state):
            self.keys = state["keys"]

    def __iter__(self):
        return self.Iterator(self)


class Counting(Augmented):
    """An indexed dataset whose samples depend on how many its copy has given."""

    count = 0

    def __getitem__(self, index):
        self.count += 1
        return index, self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def misbehave(how):
    if how == "raise":
        raise KeyError("planted")
    if how == "segfault":
        ctypes.string_at(0)
    if how == "exit":
        os._exit(3)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    if how == "hang":
        time.sleep(1000)


class Faulty(Indexed):
    """With `once`, a file's path, only the first worker to get there fails."""

    def __init__(self, length, bad, how, once=None):
        super().__init__(length)
        self.bad, self.how, self.once = bad, how, once

    def __getitem__(self, index):
        if index in self.bad and not (self.once and self.once.exists()):
            if self.once:
                self.once.touch()
            misbehave(self.how)
        return index


def seed_all(seed):
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.shape, ours.layout) == (theirs.dtype, theirs.shape, theirs.layout)
        assert ours.requires_grad == theirs.requires_grad
        assert torch.equal(ours.to_dense(), theirs.to_dense())
    elif isinstance(ours, numpy.ndarray):
        assert (ours.dtype, ours.flags.writeable) == (theirs.dtype, theirs.flags.writeable)
        assert numpy.array_equal(ours, theirs)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs
