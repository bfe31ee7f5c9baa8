"""The loader's iterator with workers: it feeds them, gives their batches, and replaces those that fail."""

import time
from typing import Any

from torch.utils.data import DataLoader

from instep._core import Crew, Culprit, Member
from instep.job._team import tell
from instep.loader import _packing, _torch, _troubles
from instep.loader._making import Ended, Mark, Nothing, Recipe, name_of, sample_at
from instep.loader._passes import Pass
from instep.loader._pinning import Pinner
from instep.loader._place import Place
from instep.loader._processes import Processes
from instep.loader._worker import Brief, Opening, Raised, Suspicions

FIRST_NOTICE_SECONDS = 60.0
_LONGEST_TIMEOUT = 1e9


class Parallel(Pass):
    def __init__(self, loader: DataLoader[Any], recipe: Recipe, base_seed: int) -> None:
        super().__init__(loader, recipe)
        if not loader.prefetch_factor:
            raise ValueError("prefetch_factor must be at least 1 where there are workers")
        self.base_seed = base_seed
        self._workers, self._timeout = loader.num_workers, float(min(loader.timeout, _LONGEST_TIMEOUT))
        self._persists, self._worker_init_fn = loader.persistent_workers, loader.worker_init_fn
        self._rank_and_ranks = _torch.rank_and_ranks()
        self._crew = Crew(self._workers, loader.prefetch_factor, loader.in_order, self._timeout)
        self._processes = Processes(self._crew, loader.multiprocessing_context)
        self._packer = _packing.TaskPacker()
        self._serial = 0

    def begin(self, loader: DataLoader[Any], place: Place) -> None:
        super().begin(loader, place)
        self._serial += 1
        self._opening = tuple(Opening(self._serial, place.key, place.pipe_seed))
        self._pinner = Pinner() if self._pins else None
        self._suspicions: dict[int, Suspicions] = {}
        self._unsettled: tuple[int, Mark] | None = None  # the worker and the mark of the batch in hand
        self._has_more = True
        self._samplers_error: Exception | None = None
        self._crew.begin_pass(place.turn)
        for worker, mark in place.marks.items():
            if mark.ended:
                self._crew.retire(worker)
        self._feed()
        for worker in range(self._workers):
            if worker not in self._processes.by_number:
                self._start(worker)

    def end(self) -> None:
        self._has_more = False
        self._processes.end()

    def _start(self, worker: int) -> None:
        mark, suspicions = self.place.marks.get(worker, Mark()), self._suspicions.get(worker, Suspicions())
        seat = worker, self._workers, self._rank_and_ranks
        self._processes.start(
            Brief(self._recipe, self._worker_init_fn, *seat, self.base_seed, self._serial, mark, suspicions)
        )

    def _feed(self) -> None:
        crew, order = self._crew, self.place.order
        while self._has_more and crew.has_vacancy():
            if (drawn := order.draw()) is not None:
                crew.submit(drawn[0], self._packer.pack((self._opening, *drawn)))
                continue
            self._has_more = False
            if not self._persists:
                crew.finish_tasks()

    def _take(self) -> Any:
        crew = self._crew
        if (error := self._samplers_error) is not None:
            self._samplers_error = None
            raise error
        self._feed()
        if (delivery := crew.take() or self._wait()) is None:
            if not self._persists:
                self.end()
            return Ended
        worker, number, data, blocks = delivery
        self._failed, self._unsettled = number, None
        if self._pinner is None:
            batch, skipped, mark = _packing.unpack(data, blocks)
        else:
            batch, skipped, mark = self._pinner.unpack(number, data, blocks)
        self._unsettled = mark and (worker, Mark(*mark))
        if skipped:
            self._tell_of_skips(skipped)
        if type(batch) is Raised:
            batch.wrapper.reraise()
        if batch is Ended:
            crew.retire(worker)
            batch = Nothing
        try:
            self._feed()
        except Exception as failure:
            self._samplers_error = failure  # the batch in hand is given first
        if self._pinner is not None and (coming := crew.peek()):
            self._pinner.start(*coming[1:])
        self._settle(number)
        self._failed = None
        return batch

    def _settle(self, number: int) -> None:
        super()._settle(number)
        place = self.place
        if self._unsettled:
            worker, mark = self._unsettled
            # The random state is sent only when it has changed.
            before = place.marks.get(worker)
            place.marks[worker] = mark if mark.random or not before else mark._replace(random=before.random)
        place.turn = self._crew.turn()

    def _wait(self) -> tuple[int, int, bytes, list[Any]] | None:
        """None if no batch is left."""
        crew, member = self._crew, Member.current()
        began, patience = time.monotonic(), FIRST_NOTICE_SECONDS
        try:
            while awaited := crew.awaited():
                for worker in awaited:
                    self._look_after(worker)
                if awaited != crew.awaited():
                    continue
                if member:
                    member.show_data_wait(self._processes.pid(awaited[0]), self._sample_of(awaited[0]))
                if time.monotonic() - began > patience:
                    self._tell_of_wait(awaited[0], patience)
                    patience *= 4
                if delivery := crew.take():
                    return delivery
            return None
        finally:
            if member:
                member.show_data_wait(0, -1)

    def _sample_of(self, worker: int) -> int:
        number, position = self._crew.whereabouts(worker)
        if position < 0 or self._recipe.iterable:
            return -1
        sample = sample_at(self._recipe, self.place.order.open[number], position)
        sample = sample.tolist() if hasattr(sample, "tolist") else sample
        return sample if type(sample) is int and 0 <= sample < 2**63 else -1

    def _tell_of_wait(self, worker: int, seconds: float) -> None:
        number, position = self._crew.whereabouts(worker)
        pid, at = self._processes.pid(worker), name_of(self._recipe, self.place.order.open[number], position)
        stack = _troubles.describe_briefly(self._crew.stack(worker, pid))
        tell(
            "data_wait",
            f"the loader has waited {seconds:g} s for worker {worker} (pid {pid}), at {at}{stack}",
        )

    def _look_after(self, worker: int) -> None:
        crew, processes = self._crew, self._processes
        if worker not in processes.by_number:
            self._start(worker)
        status = processes.status(worker)
        # What it has finished is given first, so that its successor starts where the rank is.
        if (status is not None or crew.is_overdue(worker)) and not crew.has_delivered(worker):
            self._replace(worker, status)
            self._start(worker)

    def _replace(self, worker: int, status: int | None) -> None:
        crew, recipe, pid = self._crew, self._recipe, self._processes.pid(worker)
        number, position = crew.whereabouts(worker)
        stack = crew.stack(worker, pid) if status is None else _troubles.stack_in(crew.last_words(worker))
        self._processes.kill(worker)
        at = name_of(recipe, self.place.order.open[number], position)
        what = _troubles.describe_failure(worker, pid, status, self._timeout, at)
        where = _troubles.describe_briefly(stack)

        suspicions = self._suspicions.get(worker)
        if suspicions is None or suspicions.number != number:
            suspicions = self._suspicions[worker] = Suspicions(number)
        suspicions.failures += 1
        if status is not None and not stack:
            suspicions.traced = position
        culprit = crew.blame(worker, _troubles.failure_of(status), position)
        if culprit == Culprit.CHANCE:
            mark = self.place.marks.get(worker, Mark())
            rereads = mark.samples > 0 and mark.dataset is None and mark.iterator is None
            how = ", by reading the dataset from its start, which must give the same order" * rereads
            tell("worker_replaced", f"{what}{where}; a new worker makes its batches again{how}", pid=pid)
        elif culprit == Culprit.SAMPLE and recipe.skips and not recipe.iterable:
            suspicions.left_out.add(position)
            self._tell_of_skips([(at, f"{what}{where}, and not for the first time")])
        else:
            # An iterable dataset cannot go past the place, so the next call tries it again.
            if not recipe.iterable:
                crew.give_up_batch(worker)
                self._failed, self._unsettled = number, None
            where = _troubles.describe_stack(stack)
            raise RuntimeError(f"{what}. This batch has ended {suspicions.failures} workers.{where}")
