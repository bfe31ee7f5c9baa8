"""`job.batches(...)`: gives each rank a batch for every step, until all have run out."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from instep._core import JobCall, Plan, PlanKind, Refused, waits_for_data
from instep.job import _fillers, _hooks, _parcels, _random
from instep.job._batch import Accumulated, Kept
from instep.job._progress import Progress
from instep.job._step import Turn
from instep.resuming._deal import Deal, Loop
from instep.resuming._place import Place, parts_of


class Batches:
    def __init__(self, job: Progress, iterable: Iterable[Any], accumulate: int | None) -> None:
        self._job = job
        self._iterable = iterable
        self._accumulate = accumulate
        self._loop: Loop | None = None  # while it is under way
        try:
            own = len(iterable)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            own = -1
        self._lengths = list(map(int, job.link.team.exchange(JobCall.LOOP, b"%d" % own)))

    def __len__(self) -> int:
        """The number of steps if none is lost: that of the rank with the most batches."""
        if min(self._lengths) < 0:
            raise TypeError("job.batches(...) has no len, since a rank's iterable has none")
        if (deal := self._deal()) is None:
            return self._steps(max(self._lengths))
        return deal.first_index + self._steps(self._shares(deal)[1])

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        job = self._job
        job.make_ready("a loop over job.batches")
        if job.stopped:
            if not (job.custody and job.custody.resumed):
                job.warn_once("job.batches gives nothing after job.stop(), which ends only it and job.epochs")
            return
        _hooks.turns[:] = [turn for turn in _hooks.turns if turn.job is not job]
        job.refresh()
        loop, length = self._next_loop(), self._lengths[job.link.rank]
        job.outer_loops += not job.in_epoch
        job.inner_loops += 1
        place = job.custody.bookmark.begin_loop(loop, self._iterable, length) if job.custody else Place(loop)
        if place is None:
            return
        for part in parts_of(self._iterable) if job.in_epoch else ():
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(job.epoch)
            # Fabric's loader sets the epoch again, to a count of its own that a restart puts back to 0.
            if type(part).__name__ == "_FabricDataLoader":
                vars(part)["_num_iter_calls"] = job.epoch
        job.in_loop, self._loop = True, loop
        supply = _Supply(place, functools.partial(self._open, place), self._accumulate or 1)
        try:
            yield from self._run(supply)
        finally:
            job.in_loop, self._loop = False, None
            if job.custody:
                job.custody.bookmark.close(ran_out=supply.ran_out)
        del supply  # its batches must not stay through the save that may follow
        if job.custody:
            job.custody.end_loop()
        if job.stopped and not job.in_epoch:
            job.summary.tell()

    def _open(self, place: Place) -> tuple[Iterator[Any], list[Any]]:
        job = self._job
        if job.custody is None:
            return iter(self._iterable), []
        own, most = map(self._steps, self._shares(self._deal()))
        needs_filler = min(self._lengths) < 0 or (own <= self._steps(place.taken) and own < most)
        return job.custody.bookmark.open(self._iterable, place, needs_filler)

    def _next_loop(self) -> Loop:
        job = self._job
        return (
            (job.outer_loops, job.epoch, job.inner_loops + 1)
            if job.in_epoch
            else (job.outer_loops + 1, -1, 0)
        )

    def _deal(self) -> Deal | None:
        job, loop = self._job, self._loop or self._next_loop()
        if job.custody is None:
            return None
        return job.custody.bookmark.deal_of(loop, self._iterable, self._lengths[job.link.rank])

    def _shares(self, deal: Deal | None) -> tuple[int, int]:
        """How many batches this rank has, and the one with the most."""
        own, most = self._lengths[self._job.link.rank], max(self._lengths)
        if deal is None:
            return own, most
        if deal.earlier and deal.source:
            return deal.source.length - deal.skip, deal.most
        return (0, 0) if deal.over else (max(own - deal.skip, 0), max(most - deal.skip, 0))

    def _steps(self, batches: int) -> int:
        return -(-batches // (self._accumulate or 1))

    def _run(self, supply: "_Supply") -> Iterator[Any]:
        job, call, promised = self._job, JobCall.FIRST_BATCH, False
        steps = self._steps(self._shares(self._deal())[0]) if job.link.spans_hosts else 0
        while True:
            job.batch_index = supply.place.batch_index
            if job.custody:
                job.custody.before_point(supply.place, fetches=supply.own is None)
            if not (job.wants_to_stop or job.signal):
                supply.fetch()
            unmet = promised and job.goes_on_unmet(has_batch=supply.own is not None)
            length = supply.own.length if supply.own else 0
            plan = None if unmet else job.meet(call, length, supply.filler is not None)
            if plan is not None and plan.kind != PlanKind.UNEVEN:
                return
            call, turn = JobCall.BATCH, Turn(job)
            if unmet and not length:
                batches = _give_against_promise(job, supply, turn)
            else:
                batches = supply.give() if plan is None else _give_unevenly(job, plan, supply, turn)
            if steps > 0:
                turn.expects_more = self._steps(supply.place.taken) + 1 < steps
            item = batches[0] if self._accumulate is None else Accumulated(batches, turn)
            turn.length, turn.ran_out = len(batches), supply.ran_out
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
            promised = turn.promised


class _Supply:
    """This rank's batch for the next step, and one to run in its place once there are no more."""

    def __init__(
        self, place: Place, start: Callable[[], tuple[Iterator[Any], list[Any]]], length: int
    ) -> None:
        self.place = place
        # It waits until the first resume point is noted, since starting draws random numbers and may fail.
        self._start: Callable[[], tuple[Iterator[Any], list[Any]]] | None = start
        self._iterator: Iterator[Any] = iter(())
        self.ran_out = False
        self._length = length
        self.own: Kept | None = None
        self.filler: Kept | None = None
        # Copying every batch would be dear, so a committed step shows whether the program edits them.
        self._program_edits: bool | None = None

    @waits_for_data
    def fetch(self) -> None:
        if self._start:
            (self._iterator, earlier), self._start = self._start(), None
            self.filler = Kept(earlier, copy_tensors=True) if earlier else None
        if self.own is None and not self.ran_out:
            batches = list(itertools.islice(self._iterator, self._length))
            if len(batches) < self._length:
                self._iterator, self.ran_out = iter(()), True
            if batches:
                self.own = Kept(batches, copy_tensors=self._program_edits is not False)
            else:
                self.place = self.place._replace(ran_out=True)

    def give(self) -> list[Any]:
        assert self.own is not None
        return self.own.give()

    def finish(self, turn: Turn) -> None:
        self.place = self.place.after(
            turn.length, filler=turn.filler, ran_out=self.ran_out, dropped=turn.dropped
        )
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
        if job.custody:
            job.custody.recorder.refresh()
    supply.finish(turn)


def _give_against_promise(job: Progress, supply: _Supply, turn: Turn) -> list[Any]:
    """Other ranks have gone on, so this one must run a step too. A signal can wait until after it."""
    if not job.wants_to_stop:
        supply.fetch()
    if supply.own is not None:
        return supply.give()
    assert supply.filler is not None
    turn.filler = turn.retracts = True
    return supply.filler.as_filler(supply.filler.length)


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
    """An earlier batch is likelier to be good. It is lent only once, since it may have been passed over."""
    kept, supply.filler = supply.filler or supply.own, None
    assert kept is not None
    try:
        return _parcels.pack(kept.as_filler(1)[0])
    except Exception as error:
        raise Refused(
            f"a rank with no data needs a batch as its filler, but it cannot be pickled: {error}"
        ) from error
