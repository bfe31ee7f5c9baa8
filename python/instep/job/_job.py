"""The public face of a Job. It checks arguments, and hands over to the module for each part."""

import json
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch.distributed as dist

from instep._core import JobCall, PlanKind, Refused, Team
from instep.job import _alone, _hooks, _metrics, _team
from instep.job._loop import Batches
from instep.job._progress import Progress
from instep.job._state import State
from instep.job._step import Step

_Result = TypeVar("_Result")
_ExceptionTypes = type[Exception] | Iterable[type[Exception]]


class Job:
    """Training in which every step is committed on all ranks or on none. Every rank makes one, alike.

    `state` maps names to models, optimizers, schedulers, scalers, anything else with `state_dict` and
    `load_state_dict`, and plain dicts. Running out of memory, or an exception in `skip_on`, costs only the
    batch. More than `max_skips` lost steps in a row end the job.
    """

    def __init__(
        self, state: Mapping[str, Any], *, skip_on: _ExceptionTypes = (), max_skips: int = 10
    ) -> None:
        sorted_state = State(state)
        settings = _exception_types(skip_on), _whole_number("max_skips", max_skips, least=0)
        self._has_group = _team.in_a_group() and not _hooks.here.alone
        link = _team.link_to_world() if self._has_group else _team.Link(Team())
        _hooks.install()
        self._progress = Progress(sorted_state, link, *settings)
        self._progress.make_ready("making a Job")
        self._agree_on({"state": list(state), "max_skips": settings[1]})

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
        return self._epochs(_whole_number("the number of epochs", count, least=0))

    def batches(self, iterable: Iterable[Any], *, accumulate: int | None = None) -> Batches:
        """Gives a batch again if its step was lost through another rank, and fillers once this rank runs out.

        With `accumulate=N` it gives sequences of up to N batches, which sync gradients only on their last.
        Every rank calls it.
        """
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"job.batches takes an iterable, such as a loader or range(n), not {iterable!r}")
        if accumulate is not None:
            accumulate = _whole_number("accumulate", accumulate, least=1)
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

    def _agree_on(self, settings: dict[str, object]) -> None:
        own = json.dumps(settings).encode()
        ranks = list(map(json.loads, self._progress.link.team.exchange(JobCall.START, own)))
        for rank, theirs in enumerate(ranks):
            for name, value in ranks[0].items():
                if theirs[name] != value:
                    raise Refused(
                        f"the ranks' Jobs differ: {name} is {value} on rank 0, {theirs[name]} on rank {rank}"
                    )

    def _epochs(self, count: int) -> Iterator[int]:
        job = self._progress
        while not job.stopped:
            job.make_ready("job.epochs")
            if (plan := job.meet(JobCall.EPOCH, int(job.epoch < count))) is not None:
                if plan.kind == PlanKind.UNEVEN:
                    raise Refused(
                        f"every rank needs the same number of epochs, but only ranks {plan.real} go on"
                    )
                return
            job.in_epoch = True
            try:
                yield job.epoch
            finally:
                job.in_epoch = False
            job.epoch += 1


def _whole_number(name: str, value: Any, *, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return min(number, 2**62)


def _exception_types(skip_on: Any) -> tuple[type[Exception], ...]:
    kinds = tuple(skip_on) if isinstance(skip_on, Iterable) and not isinstance(skip_on, str) else (skip_on,)
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise TypeError(f"skip_on takes subclasses of Exception, not {kind!r}")
    return kinds
