"""This process's part in a hand-over: as it ends, or on another thread when its world has had a verdict."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from instep import _core
from instep._core import FIRST_REACH, Member, OfferAnswer, OfferStage
from instep.job import _checks, _failures, _hooks
from instep.job._team import tell
from instep.rank import _boot, _link
from instep.resuming import _copies, _plain, _shield

if TYPE_CHECKING:
    from instep.job._progress import Progress
    from instep.resuming._checkpoint import Checkpoint
    from instep.resuming._custody import Custody
    from instep.resuming._saver import Saver

# How long the main thread may take: to learn of a step's decision, to put its parameters in order, and then
# to reach the next resume point. The supervisor waits a minute for the last possible donor.
_SECONDS_TO_DECIDE = 3
_SECONDS_TO_UPDATE = 45
_SECONDS_TO_RUN_ON = 2


class _Holdings:
    def __init__(self) -> None:
        self.enrolled = False
        self.jobs = 0
        self.steps = 0
        # Those with steps that no copy has. They are kept alive, even if the program has let go of them.
        self.unsealed: list[Custody] = []
        self.savers: set[Saver] = set()
        self.lock = threading.Lock()
        self.main_has_left = False
        self.signalled = False

    @property
    def reach(self) -> int:
        return self.jobs * FIRST_REACH + self.steps


_own = _Holdings()
os.register_at_fork(after_in_child=lambda: _own.__init__())  # type: ignore[misc]


def supervisor() -> Member | None:
    """None also for one that only observes."""
    return None if os.environ.get(_boot.OBSERVE_VARIABLE) else Member.current()


def keeps_copies(member: Member | None) -> bool:
    return member is not None and bool(os.environ.get(_boot.COPIES_VARIABLE))


def job_count() -> int:
    return _own.jobs


def reach() -> int:
    return _own.reach


def unsealed() -> list["Custody"]:
    return list(_own.unsealed)


def enrol(member: Member | None, in_group: bool) -> int:
    """For each new Job. Returns its circle."""
    if not _own.enrolled:
        _own.enrolled = True
        if Member.current():
            _link.before_exit.append(_at_exit)
        else:
            atexit.register(lambda: _at_exit(hasattr(sys, "last_value")))
        if member:
            _core.on_verdict(member, lambda: _hand_over(OfferStage.INTERRUPTED))
    _own.jobs += 1
    return _core.join_circle(member, in_group) if member else 0


def count_steps(custody: "Custody", steps: int, reached_last: int = 0) -> int:
    """Returns how many more the last attempt had committed in this Job."""
    _own.steps += steps
    if custody.job.step_count != custody.sealed_step and custody not in _own.unsealed:
        _own.unsealed.append(custody)
    if custody.member:
        _core.show_reach(custody.member, _own.reach)
    return max(0, reached_last - _own.reach) if reached_last // FIRST_REACH == _own.jobs else 0


def reach_if_only(custody: "Custody") -> int:
    """How far the supervisor's copies reach once it has this Job's."""
    return _own.reach if _own.unsealed == [custody] else 0


def note_sealed(custody: "Custody") -> None:
    custody.sealed_step = custody.job.step_count
    _own.unsealed = [it for it in _own.unsealed if it is not custody]


def wait_at_exit_for(saver: "Saver") -> None:
    _own.savers.add(saver)


def wait_for_saves_to(folder: Path) -> None:
    for saver in _own.savers:
        if saver.folder.path == folder:
            saver.wait()


def is_saving_shards() -> bool:
    """No copy stands in for such a checkpoint while it is written."""
    return any(saver.needs_all_ranks and saver.is_busy() for saver in _own.savers)


def note_signal() -> None:
    _own.signalled = True


def is_signalled() -> bool:
    return _own.signalled


def give_the_rest() -> None:
    """All ranks call it before they exit for a pause."""
    if _own.unsealed:
        _hand_over(OfferStage.INTERRUPTED)


@_shield.shielded()
def _at_exit(failed: bool) -> None:
    _own.main_has_left = True
    try:
        for custody in () if failed else unsealed():
            # After a signal a donor saves, where there can be one.
            if not (_own.signalled and custody.has_donors) and _hold_still(custody, interrupted=False):
                custody.save_at_exit()
        _hand_over(OfferStage.INTERRUPTED if failed or _own.signalled else OfferStage.AT_REST)
    finally:
        for saver in _own.savers:
            saver.wait()


def _hand_over(stage: OfferStage) -> None:
    member = supervisor()
    with _own.lock:
        # The supervisor stops the ranks once all have answered.
        for saver in list(_own.savers):
            if saver.needs_all_ranks:
                saver.wait()
        # The step under way may be the first that no copy has.
        for turn in list(_hooks.turns):
            if (custody := turn.job.custody) and custody.has_donors and custody not in _own.unsealed:
                _freeze(turn.job)
        custodies = [it for it in unsealed() if it.has_donors]
        if stage == OfferStage.AT_REST:
            # Another rank may still fail, when this one is gone.
            custodies = [
                it for it in custodies if keeps_copies(member) and (it.job.link.size > 1 or not it.at_rest)
            ]
        interrupted = stage == OfferStage.INTERRUPTED
        if not (custodies and all(_hold_still(it, interrupted=interrupted) for it in custodies)):
            stage = OfferStage.UNABLE
        if member is None:
            if stage != OfferStage.UNABLE and custodies[0].job.link.rank == 0:
                _give(custodies)
            return
        while (answer := _core.offer(member, stage, _own.reach)) == OfferAnswer.WAIT:
            time.sleep(0.001)
        if answer == OfferAnswer.GIVE:
            _core.offer(member, OfferStage.GIVEN if _give(custodies) else OfferStage.UNABLE, _own.reach)
        _own.unsealed = []
        _core.die_on_sigterm()


def _freeze(job: "Progress") -> None:
    if not job.frozen:
        _wait_while(lambda: job.deciding or job.updating, _SECONDS_TO_DECIDE)
        _wait_while(lambda: job.updating and job.entry_copy is None, _SECONDS_TO_UPDATE)
        job.frozen = True


def _hold_still(custody: "Custody", *, interrupted: bool) -> bool:
    """Returns whether this rank's parameters are those of its last committed step, and will stay so."""
    job = custody.job
    _freeze(job)
    if job.updating and job.entry_copy is None:
        return False
    _wait_while(
        lambda: custody.recorder.step_count != job.step_count or job.sample_before_once is not None,
        _SECONDS_TO_RUN_ON,
    )
    try:
        if not _comes_to_an_end(job.updated):
            return False
        trusts_device = not interrupted and _comes_to_an_end(job.stream)
        with _side_stream(job.state.device):
            if job.updating and job.entry_copy:
                job.entry_copy.restore()
            if not _await_own_weights(job):
                return False
            custody.recorder.as_it_stands(trusts_device=trusts_device)
    except Exception as error:
        return _failed_to_give(job, error)
    return True


