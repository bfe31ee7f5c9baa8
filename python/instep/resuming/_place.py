"""Where a rank is in its data, and how an iterable is brought there again."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from instep._core import Refused
from instep.job import _random, _torch
from instep.job._random import RandomState
from instep.resuming._deal import Deal, Loop

_MOST_GENERATORS = 8


class Place(NamedTuple):
    loop: Loop | None = None
    taken: int = 0  # of the iterable's batches: committed or dropped
    batch_index: int = 0
    filler: tuple[int, int] = (0, 0)  # the range of the last good batches
    ran_out: bool = False  # a loader that knows its place then stands at the start of its next pass

    @property
    def has_begun(self) -> bool:
        return self.taken > 0 or self.ran_out

    def after(self, length: int, *, filler: bool, ran_out: bool, dropped: bool = False) -> "Place":
        if filler:
            kept = (0, 0) if dropped else self.filler
            return Place(self.loop, self.taken, self.batch_index + (not dropped), kept, ran_out)
        taken = self.taken + length
        kept = self.filler if dropped else (self.taken, taken)
        return Place(self.loop, taken, self.batch_index + 1, kept, ran_out)


class LoopStart(NamedTuple):
    """What decides the order of a loop's batches."""

    head: RandomState  # at the resume point before the loop, since the program may shuffle in between
    random: RandomState
    generators: dict[str, bytes]
    deal: Deal | None = None

    def as_plain(self) -> dict[str, Any]:
        generators = {key: _random.tensor_of(state) for key, state in self.generators.items()}
        return {
            "head": _random.as_plain(self.head),
            "random": _random.as_plain(self.random),
            "generators": generators,
            "deal": self.deal and self.deal.as_plain(),
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "LoopStart":
        generators = {key: _random.bytes_of(state) for key, state in plain["generators"].items()}
        head, random = _random.from_plain(plain["head"]), _random.from_plain(plain["random"])
        return cls(head, random, generators, cls.deal_in(plain))

    @staticmethod
    def deal_in(plain: dict[str, Any]) -> Deal | None:
        return Deal.from_plain(plain["deal"]) if plain.get("deal") else None


def parts_of(source: object, depth: int = 3) -> Iterator[Any]:
    """An iterable, what it wraps as tqdm does, and its samplers."""
    yield source
    for name in ("sampler", "batch_sampler", "iterable") if depth else ():
        if (inner := getattr(source, name, None)) is not None:
            yield from parts_of(inner, depth - 1)


class Generators:
    """The loaders' own generators, which go on from epoch to epoch. Each is known by its first state."""

    def __init__(self) -> None:
        self.saved: dict[str, bytes] = {}
        self._met: dict[str, torch.Generator | None] = {}  # None where the program makes one for each loop

    def meet(self, iterable: object) -> None:
        for part in parts_of(iterable):
            generator = getattr(part, "generator", None)
            if isinstance(generator, torch.Generator) and not any(
                generator is it for it in self._met.values()
            ):
                key = hashlib.sha256(_random.bytes_of(generator.get_state())).hexdigest()[:16]
                self._met[key] = None if key in self._met else generator
                if key in self.saved:
                    generator.set_state(_random.tensor_of(self.saved.pop(key)))
        self._met = dict(list(self._met.items())[-_MOST_GENERATORS:])

    def states(self) -> dict[str, bytes]:
        met = {key: _random.bytes_of(it.get_state()) for key, it in self._met.items() if it is not None}
        return dict(list((self.saved | met).items())[-_MOST_GENERATORS:])


def keeper_of_place(iterable: object, in_state: list[Any]) -> Any:
    """The part of it that is in the Job's state, or None."""
    parts = list(parts_of(iterable))
    loader = next((part for part in parts if isinstance(part, DataLoader)), None)
    if loader is not None and isinstance(loader.dataset, IterableDataset):
        parts.append(loader.dataset)
    keeper = next((part for part in parts if any(part is entry for entry in in_state)), None)
    if loader is not None and loader.num_workers and keeper is not None and keeper not in (iterable, loader):
        raise Refused(
            f"the {type(keeper).__name__} in the Job's state cannot know its place, since the loader's "
            "workers run ahead of training. Take it out of the state, or put a loader with state_dict there"
        )
    return keeper


def is_indexed(iterable: object) -> bool:
    if isinstance(iterable, DataLoader):
        return type(iterable).__iter__ is DataLoader.__iter__ and not isinstance(
            iterable.dataset, IterableDataset
        )
    return type(iterable) in (list, tuple, range, torch.Tensor)


def open_at(iterable: Any, taken: int, kept: range) -> tuple[Iterator[Any], list[Any]]:
    """An iterator past its first `taken` batches, and those of `kept`. If indexed, it loads no others."""
    if isinstance(iterable, DataLoader) and is_indexed(iterable):
        return _open_loader(iterable, taken, kept)
    if taken and is_indexed(iterable):
        rest = range(taken, len(iterable))
        return (iterable[index] for index in rest), [
            iterable[index] for index in kept if index < len(iterable)
        ]
    iterator = iter(iterable)
    return iterator, [batch for index, batch in enumerate(itertools.islice(iterator, taken)) if index in kept]


def _open_loader(loader: DataLoader[Any], taken: int, kept: range) -> tuple[Iterator[Any], list[Any]]:
    if taken:
        _torch.drop_workers(loader)  # those that persist would keep their sampler
    starts_workers = loader.persistent_workers and not _torch.has_workers(loader)
    if not taken and not starts_workers:
        return iter(loader), []
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    stock = getattr(loader, name)
    # Workers that persist take their seed from the generator only once. It is given back, so that the epoch
    # in which they start is shuffled as if they had been there.
    sampler = _Skipping(stock, taken, kept, _rewinder(loader) if starts_workers else lambda: None)
    vars(loader)[name] = sampler
    try:
        iterator = iter(loader)
    finally:
        vars(loader)[name] = stock
    sampler.skip_now()
    return iterator, list(itertools.islice(iterator, len(kept)))


def _rewinder(loader: DataLoader[Any]) -> Callable[[], object]:
    generator = loader.generator or torch.default_generator
    state = generator.get_state()
    return lambda: generator.set_state(state)


class _Skipping:
    """Leaves batches out of a sampler's first pass. A loader with persistent workers keeps it for all."""

    def __init__(self, sampler: Iterable[Any], taken: int, kept: range, rewind: Callable[[], object]) -> None:
        self._sampler, self._taken, self._kept, self._rewind = sampler, taken, kept, rewind
        self._first_pass = True

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        if not self._first_pass:
            return iter(self._sampler)
        self._rewind()
        self._indices = iter(self._sampler)
        self._before: list[Any] | None = None
        return self._rest(self._indices)

    def skip_now(self) -> None:
        """A sampler draws its seed when first asked, which must be while the loop's first state holds."""
        if self._before is None and self._taken:
            self._skip()
        self._first_pass = False

    def _skip(self) -> None:
        skipped = enumerate(itertools.islice(self._indices, self._taken))
        self._before = [batch for index, batch in skipped if index in self._kept]

    def _rest(self, indices: Iterator[Any]) -> Iterator[Any]:
        if self._before is None:
            self._skip()
        yield from self._before or ()
        yield from indices
