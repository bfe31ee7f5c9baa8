"""The indices of one pass's batches, and which of them are still to be given.

A sampler is brought back to its place by running it again from the random state in which it began.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from instep.job._team import tell
from instep.loader import _seeds, _torch
from instep.loader._sampler import Sampler

_END = object()


class Order:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.generators = generators_of(loader)
        self._samplers = _samplers_of(loader)
        self._iterable = isinstance(loader.dataset, IterableDataset)
        self._source = _torch.index_sampler(loader)
        self._indices: Iterator[Any] = iter(())
        self._start: dict[str, Any] = {}
        self._drawn = 0
        self._ended = False
        self._last: Any = None
        self._again: list[tuple[int, Any]] = []
        self.open: dict[int, Any] = {}  # drawn and not yet given, by number

    def begin(self) -> None:
        # A sampler may draw its seed in `iter`, or in the first `next`.
        self._start = {"at_iter": self._moment(), "samplers": list(map(_opening_of, self._samplers))}
        self._indices = itertools.repeat(None) if self._iterable else iter(self._source)
        self._drawn, self._ended, self.open = 0, False, {}

    def draw(self) -> tuple[int, Any] | None:
        """A batch's number and its index, or indices."""
        if self._again:
            return self._again.pop()
        if not self._drawn:
            self._start["at_next"] = self._moment()
        if (index := next(self._indices, _END)) is _END:
            self._ended = True
            return None
        number, self._drawn = self._drawn, self._drawn + 1
        # A sampler may go on to change its list.
        self._last = self.open[number] = index.copy() if type(index) is list else index
        return number, index

    def state(self) -> dict[str, Any]:
        waiting = {} if self._iterable else {number: _plain(index) for number, index in self.open.items()}
        progress = {"drawn": self._drawn, "ended": self._ended, "last": _plain(self._last), "open": waiting}
        return self._start | progress

    def resume(self, state: dict[str, Any], *, own: bool) -> None:
        """Uses up the generators. The indices in a state that is not this rank's `own` are not used."""
        for sampler, opening in zip(self._samplers, state["samplers"], strict=True):
            _reopen(sampler, opening)
        self.return_to(state, "at_iter")
        self.begin()
        self._start = {key: state[key] for key in ("at_iter", "at_next", "samplers") if key in state}
        self._drawn = state["drawn"]
        if self._iterable or not self._drawn:
            return
        self.return_to(state, "at_next")
        # Where the sampler gives the same again, its own objects are used, since they have their types.
        for number, index in enumerate(itertools.islice(self._indices, self._drawn)):
            self._last = index
            if number in state["open"]:
                saved = state["open"][number]
                as_before = not own or saved is None or _same(_plain(index), saved)
                self.open[number] = (index.copy() if type(index) is list else index) if as_before else saved
        self._again = list(reversed(self.open.items()))
        if state["ended"]:
            # A sampler may draw at its end, as RandomSampler does, and the saved generators are past that.
            next(self._indices, None)
            self.end_here()
        if own and state["last"] is not None and not _same(_plain(self._last), state["last"]):
            tell(
                "warning",
                "warning: the loader's sampler gave other indices when it was run again, so the rest of this "
                "epoch may repeat or miss samples. Let it draw from a torch.Generator in its `generator`",
            )

    def end_here(self) -> None:
        """Only the open batches are still given."""
        self._indices, self._ended = iter(()), True

    def return_to(self, state: dict[str, Any], moment: str) -> None:
        _seeds.restore(state[moment]["random"])
        _seeds.set_states(self.generators, state[moment]["generators"])

    def _moment(self) -> dict[str, Any]:
        return {"random": _seeds.snapshot(), "generators": _seeds.states_of(self.generators)}


def generators_of(loader: DataLoader[Any]) -> list[torch.Generator]:
    found = (getattr(part, "generator", None) for part in (loader, *_samplers_of(loader)))
    return list({id(it): it for it in found if isinstance(it, torch.Generator)}.values())


def epochs_of(loader: DataLoader[Any]) -> list[int | None]:
    return list(map(_epoch_of, _samplers_of(loader)))


def set_epochs(loader: DataLoader[Any], epochs: list[int | None]) -> None:
    """For a sampler that counts its passes itself."""
    for sampler, epoch in zip(_samplers_of(loader), epochs, strict=False):
        if epoch is not None and _epoch_of(sampler) is not None:
            _set_epoch(sampler, epoch)


def _samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """The one that gives the indices is first, and then what it wraps."""
    samplers = [_torch.index_sampler(loader)]
    while (inner := getattr(samplers[-1], "sampler", None)) is not None and len(samplers) < 4:
        samplers.append(inner)
    return samplers


def _opening_of(sampler: Any) -> Any:
    return sampler._opening() if isinstance(sampler, Sampler) else _epoch_of(sampler)


def _epoch_of(sampler: Any) -> int | None:
    epoch = getattr(sampler, "epoch", None)
    return epoch if type(epoch) is int else None


def _set_epoch(sampler: Any, epoch: int) -> None:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    elif sampler.epoch != epoch:
        sampler.epoch = epoch


def _reopen(sampler: Any, opening: Any) -> None:
    if isinstance(sampler, Sampler):
        sampler._require_fit(opening)
        sampler._start_at(opening["epoch"], opening["earlier"])
    elif opening is not None:
        _set_epoch(sampler, opening)


def _plain(index: Any) -> Any:
    """As `torch.load(weights_only=True)` accepts it, and None where that cannot be had."""
    kind = type(index)
    if kind in (int, str, float, bool):
        return index
    if kind in (list, tuple):
        if set(map(type, index)) <= {int}:
            return kind(index)
        items = kind(map(_plain, index))
        return None if None in items else items
    return index.tolist() if kind.__module__ in ("numpy", "torch") and hasattr(index, "tolist") else None


def _same(first: Any, second: Any) -> bool:
    return repr(first) == repr(second)  # NaN is not equal to itself
