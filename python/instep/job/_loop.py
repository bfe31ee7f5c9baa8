"""`job.batches(...)`: gives each rank a batch for every step, until all have run out."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from instep._core import JobCall, Plan, PlanKind, Refused
from instep.job import _fillers, _hooks, _parcels, _random
from instep.job._batch import Accumulated, Kept
from instep.job._progress import Progress
from instep.job._step import Turn


class Batches:
    def __init__(self, job: Progress, iterable: Iterable[Any], accumulate: int | None) -> None:
        self._job = job
        self._iterable = iterable
        self._accumulate = accumulate
        try:
            own = -(-len(iterable) // (accumulate or 1))  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            own = -1
        self._lengths = list(map(int, job.link.team.exchange(JobCall.LOOP, b"%d" % own)))

    def __len__(self) -> int:
        """The number of steps if none is lost: that of the rank with the most batches."""
        if min(self._lengths) < 0:
            raise TypeError("job.batches(...) has no len, since a rank's iterable has none")
        return max(self._lengths)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        job = self._job
        job.make_ready("a loop over job.batches")
        if job.stopped:
            job.warn_once("job.batches gives nothing after job.stop(), which ends only it and job.epochs")
            return
        _hooks.turns[:] = [turn for turn in _hooks.turns if turn.job is not job]
        job.refresh()
        job.batch_index = 0
        if job.in_epoch:
            _set_epoch(self._iterable, job.epoch)
        supply = _Supply(self._iterable, self._accumulate or 1)
        call = JobCall.FIRST_BATCH
        while True:
            if not job.wants_to_stop:
                supply.fetch()
            plan = job.meet(call, supply.own.length if supply.own else 0, supply.filler is not None)
            if plan is not None and plan.kind != PlanKind.UNEVEN:
                return
            call, turn = JobCall.BATCH, Turn(job)
            batches = supply.give() if plan is None else _give_unevenly(job, plan, supply, turn)
            item = batches[0] if self._accumulate is None else Accumulated(batches, turn)
            del batches
            job.snapshot.take()
            _hooks.turns.append(turn)
            try:
                if turn.real:
                    turn.weights = contextlib.ExitStack()
                    _fillers.weigh_gradients(job.state, job.link, turn.real, turn.weights)
                yield item
            finally:
                turn.stop_weighing()
                if self._accumulate is not None:
                    item.end()
                if not (superseded := turn not in _hooks.turns):
                    _hooks.turns.remove(turn)
            del item
            if superseded:
                raise Refused(
                    "another loop over this Job's batches began inside this one. To validate, use "
                    "job.evaluate; for two loaders at once, job.batches(zip(a, b))"
                )
            _take_back(job, supply, turn)


class _Supply:
    """This rank's batch for the next step, and one to run in its place once there are no more."""

    def __init__(self, iterable: Iterable[Any], length: int) -> None:
        self._iterator: Iterator[Any] | None = iter(iterable)
        self._length = length
        self.own: Kept | None = None
        self.filler: Kept | None = None
        # Copying every batch would be dear, so a committed step shows whether the program edits them.
        self._program_edits: bool | None = None

    def fetch(self) -> None:
        if self.own is None and self._iterator is not None:
            batches = list(itertools.islice(self._iterator, self._length))
            if len(batches) < self._length:
                self._iterator = None
            if batches:
                self.own = Kept(batches, copy_tensors=self._program_edits is not False)

    def give(self) -> list[Any]:
        assert self.own is not None
        return self.own.give()

    def finish(self, turn: Turn) -> None:
        if turn.filler:
            # One that has failed would fail again.
            self.filler = None if turn.dropped else self.filler
        elif self.own is not None:
            if turn.committed or not turn.stepped:
                self._program_edits = self._program_edits or self.own.edited()
                self.filler = self.own
            self.own = None


def _take_back(job: Progress, supply: _Supply, turn: Turn) -> None:
    job.make_ready("taking the next batch")
    if turn.lost:
        # Once more, for what the program has done since the block.
        job.snapshot.restore()
        if not turn.dropped:
            _random.restore(job.snapshot.random, job.state.device)
            return
    elif job.state.has_lazy_modules:
        job.refresh()
    supply.finish(turn)
    job.batch_index += not (turn.filler and turn.lost)


def _give_unevenly(job: Progress, plan: Plan, supply: _Supply, turn: Turn) -> list[Any]:
    link, turn.real = job.link, plan.real
    if job.state.sharded_by:
        raise Refused(
            f"with sharded state ({job.state.sharded_by}) every rank needs the same number of batches, but "
            f"only ranks {turn.real} have a batch {job.batch_index}"
        )
    if any(isinstance(module, torch.nn.SyncBatchNorm) for module in job.state.submodules):
        job.warn_once("SyncBatchNorm counts the fillers of ranks that have run out of data in its statistics")
    if plan.needs_loan:
        lender = turn.real[0]
        loan = link.team.exchange(JobCall.FILLER, _loan(supply) if link.rank == lender else b"")[lender]
        if supply.own is None and supply.filler is None:
            supply.filler = Kept([_parcels.unpack(loan, job.state.device)], copy_tensors=True)
    if supply.own is not None:
        return supply.give()
    assert supply.filler is not None
    turn.filler = True
    return supply.filler.as_filler(plan.filler_length)


def _loan(supply: _Supply) -> bytes:
    """A batch that has been trained on is known to be good."""
    kept = supply.filler or supply.own
    assert kept is not None
    try:
        return _parcels.pack(kept.as_filler(1)[0])
    except Exception as error:
        raise Refused(
            f"a rank with no data needs a batch as its filler, but it cannot be pickled: {error}"
        ) from error


def _set_epoch(source: object, epoch: int, depth: int = 3) -> None:
    if callable(set_epoch := getattr(source, "set_epoch", None)):
        set_epoch(epoch)
    # tqdm keeps what it wraps as `iterable`.
    for name in ("sampler", "batch_sampler", "iterable") if depth else ():
        if (inner := getattr(source, name, None)) is not None:
            _set_epoch(inner, epoch, depth - 1)
