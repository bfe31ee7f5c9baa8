"""The random state that decides a batch: seeds for a worker's generators, and snapshots as plain values."""

import contextlib
import functools
import hashlib
import json
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from instep.job import _random
from instep.loader._torch import numpy_random

Snapshot = dict[str, Any]
_CPU = torch.device("cpu")


def mixed(*values: object) -> int:
    """63 bits that depend on all of the values."""
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest()) >> 1


def draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


class Seeder:
    """Seeds the global generators anew for each batch, so that it needs none of the batches before."""

    def __init__(self, root: int, worker_init_fn: Callable[[], object]) -> None:
        """A generator that `worker_init_fn` seeds takes its root from there."""
        self._seeds: list[Callable[[int], object]] = [random.seed, torch.default_generator.manual_seed]
        draws: list[Callable[[], object]] = [random.random, lambda: draw_seed(None)]
        if numpy_random is not None:
            self._seeds.append(lambda seed: numpy_random.seed(seed & 0xFFFFFFFF))
            draws.append(numpy_random.random)
        before = _random.capture(_CPU)
        worker_init_fn()
        after = _random.capture(_CPU)
        changed = before.python != after.python, before.cpu != after.cpu, before.numpy != after.numpy
        self._roots = [mixed(kind, draw() if changed[kind] else root) for kind, draw in enumerate(draws)]
        if any(changed):
            _random.restore(after, _CPU)

    def seed(self, pass_key: int, number: int) -> None:
        key = mixed(pass_key, number)
        for seed, root in zip(self._seeds, self._roots, strict=True):
            seed(root ^ key)


def snapshot() -> Snapshot:
    """Of the global generators. It is the same object for as long as they have not been used."""
    return _as_snapshot(_random.capture(_CPU))


@functools.lru_cache(maxsize=1)
def _as_snapshot(state: _random.RandomState) -> Snapshot:
    # Strings and bytes, since a Job pickles it in every step.
    plain = _random.as_plain(state)
    return {"python": plain["python"], "numpy": json.dumps(plain["numpy"]), "torch": state.cpu}


def restore(saved: Snapshot) -> None:
    plain: dict[str, Any] = saved | {
        "numpy": json.loads(saved["numpy"]),
        "cpu": _random.tensor_of(saved["torch"]),
        "device": [],
    }
    _random.restore(_random.from_plain(plain), _CPU)


def states_of(generators: Sequence[torch.Generator]) -> list[bytes]:
    return [_random.bytes_of(generator.get_state()) for generator in generators]


def seed_in(state: bytes) -> int:
    return torch.Generator().set_state(_random.tensor_of(state)).initial_seed()


def set_states(generators: Sequence[torch.Generator], states: Sequence[bytes]) -> None:
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(_random.tensor_of(state))


@contextlib.contextmanager
def put_back(generators: Sequence[torch.Generator]) -> Iterator[None]:
    """The block leaves these and the global generators as they were."""
    before, states = _random.capture(_CPU), states_of(generators)
    try:
        yield
    finally:
        _random.restore(before, _CPU)
        set_states(generators, states)
