"""`instep.DataLoader`: opens each pass, at its start or where a state says."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import BatchSampler, Dataset, IterableDataset

from instep.loader import _seeds, _torch
from instep.loader._making import Mark, Recipe
from instep.loader._order import Order, epochs_of, generators_of, set_epochs
from instep.loader._parallel import Parallel
from instep.loader._passes import InProcess
from instep.loader._place import Place, marks_in
from instep.loader._sampler import Sampler

T = TypeVar("T")
State = dict[str, Any]

FORMAT = 1


class DataLoader(torch.utils.data.DataLoader[T]):
    """torch's `DataLoader`, with workers that are replaced when they fail, and a place that can be saved.

    With `on_error="skip"`, a sample that raises, or that kills or hangs its worker, is left out and logged.
    """

    _iterator: Any  # the pass whose workers persist

    def __init__(
        self, dataset: Dataset[T], *args: Any, on_error: Literal["raise", "skip"] = "raise", **options: Any
    ) -> None:
        if on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}')
        super().__init__(dataset, *args, **options)
        self.on_error = on_error
        self._place: Place | None = None  # of the latest pass
        self._loaded: State | None = None  # for the next
        self._loop: object = None  # of a Job, which the next pass is for

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": None, "_place": None}

    def __iter__(self) -> Any:
        if self.timeout and not self.num_workers:
            raise ValueError("timeout needs workers, since a sample cannot be stopped in the rank itself")
        loaded, self._loaded, loop, self._loop = self._loaded, None, self._loop, None
        saved = loaded and loaded["pass"]
        if loaded and saved and not saved["finished"]:
            return self._resume(loaded)
        if loaded:
            self._drop_workers()
        return self._open(self._begin(saved, loop), None)

    def state_dict(self) -> State:
        """The place after the last batch that the latest iterator has given. It is this rank's own."""
        if self._loaded is not None:
            return copy.deepcopy(self._loaded)
        draws_here = not self.num_workers or self.generator is None
        return self._state() | {"random": copy.deepcopy(_seeds.snapshot()) if draws_here else None}

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """The next iterator goes on from there. Of a list with every rank's state, this rank's is used."""
        states = [state] if isinstance(state, Mapping) else state
        for each in states or [{}]:
            if not isinstance(each, Mapping) or "instep_loader" not in each:
                raise ValueError("this is not the state_dict of an instep.DataLoader")
            if each["instep_loader"] != FORMAT:
                raise ValueError(f"the loader's state has format {each['instep_loader']}; upgrade instep")
        rank, ranks = _torch.rank_and_ranks()
        own = copy.deepcopy(dict(next((it for it in states if it["rank"] == rank), states[0])))
        self._require_fit(own)
        if own["rank"] != rank:
            self._adopt(own, resized=own["ranks"] != ranks)
        # With another number of ranks, one that had run out still gets its share of what the others had left.
        if any(
            it["pass"] and not it["pass"]["finished"] for it in (states if own["ranks"] != ranks else [own])
        ):
            if own["ranks"] != ranks and (dealer := self._dealer()):
                dealer.load_state_dict(
                    _samplers_state(state)
                    if isinstance(state, Mapping)
                    else list(map(_samplers_state, state))
                )
                own["deal"] = dealer._opening()
                own["pass"]["finished"] = True
            else:
                self._require_same_pass(own)
        elif "deal" in own and (dealer := self._dealer()):
            dealer._start_at(own["deal"]["epoch"], own["deal"]["earlier"])
        else:
            set_epochs(self, own["epochs"])
        _seeds.set_states(generators_of(self), own["generators"])
        if own.get("random") and own["rank"] == rank:
            _seeds.restore(own["random"])
        self._loaded = own

    def _state(self) -> State:
        """Without the global random state, which a Job keeps itself."""
        if self._loaded is not None:
            return self._loaded
        rank, ranks = _torch.rank_and_ranks()
        return {
            "instep_loader": FORMAT,
            "rank": rank,
            "ranks": ranks,
            "settings": self._settings(),
            "generators": _seeds.states_of(generators_of(self)),
            "epochs": epochs_of(self),
            "pass": self._place and self._place.state(),
        }

    def _settings(self) -> dict[str, Any]:
        iterable = isinstance(self.dataset, IterableDataset)
        sized = not iterable and hasattr(type(self.dataset), "__len__")
        return {
            "kind of dataset": "iterable" if iterable else "indexed",
            "dataset's length": len(self.dataset) if sized else None,  # type: ignore[arg-type]
            "batch_size": self.batch_size,
            "num_workers": self.num_workers,
        }

    def _require_fit(self, state: State) -> None:
        if len(state["generators"]) != (own := len(generators_of(self))):
            raise ValueError(f"this loader has {own} generators, but {len(state['generators'])} in the state")
        # Each worker has its own copy of the dataset, and its own part of an iterable one.
        if self._marks_to_use(state):
            self._require_settings(state, "kind of dataset", "num_workers")

    def _marks_to_use(self, state: State) -> list[State]:
        saved = state["pass"]
        in_use = saved and (not saved["finished"] or self._keeps_datasets())
        return list(saved["datasets"].values()) if in_use else []

    def _adopt(self, state: State, *, resized: bool) -> None:
        """Another rank's state must not put this one on that rank's data."""
        generators = generators_of(self)
        seeded_alike = list(map(_seeds.seed_in, state["generators"])) == [
            it.initial_seed() for it in generators
        ]
        if any("dataset" in mark or "iterator" in mark for mark in self._marks_to_use(state)):
            reason = "it holds that rank's place in its dataset"
        elif not seeded_alike and not resized:
            reason = "its generator has another seed"
        else:
            if not seeded_alike:
                state["generators"] = _seeds.states_of(generators)
            return
        raise ValueError(f"the loader's state is rank {state['rank']}'s, and {reason}. Load each rank's own")

    def _require_same_pass(self, state: State) -> None:
        self._require_settings(state, "kind of dataset", "dataset's length", "batch_size")
        if state["ranks"] != (ranks := _torch.rank_and_ranks()[1]):
            raise ValueError(
                f"the loader's state is from the middle of an epoch with {state['ranks']} ranks, and there "
                f"are {ranks}. Only instep.Sampler can deal the rest of an epoch again"
            )

    def _require_settings(self, state: State, *names: str) -> None:
        for name in names:
            if (own := self._settings()[name]) != (saved := state["settings"][name]):
                raise ValueError(f"this loader's {name} is {own}, but {saved} in the state")

    def _dealer(self) -> Sampler | None:
        stock = self.batch_sampler is None or type(self.batch_sampler) is BatchSampler
        return self.sampler if stock and isinstance(self.sampler, Sampler) else None

    def _keeps_datasets(self) -> bool:
        """Whether a pass goes on with the copies of the dataset that the one before had."""
        return self.persistent_workers or not self.num_workers

    def _begin(self, saved: State | None, loop: object) -> Place:
        """It draws from the generators as torch does, so that the same seed gives the same order."""
        order, running = Order(self), self._iterator
        marks: dict[int, Mark] = {}
        if saved and self._keeps_datasets():
            marks = marks_in(saved)
        elif running is not None:
            marks = running.place.marks
        marks = {worker: mark.for_next_pass() for worker, mark in marks.items()}
        pipe_seed = _torch.draw_pipe_seed(self.dataset, self.generator)
        if self.persistent_workers and (loop or saved or running is not None):
            order.begin()
            if loop:
                # Neither depends on the epoch in which the workers start.
                base_seed = _seeds.mixed((self.generator or torch.default_generator).initial_seed())
                return Place(order, base_seed, _seeds.mixed(loop), pipe_seed, marks=marks)
            base_seed, key = (
                (saved["base_seed"], saved["key"]) if saved else (running.base_seed, running.place.key)
            )
            return Place(order, base_seed, _seeds.mixed(key), pipe_seed, marks=marks)
        order.begin()
        base_seed = _seeds.draw_seed(self.generator)
        if self.num_workers:
            order.begin()
            _torch.draw_pipe_seed(self.dataset, self.generator)
        return Place(order, base_seed, 0, pipe_seed, marks=marks)

    def _resume(self, state: State, *, only_open: bool = False) -> Any:
        saved, order = state["pass"], Order(self)
        with _seeds.put_back(order.generators):
            order.resume(saved["order"], own=state["rank"] == _torch.rank_and_ranks()[0])
        if only_open:
            order.end_here()
        self._drop_workers()
        return self._open(Place.from_state(order, saved), saved["order"])

    def _open(self, place: Place, resumed: State | None) -> Iterator[Any]:
        batched = self.batch_sampler is not None
        recipe = Recipe(
            self.dataset,
            self.collate_fn,
            batched,
            self.batch_size or 1,
            self.drop_last,
            self.on_error == "skip",
        )
        self._place = place
        if not self.num_workers:
            in_process = InProcess(self, recipe)
            in_process.open(self, place, resumed)
            return in_process
        if self._iterator is not None and self._iterator.base_seed != place.base_seed:
            self._drop_workers()
        parallel: Parallel = self._iterator
        if parallel is None:
            parallel = Parallel(self, recipe, place.base_seed)
        if self.persistent_workers:
            self._iterator = parallel
        parallel.begin(self, place)
        return parallel

    def _drop_workers(self) -> None:
        if self._iterator is not None:
            self._iterator.end()
            self._iterator = None


def _samplers_state(state: Mapping[str, Any]) -> State:
    """What a loader's `Sampler` would have said, had the workers not taken indices ahead."""
    order = state["pass"] and state["pass"]["order"]
    if not order or not isinstance(opening := order["samplers"][-1], dict):
        raise ValueError("another number of ranks needs the states of loaders with an instep.Sampler")
    done = order["drawn"] - len(order["open"])
    if min(order["open"], default=done) != done:
        raise ValueError("another number of ranks needs the state of a loader with in_order=True")
    return opening | {"taken": done * (state["settings"]["batch_size"] or 1)}
