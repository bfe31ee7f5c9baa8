"""The public face of a Job. It checks arguments, and hands over to the module for each part."""

import json
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from instep._core import JobCall, PlanKind, Refused, Team
from instep.job import _alone, _arguments, _hooks, _metrics, _summary, _team
from instep.job._loop import Batches
from instep.job._progress import Progress
from instep.job._state import State
from instep.job._step import Step
from instep.resuming import _custody, _folder
from instep.resuming._place import Place

_Result = TypeVar("_Result")
_ExceptionTypes = type[Exception] | Iterable[type[Exception]]


class Job:
    """Training in which every step is committed on all ranks or on none. Every rank makes one, alike.

    `state` maps names to models, optimizers, schedulers, scalers, anything else with `state_dict` and
    `load_state_dict`, and plain dicts. Running out of memory, or an exception in `skip_on`, costs only the
    batch. More than `max_skips` lost steps in a row end the job.

    The state is restored here, from a hand-over or from the newest checkpoint in `checkpoint_dir/name`.
    `name` is by default the Job's place among those of the script, from 1. A checkpoint is written every
    `checkpoint_every` seconds, and `keep` of them stay. One with another `config` is refused.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        *,
        name: str | None = None,
        config: Mapping[Any, Any] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 600,
        keep: int = 3,
        skip_on: _ExceptionTypes = (),
        max_skips: int = 10,
    ) -> None:
        sorted_state = State(state)
        skipping = (
            _arguments.exception_types(skip_on),
            _arguments.whole_number("max_skips", max_skips, least=0),
        )
        alone = _hooks.here.alone
        settings = _arguments.settings_of(
            name, config, checkpoint_dir, checkpoint_every, keep, counts=not alone
        )
        self._has_group = _team.in_a_group() and not alone
        link = _team.link_to_world() if self._has_group else _team.Link(Team())
        _hooks.install()
        self._progress = job = Progress(sorted_state, link, *skipping)
        job.make_ready("making a Job")
        if not alone:
            _summary.tell_of_earlier_jobs()
            job.summary.name = settings.name if link.place == 0 else ""
        folder = settings.checkpoint_dir and os.fspath(settings.checkpoint_dir)
        self._agree_on(
            {"state": list(state), "name": settings.name, "checkpoint_dir": folder, "max_skips": skipping[1]}
        )
        if folder and alone:
            raise Refused("a Job inside job.once or job.evaluate cannot have a checkpoint_dir")
        if _custody.is_needed(settings) and not alone:
            job.custody = _custody_for(job.state)(job, settings, self._has_group)
        self._id = job.custody.identity.id if job.custody else self._agreed_id()

    @property
    def id(self) -> str:
        """The same on all ranks, after every restart, and after a relaunch that resumes."""
        return self._id

    @property
    def resumed(self) -> bool:
        """Whether state was restored."""
        return self._progress.custody is not None and self._progress.custody.resumed

    @property
    def step_count(self) -> int:
        """The number of committed steps."""
        return self._progress.step_count

    @property
    def batch_index(self) -> int:
        """The place of this rank's batch in the loop, from 0. It stays when the batch comes again."""
        return self._progress.batch_index

    def epochs(self, count: int) -> Iterator[int]:
        """The epochs up to `count` that are still to do. `batches` then calls samplers' `set_epoch`."""
        return self._epochs(_arguments.whole_number("the number of epochs", count, least=0))

    def batches(self, iterable: Iterable[Any], *, accumulate: int | None = None) -> Batches:
        """Gives a batch again if its step was lost through another rank, and fillers once this rank runs out.

        With `accumulate=N` it gives sequences of up to N batches, which sync gradients only on their last.
        Every rank calls it.
        """
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"job.batches takes an iterable, such as a loader or range(n), not {iterable!r}")
        if accumulate is not None:
            accumulate = _arguments.whole_number("accumulate", accumulate, least=1)
        self._progress.make_ready("job.batches")
        if not self._has_group and _team.in_a_group() and dist.get_world_size() > 1:
            raise Refused("this Job was made before its process group; call init_process_group first")
        return Batches(self._progress, iterable, accumulate)

    def step(self, *, undo: bool = False) -> Step:
        """The transaction, for a `with` block. The ranks agree just before its first update.

        `undo=True` copies the state on entry and agrees at the block's end, for steps that communicate or may
        fail after an update.
        """
        return Step(self._progress, undo)

    def stop(self) -> None:
        """Makes all ranks leave `batches` and `epochs` after the same step. Any rank may call it."""
        self._progress.wants_to_stop = True

    def once(self, function: Callable[..., _Result], /, *args: Any) -> _Result:
        """Runs the function on rank 0, as a group of one. Every rank calls this, and gets the result."""
        result: _Result = _alone.run_alone(self._progress, JobCall.ONCE, function, args)[0]
        return result

    def evaluate(self, function: Callable[..., _Result], /, *args: Any) -> list[_Result]:
        """Runs the function on every rank, each as a group of one. Every rank gets the list of results."""
        return _alone.run_alone(self._progress, JobCall.EVALUATE, function, args)

    def metrics(self) -> dict[str, float]:
        """The means over all ranks of what steps have recorded since the last call. Every rank calls it."""
        job = self._progress
        job.make_ready("job.metrics()")
        totals = job.link.team.exchange(JobCall.METRICS, json.dumps(job.metrics.take()).encode())
        return _metrics.means_of(list(map(json.loads, totals)))

    def save(self, name: str | None = None) -> Path:
        """Starts a checkpoint, and returns its path. One with a name is never pruned. Every rank calls it."""
        job = self._progress
        file = (
            None
            if name is None
            else _folder.require_name("a checkpoint's name", name).removesuffix(".pt") + ".pt"
        )
        if job.custody is None or not job.custody.has_checkpoint_dir:
            raise Refused("job.save needs a Job with a checkpoint_dir")
        job.make_ready("job.save")
        return job.custody.save(file)

    def _agree_on(self, settings: dict[str, object]) -> None:
        link = self._progress.link
        ranks = list(map(json.loads, link.team.exchange(JobCall.START, json.dumps(settings).encode())))
        for rank, theirs in enumerate(ranks):
            for name in ranks[0]:
                # Each host may have a folder of its own.
                by_host = name == "checkpoint_dir" and ranks[0][name] and theirs[name]
                first = rank - rank % link.ranks_per_host if by_host else 0
                if theirs[name] != ranks[first][name]:
                    raise Refused(
                        f"the ranks' Jobs differ: {name} is {ranks[first][name]} on rank {first}, "
                        f"{theirs[name]} on rank {rank}"
                    )

    def _agreed_id(self) -> str:
        return self._progress.link.team.exchange(JobCall.START, os.urandom(8))[0].hex()

    def _epochs(self, count: int) -> Iterator[int]:
        job = self._progress
        custody = job.custody
        if custody:
            custody.in_epochs = True
        try:
            ended_here = yield from self._each_epoch(count)
        finally:
            if custody:
                custody.in_epochs = False
        if ended_here and job.custody:
            job.custody.come_to_rest(finished=True)
        job.summary.tell()

    def _each_epoch(self, count: int) -> Generator[int, None, bool]:
        """Returns False if they had ended before the resume point."""
        job = self._progress
        job.make_ready("job.epochs")
        while not job.stopped:
            if job.custody and job.custody.bookmark.passes_over_epoch_point(count):
                if job.epoch >= count:
                    return False
            elif not self._meet_for_epoch(count):
                break
            job.in_epoch, job.inner_loops = True, 0
            try:
                yield job.epoch
            finally:
                job.in_epoch = False
            job.epoch += 1
            job.make_ready("job.epochs")
        return True

    def _meet_for_epoch(self, count: int) -> bool:
        job = self._progress
        if job.custody:
            job.custody.before_point(Place())
        plan = job.meet(JobCall.EPOCH, int(job.epoch < count))
        if plan is not None and plan.kind == PlanKind.UNEVEN:
            raise Refused(f"every rank needs the same number of epochs, but only ranks {plan.real} go on")
        return plan is None


def _custody_for(state: State) -> type[_custody.Custody]:
    if not state.sharded_by:
        return _custody.Custody
    # Importing torch.distributed.checkpoint takes a second.
    from instep.resuming.sharded._custody import ShardedCustody

    return ShardedCustody
