"""Looks after sharded state. No rank holds all of it, so there is no donor, and only checkpoints keep it."""

import math
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import torch.distributed as dist

from instep import _core
from instep._core import JobCall, Refused
from instep.job._team import tell
from instep.resuming import _checkpoint, _donor, _restoring, _signals
from instep.resuming._checkpoint import Checkpoint
from instep.resuming._custody import Custody, Settings
from instep.resuming._folder import file_for
from instep.resuming.sharded import _survey
from instep.resuming.sharded._dcp import Piece, Pieces
from instep.resuming.sharded._folder import ShardedFolder, shards_of
from instep.resuming.sharded._mailbox import Absent
from instep.resuming.sharded._saver import Save, ShardSaver
from instep.resuming.sharded._share import Loader, Share, obstacle_in

if TYPE_CHECKING:
    from instep.job._progress import Progress

# Rank 0's clock decides when to save. The others ask it at only some resume points, since each costs a call.
_MOST_POINTS_BETWEEN_LOOKS = 64
# A rank that has not come to the script's end may be waiting for rank 0, unless the group is destroyed.
_SECONDS_FOR_ALL_TO_END = 10


class ShardedCustody(Custody):
    saver: ShardSaver
    has_donors = False
    _obstacle = ""  # why no checkpoint can hold the state
    _begun = (0, False)  # as `saver.saved`, but of the newest that was tried, which all ranks know
    _regained_at = -1  # the step count at which the last attempt failed
    _points_to_look = 1

    def __init__(self, job: "Progress", settings: Settings, in_group: bool) -> None:
        self.job, self.has_checkpoint_dir = job, settings.checkpoint_dir is not None
        self._left_to_others: set[Piece] | None = None
        if obstacle := obstacle_in(job.state):
            self._give_up_saving(obstacle)
        super().__init__(job, settings, in_group)
        job.can_pause &= self.has_checkpoint_dir
        self._begun = self.saver.saved
        self._looked_at = time.monotonic(), self.recorder.point
        if not self.has_checkpoint_dir:
            job.warn_once(
                f"sharded state ({job.state.sharded_by}) has no second copy, so a failure will lose all "
                "steps" + ("" if self._obstacle else ". Give the Job a checkpoint_dir")
            )
        # Each rank has given the supervisor its advice by now, and rank 0's must be the last.
        job.link.team.exchange(JobCall.START, b"")
        self._advise()

    @property
    def key(self) -> bytes:
        """Tells the supervisor that no copy will come."""
        return b""

    @property
    def advice(self) -> str:
        if step := self.saver.saved[0]:
            path = self.saver.folder.path / file_for(step)
            return f"Step {step} is saved in {path}. Sharded state has no later copy.\n{self._how_to_go_on}"
        return "Sharded state has no second copy, and no checkpoint of it had been written."

    @property
    def awaits_point(self) -> bool:
        """Also between loops, where another rank may already be waiting at the next."""
        return super().awaits_point or self.in_epochs or self.at_rest

    def after_point(self, *, met: bool) -> None:
        if not self._replicas_compared and self.job.step_count != self.sealed_step:
            self._replicas_compared = True
            self._survey()
        if self.has_checkpoint_dir:
            self._points_to_look -= 1
            # A failure that comes again at the same place should not cost the same steps again.
            due = self.job.step_count == self._regained_at or (not self._points_to_look and self._look())
            self._points_to_look = max(self._points_to_look, 1)
            if due and self.job.step_count != self._begun[0]:
                self.saver.start_part(self._prepare())

    def seal(self, *, finished: bool) -> None:
        step = self.job.step_count
        if self._final == (step, finished) or not step:
            return
        self._final = step, finished
        if self.has_checkpoint_dir:
            self.saver.wait()
            if (
                self.job.link.team.exchange(JobCall.SAVE, b"%d" % (self.saver.saved != self._final))[0]
                == b"1"
            ):
                self.saver.start_part(self._prepare(finished=finished))
        _donor.note_sealed(self)

    def save(self, file: str | None) -> Path:
        self.saver.start_part(self._prepare(finished=self.at_rest, asked_for=True, name=file))
        if file:
            self.saver.wait()  # a restart would not come this way again
            self.job.link.team.exchange(JobCall.SAVE, b"")
        return self.saver.folder.path / (file or file_for(self.job.step_count))

    def save_and_exit(self, signal: int) -> NoReturn:
        job = self.job
        if job.step_count and self._can_save() and self.saver.write_part(self._prepare()):
            tell("saved", f"stopped after step {job.step_count}. {super().advice}".replace("\n", " "))
        job.link.team.exchange(JobCall.SAVE, b"")
        _donor.note_sealed(self)
        _signals.exit_by(signal)

    def _keep_for_pause(self) -> bool:
        return self._can_save() and self.saver.write_part(self._prepare())

    def save_at_exit(self) -> None:
        """With no call to the other ranks, which may have ended, or may never come."""
        job = self.job
        wanted = self.has_checkpoint_dir or _donor.is_signalled()
        if not wanted or self._obstacle or job.step_count == self._begun[0]:
            return
        self.saver.wait()
        try:
            share = Share(job.state, job.link.rank)
            save = self._begin(share, self.at_rest, None)
            if job.link.rank == 0:
                self.saver.await_beginning(_SECONDS_FOR_ALL_TO_END if dist.is_initialized() else math.inf)
                save.record = self._record(share, self.at_rest, asked_for=False)
        except (Absent, Refused) as error:
            self.saver.tell_failure(job.step_count, error)
        else:
            self.saver.write_part(save)

    def _look(self) -> bool:
        """Returns whether a checkpoint is due, and plans the next look for half of the time that is left."""
        (then, point), now = self._looked_at, time.monotonic()
        self._looked_at = now, self.recorder.point
        seconds_a_point = max((now - then) / max(self.recorder.point - point, 1), 1e-6)
        points = min(max(self.saver.seconds_to_go / 2 / seconds_a_point, 1), _MOST_POINTS_BETWEEN_LOOKS)
        own = bytes([0 if self.saver.is_due() else int(points)])
        self._points_to_look = self.job.link.team.exchange(JobCall.SAVE, own)[0][0]
        return not self._points_to_look

    def _prepare(self, *, finished: bool = False, asked_for: bool = False, name: str | None = None) -> Save:
        """All ranks call it, and then write their parts."""
        job = self.job
        self._can_save()
        self.recorder.as_it_stands()
        self.saver.wait()
        share = Share(job.state, job.link.rank)
        job.link.team.exchange(JobCall.SAVE, b"")
        record = self._record(share, finished, asked_for=asked_for) if job.link.rank == 0 else None
        # Nobody writes to a shelf while it is read.
        job.link.team.exchange(JobCall.SAVE, b"")
        save = self._begin(share, finished, name)
        save.record = record
        return save

    def _begin(self, share: Share, finished: bool, name: str | None) -> Save:
        save = Save(self.job.step_count, share, Pieces(share.tensors, self._left_to_others or ()), name)
        save.on_commit = self._advise
        self._begun = self.job.step_count, finished
        _donor.wait_at_exit_for(self.saver)
        self.saver.begin()
        return save

    def _record(self, share: Share, finished: bool, *, asked_for: bool) -> Checkpoint | None:
        found = _checkpoint.assemble(
            self.job,
            self.recorder,
            self.identity,
            finished=finished,
            asked_for=asked_for,
            given=share.outlines,
        )
        return found and _checkpoint.make_loadable(self.job.state, found, or_refuse=True)

    def _can_save(self) -> bool:
        if self._left_to_others is None:
            self._survey()
        return not self._obstacle

    def _survey(self) -> None:
        try:
            self._left_to_others = set() if self._obstacle else _survey.pieces_of_lower_ranks(self.job)
        except Refused as error:
            self._give_up_saving(str(error))

    def _give_up_saving(self, obstacle: str) -> None:
        self._obstacle = obstacle
        if self.has_checkpoint_dir:
            raise Refused(f"this Job cannot have a checkpoint_dir: {obstacle}") from None

    def _advise(self) -> None:
        """Keeps what a verdict will say true."""
        if self.member and self.job.link.rank == 0 and self._number == _donor.job_count():
            _core.open_job(self.member, self.key, os.fsencode(self.advice))

    def _require_plain_entries(self) -> None:
        if not self._obstacle:
            Share(self.job.state, self.job.link.rank)

    def _make_saver(self, path: Path, settings: Settings) -> ShardSaver:
        return ShardSaver(ShardedFolder(path, settings.keep), settings.checkpoint_every, self.job.link)

    def _find_state(self, copy: int) -> _restoring.Found | None:
        if any(self._keepers):
            self._give_up_saving("sharded state on several hosts needs a folder that all of them share")
            return None
        return super()._find_state(copy)

    def _load(self, checkpoint: Checkpoint, path: Path | None) -> None:
        assert path is not None
        loader, names = Loader(self.job.state, checkpoint), checkpoint["shards"]["entries"]
        _restoring.require_fit(f"checkpoint {path}", list(loader.misfits()))
        loader.load(shards_of(path, checkpoint), names)
        _checkpoint.load_large_state(self.job, checkpoint, without=names)

    def _note_lost(self, steps: int) -> None:
        job = self.job
        self._regained_at = job.step_count + steps
        source = f"its checkpoint of step {job.step_count}" if self.resumed else "the start"
        count = "1 committed step is" if steps == 1 else f"{steps} committed steps are"
        if job.link.rank == 0:
            text = f"{count} lost: sharded state has no second copy, so Job {self.identity.name} goes on from"
            tell("steps_lost", f"{text} {source}", steps=steps)