def _has_other_weights(job: "Progress") -> bool:
    """A function in job.once or job.evaluate may have swapped an average in."""
    before = job.sample_before_once
    return before is not None and before != _checks.sample_of(job.state)


def _await_own_weights(job: "Progress") -> bool:
    _wait_while(lambda: _has_other_weights(job), _SECONDS_TO_UPDATE)
    return not _has_other_weights(job)


def _steady_checkpoint(custody: "Custody") -> "Checkpoint | None":
    """The main thread may still be running, and must not change its tensors while they are written."""
    job = custody.job
    if job.updating and (entry_copy := job.entry_copy):
        entry_copy.restore()
        found = custody.assemble()
        return found and _plain.with_copies(found, entry_copy.contents.copies_by_identity())
    while job.sample_before_once is not None:
        if not _await_own_weights(job):
            return None
        before, found = job.sample_before_once, custody.assemble()
        copied: Checkpoint | None = found and _plain.copied_to_cpu(found)
        if before == _checks.sample_of(job.state):
            return copied
    return custody.assemble()


def _give(custodies: list["Custody"]) -> bool:
    try:
        for custody in custodies:
            with _side_stream(custody.job.state.device):
                checkpoint = _steady_checkpoint(custody)
                if checkpoint is None or not _copies.give(custody, checkpoint, reach_if_only(custody)):
                    return False
            note_sealed(custody)
    except Exception as error:
        return _failed_to_give(custodies[0].job, error)
    return True


def _failed_to_give(job: "Progress", error: Exception) -> bool:
    tell("warning", f"warning: rank {job.link.rank} cannot give its state: {_failures.describe(error)}")
    return False


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and not _own.main_has_left and time.monotonic() < deadline:
        time.sleep(0.001)


def _comes_to_an_end(work: torch.Event | torch.Stream | None) -> bool:
    """It may still be queued on the device, or stuck behind a collective."""
    deadline = time.monotonic() + _SECONDS_TO_DECIDE
    while work is not None and not work.query():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


@contextlib.contextmanager
def _side_stream(device: torch.device) -> Iterator[None]:
    """The main stream may wait for a collective that will never finish."""
    if device.type == "cpu":
        yield
        return
    module = torch.get_device_module(device)
    with module.device(device), module.stream(module.Stream(device)):
        yield
