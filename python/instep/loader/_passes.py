"""The loader's iterator, and its form without workers."""

import warnings
import weakref
from abc import ABC, abstractmethod
from typing import Any, NoReturn, Self

import torch
from torch.utils.data import DataLoader

from instep._core import waits_for_data
from instep.loader import _pinning, _seeds, _torch, _troubles
from instep.loader._making import MOST_SKIPS_IN_A_ROW, Ended, IndexedMaker, Mark, Nothing, Recipe, StreamMaker
from instep.loader._place import Place


class Pass(ABC):
    """It has no reference to its loader, so that workers end as soon as the program drops that."""

    def __init__(self, loader: DataLoader[Any], recipe: Recipe) -> None:
        self._recipe = recipe
        self._pins = _pinning.is_wanted(loader)
        self._sampler = _torch.index_sampler(loader)

    def begin(self, loader: DataLoader[Any], place: Place) -> None:
        self.place = place
        self._reported_length = _torch.reported_length(loader)
        self._skips_in_a_row = 0
        # A batch that has raised is done only once the program goes on, so a state saved before has it to do.
        self._failed: int | None = None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled; save the loader's state_dict()")

    @waits_for_data
    def __next__(self) -> Any:
        if not _torch.is_profiling():
            return self._next()
        with torch.autograd.profiler.record_function(f"enumerate(DataLoader)#{type(self).__name__}.__next__"):
            return self._next()

    def _next(self) -> Any:
        place = self.place
        if self._failed is not None:
            self._settle(self._failed)
            self._failed = None
        while (batch := self._take()) is Nothing:
            if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
                count, self._skips_in_a_row = self._skips_in_a_row, 0
                raise RuntimeError(f"the last {count} samples have all failed, so the loader skips no more")
        if batch is Ended:
            place.finished = True
            raise StopIteration
        self._skips_in_a_row = 0
        place.given += 1
        if self._reported_length is not None and place.given > self._reported_length:
            warnings.warn(
                f"Length of IterableDataset {self._recipe.dataset} was reported to be "
                f"{self._reported_length}, but {place.given} samples have been fetched. Does each worker "
                "give only its own part?",
                stacklevel=3,
            )
        return batch

    def _tell_of_skips(self, skipped: list[tuple[str, str]]) -> None:
        self._skips_in_a_row += len(skipped)
        for sample, cause in skipped:
            _troubles.tell_of_skip(sample, cause)
        skipped.clear()

    def _settle(self, number: int) -> None:
        self.place.order.open.pop(number, None)

    @abstractmethod
    def _take(self) -> Any: ...


class InProcess(Pass):
    def open(self, loader: DataLoader[Any], place: Place, resumed: dict[str, Any] | None) -> None:
        """`resumed` is the state of the order, for a pass that had begun."""
        self.begin(loader, place)
        recipe, mark = self._recipe, place.marks.get(0, Mark())
        _torch.shard_pipe(recipe.dataset, *_torch.rank_and_ranks())
        _torch.seed_pipe(recipe.dataset, place.pipe_seed)
        self._maker: IndexedMaker | StreamMaker
        if not recipe.iterable:
            self._maker = IndexedMaker(recipe, [0], mark)
        elif resumed is None:
            place.order.begin()
            self._maker = StreamMaker(recipe, [0], mark)
        else:
            with _seeds.put_back(place.order.generators):
                place.order.return_to(resumed, "at_iter")
                self._maker = StreamMaker(recipe, [0], mark)
                if "at_next" in resumed:
                    place.order.return_to(resumed, "at_next")
                self._maker.catch_up(mark)
        place.maker = self._maker
        if recipe.iterable:
            weakref.finalize(self, place.leave).atexit = False

    def _take(self) -> Any:
        if (drawn := self.place.order.draw()) is None:
            return Ended
        (self._failed, index), maker, place = drawn, self._maker, self.place
        # What a batch has used up before it fails must not count as done.
        place.maker = maker
        place.take_mark()
        try:
            batch = maker.make(index)
        except Exception as error:
            error.add_note(f"The DataLoader was at {maker.name(index)}.")
            raise
        finally:
            if maker.skipped:
                self._tell_of_skips(maker.skipped)
        place.maker = maker
        self._settle(drawn[0])
        self._failed = None
        return _torch.pinned(batch) if self._pins else batch
