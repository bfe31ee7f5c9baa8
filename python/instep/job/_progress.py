"""What a Job's loops and steps share: its state, its rules, and how far it has come."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from instep._core import ECHO_PREFIX, JobCall, Plan, PlanKind, Refused, Skips, count_commit
from instep.job import _hooks, _torch
from instep.job._checks import ParameterWatch
from instep.job._metrics import Metrics
from instep.job._snapshot import EntryCopy, Snapshot
from instep.job._state import State
from instep.job._summary import Summary
from instep.job._team import Link, tell

if TYPE_CHECKING:
    from instep.resuming._custody import Custody

_CPU = torch.device("cpu")


class Progress:
    custody: "Custody | None" = None  # where neither a supervisor nor a folder could take the state

    # For a donor on another thread.
    deciding = False  # the step may be committed at any moment
    updating = False  # the parameters are those of no committed step
    entry_copy: EntryCopy | None = None  # has those, in a step with `undo=True`
    stream: Any = None  # on the device, that of the last update
    updated: Any = None  # an event on it, after that update
    unmended: list[int] | None = None  # the ranks with data, until a step with fillers has mended the buffers
    sample_before_once: int | None = None
    frozen = False  # the donor has begun, and no update may

    can_pause = False  # for a new host

    def __init__(
        self, state: State, link: Link, skip_on: tuple[type[Exception], ...], max_skips: int
    ) -> None:
        self.state = state
        self.link = link
        self.skip_on = skip_on
        self.max_skips = max_skips
        self.skips = Skips(max_skips)
        self.metrics = Metrics()
        self.summary = Summary(self)
        self.step_count = 0
        self.batch_index = 0
        self.epoch = 0
        self.in_epoch = False
        self.in_loop = False
        self.outer_loops = 0  # begun outside epochs
        self.inner_loops = 0  # begun in this epoch
        self.wants_to_stop = False
        self.stopped = False
        # A digest of what must be the same on all ranks for their models to stay equal.
        self.history = 0
        self.last_updates: list[int] = []
        self.made_alone = _hooks.here.alone
        self._warned: set[str] = set()
        self.refresh()

    def refresh(self) -> None:
        self.state.refresh()
        self.snapshot = Snapshot(self.state)
        self.parameter_watch = ParameterWatch(self.state)
        for name in self.state.large_dicts():
            self.warn_once(
                f"state[{name!r}] is large, and is copied before every step; dicts are for small values"
            )

    def warn_once(self, text: str) -> None:
        if self.link.rank == 0 and text not in self._warned:
            self._warned.add(text)
            tell("warning", f"warning: {text}")

    def make_ready(self, what: str) -> None:
        """Comes before `what`, which all ranks do together between steps."""
        if _hooks.here.step is not None:
            raise Refused(f"{what} cannot be inside `with job.step():`")
        if _hooks.here.alone and not self.made_alone:
            raise Refused(f"{what} needs all ranks, so it cannot be inside job.once or job.evaluate")
        self.link.make_ready()

    def allow_updates(self) -> None:
        was_updating, self.updating = self.updating, True
        if self.frozen:
            self.updating = was_updating
            self.require_no_hand_over()

    def require_no_hand_over(self) -> None:
        if self.frozen:
            raise dist.DistBackendError(f"{ECHO_PREFIX}this Job has ended in a hand-over")

    @property
    def signal(self) -> int:
        """The one that has asked this rank to save and exit, or 0."""
        return self.custody.signal if self.custody else 0

    def end_update(self) -> None:
        """The parameters are those of a committed step, once the device has come this far."""
        if (device := self.state.device) != _CPU and self.custody:
            module = torch.get_device_module(device)
            self.stream, self.updated = module.current_stream(device), self.updated or module.Event()
            self.updated.record(self.stream)
        self.entry_copy = None

    def count_step(self) -> None:
        if self.custody and self.state.device != _CPU:
            self.custody.recorder.at_commit()
        self.end_update()
        self.step_count += 1
        if not self.made_alone:
            count_commit(self.step_count)
            self.summary.note_step(self.step_count)
        if self.custody:
            self.custody.count_step()

    def meet(self, call: JobCall, batches: int, has_filler: bool = False) -> Plan | None:
        """A resume point. None means that every rank has something to go on with."""
        plan = self.link.team.meet(
            call, self.history, batches, has_filler, self.wants_to_stop, self.signal, self.can_pause
        )
        if plan is not None:
            if plan.kind in (PlanKind.PAUSED, PlanKind.SIGNALLED):
                self.summary.drop()
            if plan.kind == PlanKind.PAUSED and self.custody:
                self.custody.pause()
                self.can_pause = False
                return self.meet(call, batches, has_filler)
            if plan.kind == PlanKind.SIGNALLED and self.custody:
                self.custody.save_and_exit(plan.signal)
            if plan.kind == PlanKind.DIVERGED:
                self.link.broken_by = (
                    "its ranks' models may differ, since they did not end the last step alike. After the "
                    "first update, every rank must make the same updates and run to the end of the block"
                )
                self.link.make_ready()
            self.stopped = plan.kind == PlanKind.STOP
        for ddp in self.state.ddps:
            _torch.reorder_buckets(ddp)
        if self.custody:
            self.custody.after_point(met=True)
        return plan

    def can_promise(self) -> bool:
        """Whether this rank has no need of a meeting at the next resume point, as far as it knows.

        A promise that is broken costs a lost step, so it is given only where steps can be undone.
        """
        return not (
            self.wants_to_stop
            or self.signal
            or (self.can_pause and self.link.team.pause_is_asked)
            or (self.custody and self.custody.save_is_due)
            or self.state.sharded_by
            or any(map(_torch.has_stateful_hook, self.state.ddps))
        )

    def goes_on_unmet(self, *, has_batch: bool) -> bool:
        """A resume point for which all ranks have promised. They meet only if none has a batch after all."""
        if self.link.team.all_object(not has_batch):
            return False
        for ddp in self.state.ddps:
            _torch.reorder_buckets(ddp)
        if self.custody:
            self.custody.after_point(met=False)
        return True
