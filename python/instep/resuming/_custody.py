"""Looks after one Job's state: restores it, and saves or seals it at the right moments."""

import contextlib
import hashlib
import json
import os
import shlex
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from instep import _core
from instep._core import JobCall, Refused
from instep.job import _checks, _parcels, _random
from instep.job._team import tell
from instep.rank import _boot
from instep.resuming import (
    _checkpoint,
    _copies,
    _donor,
    _entries,
    _folder,
    _hosts,
    _placement,
    _restoring,
    _signals,
)
from instep.resuming._bookmark import Bookmark
from instep.resuming._checkpoint import Checkpoint, Identity
from instep.resuming._place import Place
from instep.resuming._records import Recorder
from instep.resuming._resizing import obstacle_to_growing
from instep.resuming._saver import Saver

if TYPE_CHECKING:
    from instep.job._progress import Progress

_MANY_BUFFER_BYTES = 16 << 20


@dataclass(frozen=True)
class Settings:
    name: str
    config: dict[Any, Any] | None
    checkpoint_dir: Path | None
    checkpoint_every: float
    keep: int


def is_needed(settings: Settings) -> bool:
    return settings.checkpoint_dir is not None or _donor.supervisor() is not None


class Custody:
    has_donors = True
    resumed = False
    in_epochs = False  # `epochs` is under way, if only between two of them
    at_rest = False  # no loop is under way
    _drops_copy = False
    _replicas_compared = False

    def __init__(self, job: "Progress", settings: Settings, in_group: bool) -> None:
        self.job = job
        # An earlier Job's model may be this one's too, and is about to change.
        for earlier in _donor.unsealed():
            if earlier.job.link is job.link and not (earlier.job.in_loop or earlier.job.in_epoch):
                earlier.seal(finished=earlier.at_rest)
        self._require_plain_entries()
        self.member = member = _donor.supervisor()
        circle = _donor.enrol(member, in_group)
        self._number = _donor.job_count()  # a script may give several Jobs one name
        self.has_checkpoint_dir = settings.checkpoint_dir is not None
        in_run = Path(
            os.environ.get(_boot.STATE_VARIABLE, ""), f"world-{circle}" if circle > 0 else f"rank-{~circle}"
        )
        folder = settings.checkpoint_dir
        self.saver = self._make_saver(
            folder / settings.name if folder else in_run / str(self._number), settings
        )
        _donor.wait_for_saves_to(self.saver.folder.path)  # an earlier Job's of the same name
        link = job.link
        if not self.has_checkpoint_dir:
            self._begin_in_run_directory()
        self._keepers = list(range(link.size // link.ranks_per_host))
        if link.spans_hosts and self.has_checkpoint_dir:
            self._keepers = _hosts.keepers_of(link, self.saver.folder.path)
        self._keeps_folder = link.place == 0 and self._keepers[link.host] == link.host
        self._writes = self.has_checkpoint_dir and self._keeps_folder
        self.recorder = Recorder(job)
        if self.recorder.buffers.size > _MANY_BUFFER_BYTES:
            job.warn_once(
                f"the model's {self.recorder.buffers.size >> 20} MiB of buffers are copied in every step. "
                "Register constant ones, such as masks, with persistent=False"
            )
        self.bookmark = Bookmark(job, self.recorder)
        # Restarts get the same id, even with no state to take it from.
        origin = (
            f"{os.environ.get(_boot.RUN_VARIABLE)} {circle} {self._number}" if member else uuid.uuid4().hex
        )
        generators = job.link.team.exchange(JobCall.START, _random.capture(job.state.device).cpu)
        of_all, of_first = (
            hashlib.sha256(it).hexdigest()[:16] for it in (b"".join(generators), generators[0])
        )
        job_id = hashlib.sha256(os.fsencode(origin)).hexdigest()[:16]
        # A config such as `vars(arguments)` may hold the rank.
        config = _parcels.unpack(
            job.link.team.exchange(JobCall.START, _parcels.pack(settings.config))[0], torch.device("cpu")
        )
        self.identity = Identity(job_id, settings.name, config, of_all, of_first)
        self.sealed_step = 0  # a copy or a checkpoint has all up to here
        self._final: tuple[int, bool] | None = None  # what was last sealed, or read from a checkpoint
        self._restore(*(_core.open_job(member, self.key, os.fsencode(self.advice)) if member else (0, -1)))
        job.can_pause = in_group and member is not None
        _signals.install()

    @property
    def key(self) -> bytes:
        return b"%d" % self._number

    @property
    def advice(self) -> str:
        return f"The last committed step is saved in {self.saver.folder.path}.\n{self._how_to_go_on}"

    @property
    def _how_to_go_on(self) -> str:
        run_dir = os.path.dirname(os.environ.get(_boot.STATE_VARIABLE, ""))
        flag = "" if self.has_checkpoint_dir else f" with --run-dir {shlex.quote(run_dir)}"
        return f"To go on from it, run again{flag}."

    @property
    def awaits_point(self) -> bool:
        """Whether a signal should wait for the next resume point."""
        return self.job.in_loop or self.job.in_epoch

    def assemble(
        self, *, finished: bool = False, asked_for: bool = False, or_refuse: bool = False
    ) -> Checkpoint | None:
        found = _checkpoint.assemble(
            self.job, self.recorder, self.identity, finished=finished, asked_for=asked_for
        )
        return found and _checkpoint.make_loadable(self.job.state, found, or_refuse=or_refuse)

    @property
    def signal(self) -> int:
        return _signals.received

    @property
    def _gives(self) -> bool:
        """Where all ranks could, the last of each host gives its supervisor a copy."""
        return self.job.link.place == self.job.link.ranks_per_host - 1

    def before_point(self, place: Place, *, fetches: bool = True) -> None:
        self.at_rest = self.job.updating = False
        self.recorder.at_point(place, fetches=fetches)

    @property
    def save_is_due(self) -> bool:
        return self._writes and self.saver.is_due()

    def after_point(self, *, met: bool) -> None:
        """All ranks go on. If they have `met`, all have reached it, and this host has their records."""
        if self._drops_copy and self.member and self.job.step_count != self.sealed_step:
            # Every rank could now give a newer one.
            self._drops_copy = False
            _core.deposit(self.member, self.key, b"", 0, -1)
        if not self._replicas_compared and self.job.step_count != self.sealed_step:
            self._compare_replicas()
        if met and self._writes and self.saver.is_due() and self.job.step_count != self.saver.saved[0]:
            self._start_saving(self.assemble(or_refuse=True))

    def _compare_replicas(self) -> None:
        """A donor's parameters can stand for all ranks' only if they are the same, as under DDP."""
        self._replicas_compared = True
        job = self.job
        own = b"%d" % _checks.digest_of(job.state.trained_outside_ddp())
        if len(set(job.link.team.exchange(JobCall.SAVE, own))) > 1:
            text = "the ranks train different parameters, so no rank holds the whole state"
            job.custody, job.can_pause = None, False
            _donor.note_sealed(self)
            if self.has_checkpoint_dir:
                raise Refused(f"this Job cannot have a checkpoint_dir: {text}")
            job.warn_once(f"{text}, and a failure will lose all steps")

    def count_step(self) -> None:
        _donor.count_steps(self, 1)

    def end_loop(self) -> None:
        job = self.job
        self.bookmark.note_head()
        if not job.in_epoch:
            # A second such loop shows that the script counts epochs itself, and each end would cost a copy.
            self.come_to_rest(finished=job.stopped or job.outer_loops == 1)

    def come_to_rest(self, *, finished: bool) -> None:
        """A loop outside `epochs` has ended, or `epochs` has. Ranks may now exit, or change the model."""
        if self.job.stopped:
            self.before_point(self.recorder.place)
            self.job.link.team.exchange(JobCall.SAVE, b"")
        self.at_rest = True
        if finished:
            self.seal(finished=True)

    def seal(self, *, finished: bool) -> None:
        """All ranks call it. The Job's objects are not needed for a hand-over afterwards."""
        job = self.job
        if self._final == (job.step_count, finished) or not job.step_count:
            return
        self._final = job.step_count, finished
        self.recorder.as_it_stands()
        job.link.team.exchange(JobCall.SAVE, b"")
        if self._writes:
            self.saver.wait()
            if self.saver.saved != (job.step_count, finished):
                self._start_saving(self.assemble(finished=finished, or_refuse=True))
        if (
            self._gives
            and _donor.keeps_copies(self.member)
            and (checkpoint := self.assemble(finished=finished))
        ):
            _copies.give(self, checkpoint, _donor.reach_if_only(self))
        job.link.team.exchange(JobCall.SAVE, b"")
        _donor.note_sealed(self)

    def save(self, file: str | None) -> Path:
        job = self.job
        self.recorder.as_it_stands()
        job.link.team.exchange(JobCall.SAVE, b"")
        if self._writes:
            self._start_saving(self.assemble(finished=self.at_rest, asked_for=True, or_refuse=True), file)
            if file:
                self.saver.wait()  # a restart would not come this way again
        # Nobody writes to a shelf while it is read.
        job.link.team.exchange(JobCall.SAVE, b"")
        return self.saver.folder.path / (file or _folder.file_for(job.step_count))

    def save_and_exit(self, signal: int) -> NoReturn:
        job, saved = self.job, b""
        if self._keeps_folder and job.step_count:
            self.saver.wait()
            if (checkpoint := self.assemble()) and self.saver.write(checkpoint):
                saved = b"saved"
                tell("saved", f"stopped after step {job.step_count}. {self.advice}".replace("\n", " "))
        if job.link.team.exchange(JobCall.SAVE, saved)[
            self._keepers[job.link.host] * job.link.ranks_per_host
        ]:
            if self.member and job.link.place == 0:
                _core.deposit(self.member, self.key, b"", 0, -1)
            _donor.note_sealed(self)
        _signals.exit_by(signal)

    def pause(self) -> None:
        """All ranks exit, so that a new host can be taken in. It returns if that would lose steps."""
        job = self.job
        if obstacle := obstacle_to_growing(job):
            job.warn_once(f"a new host is not taken in, since {obstacle}")
            return
        if job.step_count != self.sealed_step:
            if not any(job.link.team.exchange(JobCall.SAVE, b"kept" if self._keep_for_pause() else b"")):
                job.warn_once("a new host cannot be taken in now, since the Job's state could not be kept")
                return
            _donor.note_sealed(self)
        _donor.give_the_rest()
        # A supervisor that hears of the pause may stop its ranks.
        job.link.team.exchange(JobCall.SAVE, b"")
        assert self.member is not None
        self.member.note_pause()
        raise SystemExit(0)

    def _keep_for_pause(self) -> bool:
        checkpoint = self.assemble() if self._gives else None
        return checkpoint is not None and _copies.give(self, checkpoint, _donor.reach_if_only(self))

    def save_at_exit(self) -> None:
        self.saver.wait()
        if (
            self._writes
            and self.job.step_count != self.saver.saved[0]
            and (found := self.assemble(finished=self.at_rest))
        ):
            self.saver.write(found)

    def _start_saving(self, checkpoint: Checkpoint | None, name: str | None = None) -> None:
        if checkpoint is not None:
            _donor.wait_at_exit_for(self.saver)
            self.saver.start(checkpoint, name)

    def _begin_in_run_directory(self) -> None:
        finished = _hosts.finished_launches(self.job.link)
        if self.member and self.job.link.place == 0:
            folder = self.saver.folder
            folder.drop_late_saves(finished)
            if launch := os.environ.get(_boot.LAUNCH_VARIABLE):
                self.member.note(
                    "state_folder", b"", json.dumps({"path": str(folder.path), "launch": launch})
                )

    def _require_plain_entries(self) -> None:
        state = self.job.state
        for name, entry in state.entries.items():
            _checkpoint.require_plain_entry(state, name, _entries.saved_form(state, entry))

    def _make_saver(self, path: Path, settings: Settings) -> Saver:
        return Saver(_folder.Folder(path, settings.keep), settings.checkpoint_every)

    def _load(self, checkpoint: Checkpoint, path: Path | None) -> None:
        _checkpoint.load_large_state(self.job, checkpoint)

    def _find_state(self, copy: int) -> _restoring.Found | None:
        job, folder, locks = self.job, self.saver.folder, self.has_checkpoint_dir
        if job.link.spans_hosts:
            return _hosts.find_state(job, self.identity, folder, copy, self._keepers, locks=locks)
        return _restoring.find_state(job, self.identity, folder, copy, locks=locks)

    def _restore(self, reached_last: int, copy: int) -> None:
        job = self.job
        with contextlib.ExitStack() as descriptors:
            if copy >= 0:
                descriptors.callback(os.close, copy)
            found = self._find_state(copy)
            if found and found.received >= 0:
                descriptors.callback(os.close, copy := found.received)
            if found:
                self._go_on_from(found)
                large = copy >= 0 and os.fstat(copy).st_size > _copies.KEPT_BYTES
                self._drops_copy = large and job.link.place == 0 and job.link.size > 1
            self.identity.count_generation(*((found.checkpoint, found.highest_generation) if found else ()))
            if job.link.spans_hosts:  # a new host's supervisor knows of no earlier attempt
                reached_last = max(map(int, job.link.team.exchange(JobCall.START, b"%d" % reached_last)))
            lost = _donor.count_steps(self, job.step_count, reached_last)
            if found and self.member and job.link.place == 0:
                if found.path:
                    _core.deposit(self.member, self.key, b"", _donor.reach(), -1)
                elif found.received >= 0:
                    # No rank gives a state without new steps, and its source may be the next host to go.
                    _copies.deposit(self, found.checkpoint, _donor.reach(), found.received)
        if lost:
            self._note_lost(lost)

    def _go_on_from(self, found: _restoring.Found) -> None:
        job, identity, checkpoint, path = self.job, self.identity, found.checkpoint, found.path
        facts = checkpoint["job"]
        self.saver.folder.spare_other_jobs(facts["id"])
        checkpoint = _placement.placed(checkpoint, facts.get("on_device", ()), job.state.device)
        self._load(checkpoint, path)
        job.refresh()
        self.recorder.refresh()
        self.bookmark.aim_at(checkpoint)
        differs = identity.go_on_from(checkpoint, job.link.size)
        if job.link.place == 0:
            _announce(facts, path, job.link.size, len(checkpoint["ranks"]), differs=differs)
        self.resumed, self.sealed_step = True, job.step_count
        self.saver.saved = (job.step_count, facts["finished"]) if path else (0, False)
        self._final = self.saver.saved if found.is_saved else (0, False)
        if path is None:
            self.saver.count_from_newest()

    def _note_lost(self, steps: int) -> None:
        if self.job.link.rank == 0:
            text = f"{steps} committed steps are lost, since no rank could give its state"
            tell("steps_lost", text, steps=steps)


def _announce(facts: dict[str, Any], path: Path | None, ranks: int, before: int, *, differs: bool) -> None:
    name, step = facts["name"], facts["step"]
    what = "already finished," if facts["finished"] or facts["stopped"] else "resumed"
    text = f"Job {name} {what} at step {step}"
    if ranks != before:
        text += f" with {ranks} rank{'s' * (ranks != 1)} instead of {before}"
    if path:
        text += f", from {path}"
    if facts["cut_short"]:
        text += "; the code after that step's block had not finished, and does not run again"
    tell(
        "resumed",
        text,
        job=name,
        step=step,
        finished=facts["finished"],
        cut_short=facts["cut_short"],
        path=path and str(path),
        ranks=ranks,
        ranks_before=before,
    )
    if differs:
        tell(
            "warning",
            "warning: torch's random state at Job(...) is not the first launch's, so a random split of the "
            "data would differ too. Call torch.manual_seed first",
        )
