"""Makes batches from a dataset, in a worker or in the rank itself."""

import contextlib
import pickle
import reprlib
import traceback
from collections.abc import Callable, Collection, Iterator, MutableSequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, Subset

from instep._core import COLLATING, LOADING, STARTING
from instep.loader import _seeds

MOST_SKIPS_IN_A_ROW = 1000


class Nothing:
    """Stands for a batch of which no sample is left."""


class Ended:
    """Stands for a batch past the end of an iterable dataset."""


@dataclass(frozen=True)
class Recipe:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    batch_size: int
    drop_last: bool
    skips: bool

    @property
    def iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)


class Mark(NamedTuple):
    """How far one copy of the dataset has come in a pass."""

    batches: int = 0
    samples: int = 0
    ended: bool = False
    dataset: bytes | None = None  # its state_dict, pickled
    iterator: bytes | None = None
    random: _seeds.Snapshot | None = None

    def for_next_pass(self) -> "Mark":
        return Mark(dataset=self.dataset)


class Maker:
    """`position[0]` always says which sample it is at, or else which stage."""

    def __init__(self, recipe: Recipe, position: MutableSequence[int]) -> None:
        self._recipe = recipe
        self._dataset = recipe.dataset
        self.position = position
        self.before_sample: Callable[[], object] | None = None
        self.skipped: list[tuple[str, str]] = []  # each sample's name, and what it raised

    def mark(self) -> Mark | None:
        """None if a new copy of the dataset would do as well."""
        return Mark(dataset=_state_of(self._dataset)) if _is_stateful(self._dataset) else None

    def _skip(self, index: Any, error: Exception) -> None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        text = traceback.format_exception_only(error)[0].strip()[:500]
        self.skipped.append((self.name(index), f"{text} ({frame.filename}:{frame.lineno})"))

    def name(self, index: Any) -> str:
        return name_of(self._recipe, index, self.position[0])

    def _collate(self, samples: Any) -> Any:
        self.position[0] = COLLATING
        if self.before_sample:
            self.before_sample()
        return self._recipe.collate_fn(samples)


class IndexedMaker(Maker):
    def __init__(
        self,
        recipe: Recipe,
        position: MutableSequence[int],
        mark: Mark,
        start_over: Callable[[], object] = lambda: None,
    ) -> None:
        """`start_over` is called before each further try at a batch."""
        super().__init__(recipe, position)
        self._start_over = start_over
        self._load_all = (
            self._dataset.__getitems__ if recipe.batched and _loads_at_once(self._dataset) else None
        )
        _load_state(self._dataset, mark.dataset)

    def make(self, index: Any, left_out: Collection[int] = (), *, singly: bool = False) -> Any:
        """`singly` first tries each sample alone, where the dataset would load them all in one call."""
        recipe = self._recipe
        if self._load_all:
            return self._make_at_once(index, left_out, singly)
        dataset, position, samples = self._dataset, self.position, []
        for at, each in enumerate(index if recipe.batched else [index]):
            if at not in left_out:
                position[0] = at
                if self.before_sample:
                    self.before_sample()
                try:
                    samples.append(dataset[each])
                except Exception as error:
                    if not recipe.skips:
                        raise
                    self._skip(index, error)
        if not samples and (left_out or self.skipped):
            return Nothing
        return self._collate(samples if recipe.batched else samples[0])

    def _make_at_once(self, index: Any, left_out: Collection[int], singly: bool) -> Any:
        bad = set(left_out)
        if singly:
            bad |= self._find_bad(index, bad)
        else:
            try:
                samples = self._load_without(index, bad)
            except Exception:
                bad |= self._find_bad(index, bad)
                if not self._recipe.skips:
                    raise
            else:
                return Nothing if samples is Nothing else self._collate(samples)
        try:
            samples = self._load_without(index, bad)
        except Exception as error:
            if not self._recipe.skips:
                raise
            self._skip(index, error)  # they fail only together
            return Nothing
        return Nothing if samples is Nothing else self._collate(samples)

    def _load_without(self, index: Any, bad: set[int]) -> Any:
        assert self._load_all
        self.position[0] = LOADING
        if not bad:
            return self._load_all(index)
        good = [each for at, each in enumerate(index) if at not in bad]
        return self._load_all(good) if good else Nothing

    def _find_bad(self, index: Any, known: set[int]) -> set[int]:
        assert self._load_all
        found, state = set(), _state_of(self._dataset)
        for at, each in enumerate(index):
            if at not in known:
                self._start_over()
                self.position[0] = at
                try:
                    self._load_all([each])
                except Exception as error:
                    if not self._recipe.skips:
                        raise error from None
                    self._skip(index, error)
                    found.add(at)
        self._start_over()
        _load_state(self._dataset, state)
        self.position[0] = LOADING
        return found


