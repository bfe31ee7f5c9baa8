"""Where a loader is in its data. It outlives the pass's iterator, and is what `state_dict` gives."""

import pickle
from dataclasses import dataclass, field
from typing import Any

from instep.loader._making import Maker, Mark
from instep.loader._order import Order


@dataclass
class Place:
    order: Order
    base_seed: int
    key: int = 0  # tells the seeds of the same workers' passes apart
    pipe_seed: int | None = None
    turn: int = 0  # the worker whose batch is next
    given: int = 0
    finished: bool = False
    marks: dict[int, Mark] = field(default_factory=dict)  # by worker, after its last batch that was given
    maker: Maker | None = None  # where there are no workers, while it is between two batches

    def take_mark(self) -> None:
        """Lets go of the maker."""
        self.marks, self.maker = self._marks(), None

    def leave(self) -> None:
        """The dataset's generator is closed with the loop's iterator, as in torch."""
        if not self.finished:
            self.take_mark()

    def _marks(self) -> dict[int, Mark]:
        if self.maker is None:
            return self.marks
        return {0: mark} if (mark := self.maker.mark()) else {}

    def state(self) -> dict[str, Any]:
        return {
            "base_seed": self.base_seed,
            "key": self.key,
            "pipe_seed": self.pipe_seed,
            "turn": self.turn,
            "given": self.given,
            "finished": self.finished,
            "order": self.order.state(),
            "datasets": {worker: _plain(mark) for worker, mark in self._marks().items()},
        }

    @classmethod
    def from_state(cls, order: Order, state: dict[str, Any]) -> "Place":
        numbers = (state[name] for name in ("base_seed", "key", "pipe_seed", "turn", "given", "finished"))
        return cls(order, *numbers, marks=marks_in(state))  # type: ignore[misc]


_STATES = ("dataset", "iterator")


def marks_in(state: dict[str, Any]) -> dict[int, Mark]:
    return {
        worker: Mark(**saved | {key: pickle.dumps(saved[key]) for key in _STATES if key in saved})
        for worker, saved in state["datasets"].items()
    }


def _plain(mark: Mark) -> dict[str, Any]:
    given = {key: it for key, it in mark._asdict().items() if it is not None}
    return given | {key: pickle.loads(given[key]) for key in _STATES if key in given}
