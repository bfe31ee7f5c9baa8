"""The line that tells how a Job went. A supervisor adds what only it knows: the earlier attempts."""

import atexit
import contextlib
import json
import os
import sys
import weakref
from typing import TYPE_CHECKING

from instep._core import Member
from instep.job._team import tell
from instep.rank import _bulletin, _link
from instep.report._wording import losses

if TYPE_CHECKING:
    from instep.job._progress import Progress


class Summary:
    """It may outlive its Job, whose model must not stay until the program ends."""

    name = ""  # empty for a rank that tells nothing

    def __init__(self, job: "Progress") -> None:
        self._job = weakref.ref(job)
        self._step = 0
        self._skips = 0
        self._seconds = 0.0
        _bulletin.listen()

    @property
    def in_use(self) -> bool:
        job = self._job()
        return job is not None and (job.in_loop or job.in_epoch)

    def note_step(self, step: int) -> None:
        self._step = step
        if self.name and self not in _untold:
            _untold.append(self)
            _tell_at_exit()

    def note_skip(self, seconds: float) -> None:
        self._skips += 1
        self._seconds += seconds
        if self.name and (member := Member.current()):
            member.note("step_lost", b"", f'{{"seconds": {seconds:.6f}}}')

    def drop(self) -> None:
        """The process is about to exit, and the Job is not over."""
        if self in _untold:
            _untold.remove(self)

    def tell(self) -> None:
        """It says nothing unless there have been steps since it last did."""
        if self not in _untold:
            return
        self.drop()
        text = f"Job {self.name} ended at step {self._step:,}"
        details = {"job": self.name, "step": self._step}
        if member := Member.current():
            member.note("job_ended", text.encode(errors="backslashreplace"), json.dumps(details))
            _bulletin.await_event("job_ended")
        else:
            text += f": {losses(self._skips, None, self._seconds)}"
            tell("job_ended", text, **details, skips=self._skips, restarts=0, lost=self._seconds)


_untold: list[Summary] = []
os.register_at_fork(after_in_child=_untold.clear)


def tell_of_earlier_jobs() -> None:
    """A script that counts its epochs itself does not say which loop is the last."""
    for summary in [it for it in _untold if not it.in_use]:
        summary.tell()


def _tell_at_exit() -> None:
    """A process of multiprocessing skips `atexit`."""
    if Member.current() and _tell_all not in _link.before_exit:
        _link.before_exit.append(_tell_all)


def _tell_all(failed: bool) -> None:
    for summary in list(_untold):
        with contextlib.suppress(RuntimeError, OSError):  # the supervisor or stderr has gone
            summary.drop() if failed else summary.tell()


@atexit.register
def _tell_before_logging_ends() -> None:
    _tell_all(_link.has_failed() if Member.current() else hasattr(sys, "last_value"))