class StreamMaker(Maker):
    def __init__(self, recipe: Recipe, position: MutableSequence[int], mark: Mark) -> None:
        super().__init__(recipe, position)
        position[0] = STARTING
        # A dataset that was saved at the end of a pass may first go on from there, with nothing left.
        may_be_spent = mark.dataset is not None and not mark.samples and not mark.ended
        self._second_start = _seeds.snapshot() if may_be_spent else None
        _load_state(self._dataset, mark.dataset)
        self._samples: Iterator[Any] = iter(self._dataset)
        _load_state(self._samples, mark.iterator)
        self.knows_its_place = _is_stateful(self._dataset) or _is_stateful(self._samples)
        self._batches, self._count, self._ended = mark[:3] if self.knows_its_place else (0, 0, False)

    def catch_up(self, mark: Mark, after_batch: Callable[[], object] = lambda: None) -> None:
        """A dataset with no state of its own is read past the batches that are done."""
        while self._batches < mark.batches and not mark.ended:
            # These have been reported before.
            with contextlib.suppress(Exception):
                self.make(None)
            after_batch()
        self.skipped.clear()
        self._ended |= mark.ended
        if self._count != mark.samples and not mark.ended:
            self.position[0] = STARTING
            raise RuntimeError(
                f"the dataset gave {self._count} samples when it was read again, where it had given "
                f"{mark.samples}. Give it state_dict and load_state_dict"
            )

    def make(self, index: None, left_out: Collection[int] = (), *, singly: bool = False) -> Any:
        recipe, position = self._recipe, self.position
        self._batches += 1
        samples: list[Any] = []
        failed: Exception | None = None
        in_a_row = 0
        while len(samples) < recipe.batch_size and not self._ended:
            position[0] = self._count
            if self.before_sample:
                self.before_sample()
            try:
                samples.append(next(self._samples))
                failed, in_a_row = None, 0
            except StopIteration:
                if self._second_start and not self._count:
                    _seeds.restore(self._second_start)
                    self._samples, self._second_start = iter(self._dataset), None
                    continue
                self._ended = True
                if failed is None:
                    break
                # A generator ends when it raises, and skipping would silently lose all that follows.
                position[0] -= 1
                self.skipped.pop()
                failed.add_note("It cannot be skipped, since the dataset's iterator ended with it.")
                raise failed from None
            except Exception as error:
                in_a_row += 1
                if not recipe.skips or in_a_row > MOST_SKIPS_IN_A_ROW:
                    self._count += 1
                    raise
                self._skip(index, failed := error)
            self._count += 1
        if not samples or (recipe.drop_last and len(samples) < recipe.batch_size):
            return Ended
        return self._collate(samples if recipe.batched else samples[0])

    def mark(self) -> Mark:
        iterator = None if self._ended else _state_of(self._samples)
        return Mark(self._batches, self._count, self._ended, _state_of(self._dataset), iterator)


def name_of(recipe: Recipe, index: Any, position: int) -> str:
    """What a maker is at, for a sentence."""
    if position >= 0:
        if recipe.iterable:
            return f"item {position} of its iterable dataset"
        return f"sample {_shown(sample_at(recipe, index, position))}"
    if position not in (LOADING, COLLATING):
        return "its start"
    batch = "a batch" if recipe.iterable else f"sample{'s' * recipe.batched} {_shown(index)}"
    return f"the collation of {batch}" if position == COLLATING else batch


def sample_at(recipe: Recipe, index: Any, position: int) -> Any:
    return list(index)[position] if recipe.batched else index


_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = 64
_SHORT.maxstring = _SHORT.maxother = 300


def _shown(index: Any) -> str:
    return _SHORT.repr(index.tolist() if hasattr(index, "tolist") else index)


def _loads_at_once(dataset: Any) -> bool:
    """A `Subset` only passes the call on, or else loads its samples one by one."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def _is_stateful(source: object) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def _state_of(source: Any) -> bytes | None:
    return pickle.dumps(source.state_dict()) if _is_stateful(source) else None


def _load_state(source: Any, state: bytes | None) -> None:
    if state is not None:
        source.load_state_dict(pickle.loads(state))
