"""Notes this rank's place in Lightning's training data, and brings the loaders there again."""

import functools
import itertools
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from instep.job import _random
from instep.job._team import tell
from instep.resuming import _place
from instep.resuming._place import LoopStart
from instep.trainers._steps import Steps
from instep.trainers._wrapping import Stock, Wrappers


class Data:
    def __init__(self, trainer: Any, steps: Steps, wrappers: Wrappers) -> None:
        self._trainer, self._loop, self._steps = trainer, trainer.fit_loop, steps
        self._opening: LoopStart | None = None  # of a pass that has not given a batch yet
        self._unread = 0  # batches that Lightning counts, but that the loaders have not given in this pass
        self._before_prefetch: list[Any] = []
        # For a pass that was opened before Lightning set the samplers' epoch, what each loader had instead.
        self._early_epochs: list[int | None] = []
        self._makers = {"train": self._loop, "val": self._loop.epoch_loop.val_loop}
        for kind, epoch in steps.shared.get("loaders_made_in", {}).items():
            setattr(self._makers[kind], f"_last_{kind}_dl_reload_epoch", epoch)
            wrappers.around(self._makers[kind], "setup_data", functools.partial(self._make_as_then, kind))
        # The first pass is opened with the loaders, and the others with their epochs.
        wrappers.after(self._loop, "_load_combined_loader_states", self._note_opening)
        wrappers.around(self._loop.epoch_loop, "on_run_start", self._start_epoch)

    def shared_state(self) -> dict[str, Any]:
        return {
            "taken": self._counted - self._unread,
            "early_epochs": self._early_epochs,
            "loaders_made_in": {kind: it for kind in self._makers if (it := self._made_in(kind)) >= 0},
        }

    def states(self) -> list[Any]:
        """Of the loaders that keep their own place. Lightning reads one ahead where they have no length."""
        if self._loop._data_fetcher.length is None:
            return self._before_prefetch
        return list(self._loop._combined_loader._state_dicts())

    def before_batch(self) -> None:
        if opening := self._opening:
            self._opening, self._unread = None, self._counted
            self._steps.start_pass(opening._replace(random=_random.capture(self._steps.device)))
        if self._loop._data_fetcher.length is None:
            self._before_prefetch = self._loop._combined_loader._state_dicts()

    def reopen(self) -> None:
        steps, combined, fetcher = self._steps, self._loop._combined_loader, self._loop._data_fetcher
        loaders, taken = combined.flattened, steps.shared["taken"]
        # No loader's state has the order of a sampler that Lightning has wrapped.
        states = [] if steps.resized or len(self._sources) > len(loaders) else steps.own["loaders"]
        self._opening, self._unread, self._before_prefetch = None, self._counted - taken, states
        self._early_epochs = steps.shared.get("early_epochs", [])
        for loader, epoch in zip(loaders, self._early_epochs, strict=False):
            if epoch is not None:
                _set_sampler_epoch(loader, epoch)
        steps.rewind(self._sources)
        if len(states) == len(loaders):
            combined._load_state_dicts(states)
            iter(fetcher)
            fetcher.fetched += self._counted
        elif len(loaders) == 1 and self._can_skip(loaders[0]):
            combined._iterator.iterators[0] = _place.open_at(loaders[0], taken, range(0))[0]
        elif steps.pass_start.generators or not self._loop.epoch_loop.batch_progress.is_last_batch:
            if steps.link.rank == 0:
                tell("message", f"reading past {taken} batches again, since their loader cannot skip them")
            iter(fetcher)
            _random.restore(steps.pass_start.random, steps.device)
            for _ in itertools.islice(iter(lambda: next(fetcher), None), taken):
                pass
            fetcher.fetched += self._unread

    @property
    def _counted(self) -> int:
        return int(self._loop.epoch_loop.batch_progress.current.ready)

    @property
    def _sources(self) -> list[Any]:
        """The loaders, and the samplers that Lightning has wrapped to deal them out."""
        loaders = self._loop._combined_loader.flattened
        parts = (part for loader in loaders for part in _place.parts_of(loader))
        return [*loaders, *(it.dataset._sampler for it in parts if isinstance(it, DistributedSamplerWrapper))]

    def _can_skip(self, loader: object) -> bool:
        """In a first pass, hooks may draw numbers between the iterator's making and the sampler's seed."""
        if not (isinstance(loader, DataLoader) and _place.is_indexed(loader)):
            return False
        is_first = self._early_epochs or self._trainer.current_epoch == 0
        return not is_first or type(_sampler_of(loader)) in (DistributedSampler, SequentialSampler)

    def _made_in(self, kind: str) -> Any:
        return getattr(self._makers[kind], f"_last_{kind}_dl_reload_epoch")

    def _make_as_then(self, kind: str, stock: Stock) -> None:
        """A loader may depend on the epoch in which it was made, and the next reload counts from that."""
        maker, counts = self._makers[kind], self._loop.epoch_progress.current
        if maker._combined_loader is not None or getattr(maker, f"_should_reload_{kind}_dl"):
            stock()
            return
        epoch, counts.completed = counts.completed, self._made_in(kind)
        try:
            stock()
        finally:
            counts.completed = epoch

    def _note_opening(self) -> None:
        self._opening = self._steps.opening_of(self._sources)
        self._early_epochs = list(map(_epoch_at_opening, self._loop._combined_loader.flattened))

    def _start_epoch(self, stock: Stock, fetcher: Any) -> None:
        combined = self._loop._combined_loader
        opening, earlier = self._steps.opening_of(self._sources), combined._iterator
        stock(fetcher)
        if combined._iterator is not earlier:
            self._opening, self._early_epochs = opening, []


def _sampler_of(loader: DataLoader[Any]) -> object:
    return getattr(loader if loader.batch_sampler is None else loader.batch_sampler, "sampler", None)


def _epoch_at_opening(loader: object) -> int | None:
    """None where the sampler is not asked until the first batch is."""
    if isinstance(loader, DataLoader) and (loader.num_workers or loader.batch_sampler is None):
        epoch = getattr(_sampler_of(loader), "epoch", 0)
        return epoch if isinstance(epoch, int) else 0
    return None
