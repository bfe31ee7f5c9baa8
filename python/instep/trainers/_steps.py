"""Tells a Job's machinery where a framework's loop stands.

The ranks agree before each update, and have one resume point after it. What the framework does between two
steps, such as validating, comes after that point, and so runs again in a job that resumes there.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch

from instep._core import JobCall, Team, count_commit
from instep.job import _checks, _hooks, _random, _summary, _team, _torch
from instep.job._progress import Progress
from instep.job._snapshot import EntryCopy
from instep.job._step import Turn
from instep.resuming import _plain
from instep.resuming._checkpoint import Checkpoint
from instep.resuming._custody import Settings
from instep.resuming._place import LoopStart, Place, parts_of
from instep.trainers._custody import TrainerCustody, TrainerState
from instep.trainers._modes import Modes


class Framework(Protocol):
    name: str

    def shared_state(self) -> dict[str, Any]:
        """What is small, and the same on all ranks."""

    def own_state(self) -> dict[str, Any]:
        """What is small, and this rank's alone."""

    def large_state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Further keys for the checkpoint. A donor calls this later, and on any thread."""


class _Shared:
    """Until the loop is under way, it repeats what was loaded."""

    is_live = False

    def __init__(self, current: Callable[[], dict[str, Any]]) -> None:
        self._current = current
        self.loaded: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return self._current() if self.is_live else self.loaded

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.loaded = saved


class Steps:
    """All ranks call each method, in the same order."""

    resized = False
    swaps_weights = False  # while it evaluates
    update_began = False
    _point_is_due = False
    _is_checked = False

    def __init__(self, framework: Framework, model: torch.nn.Module, settings: Settings) -> None:
        self._framework = framework
        self._shared = _Shared(self._shared_state)
        self.own: dict[str, Any] = {}
        in_group = _team.in_a_group()
        state = self._state_of(model)
        _torch.show_tensor_layout()
        self.link = _team.link_to_world() if in_group else _team.Link(Team())
        self._job = job = Progress(state, self.link, (), 0)
        self._turn = Turn(job)
        _summary.tell_of_earlier_jobs()
        job.summary.name = settings.name if self.link.place == 0 else ""
        # The framework still has to set up as it did the first time.
        with _random.put_back(state.device):
            job.custody = self._custody = TrainerCustody(job, settings, in_group, framework.large_state)
        self.swaps_weights = self.shared.get("swaps_weights", False)
        self.pass_start: LoopStart = pickle.loads(self._custody.recorder.loop_start)
        found = self._custody.found
        if found:  # a long validation may come next, or no further step
            count_commit(job.step_count)
        if found and not found["job"]["finished"]:
            job.summary.note_step(job.step_count)
        if found and len(found["ranks"]) != self.link.size:
            self.resized = True
            job.warn_once("with another number of ranks, the rest of this epoch may repeat or miss samples")

    @property
    def id(self) -> str:
        return self._custody.identity.id

    @property
    def shared(self) -> dict[str, Any]:
        """As at the resume point that the job goes on from."""
        return self._shared.loaded

    @property
    def device(self) -> torch.device:
        return self._job.state.device

    def take_found(self) -> Checkpoint | None:
        found, self._custody.found = self._custody.found, None
        return found

    def begin(self, model: torch.nn.Module, optimizers: Iterable[Any]) -> None:
        """The model is on its device now."""
        job = self._job
        job.state = self._state_of(model, optimizers)
        job.refresh()
        self._custody.recorder.refresh()
        self._modes = Modes(job.state)
        job.in_loop = True
        _hooks.turns.append(self._turn)

    def note_other_length(self) -> None:
        if not self.resized:
            self._job.warn_once(
                "an epoch has another length than before, so the rest of this one may repeat or miss samples"
            )

    def opening_of(self, loaders: Iterable[object]) -> LoopStart:
        """Just before their iterators are made."""
        now = _random.capture(self.device)
        return LoopStart(now, now, generators_of(loaders))

    def start_pass(self, start: LoopStart) -> None:
        self.pass_start = start
        self._custody.recorder.loop_start = pickle.dumps(start)

    def rewind(self, loaders: Iterable[object]) -> None:
        """Their next iterators will give the order that the interrupted pass had."""
        set_generators(loaders, self.pass_start.generators)
        _random.restore(self.pass_start.head, self.device)

    def restore_own(self) -> None:
        """Puts this rank's random state and buffers back, last of all."""
        self._modes.apply(self.shared.get("modes", {}))
        self._custody.bookmark.passes_over_epoch_point(1)
        self.start_pass(self.pass_start)
        self._point_is_due = True

    def before_update(self, *, undo: bool = False) -> None:
        """With `undo` a donor gives a copy from here until the step ends, and the ranks agree there."""
        if self.update_began:
            return
        job = self._job
        if not self._is_checked:
            # Before there is a step to lose, but after the hooks in which callbacks make their state.
            self._is_checked = True
            _plain.require_plain(self._shared_state(), "the trainer's state", numpy_scalars=True)
        job.sample_before_once = None
        if undo:
            job.entry_copy = EntryCopy(job.state)
            job.allow_updates()
        else:
            self._agree()
        self.update_began = True

    def after_update(self) -> None:
        """The schedulers and the framework's counters have stepped too."""
        job = self._job
        if job.entry_copy:
            self._agree()
        self.update_began, self._point_is_due, self._shared.is_live = False, True, True
        job.count_step()
        job.updating = False

    def resume_point(self) -> None:
        """It passes if there was no step since the last. A signal ends the rank here."""
        job = self._job
        if self._point_is_due and job.custody:
            self._point_is_due, self._shared.is_live = False, True
            self._note_own()
            job.custody.before_point(Place())
            job.meet(JobCall.BATCH, 1)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """The framework may swap an average in, which no donor must take for the trained weights."""
        job = self._job
        if job.custody and job.sample_before_once is None:
            if self.swaps_weights:
                self._custody.keep_copy()
            job.sample_before_once = _checks.sample_of(job.state)
            job.require_no_hand_over()
        yield
        if not self._has_other_weights():
            job.sample_before_once = None

    def look_for_swap(self) -> None:
        """For one batch of an evaluation."""
        self.swaps_weights = self.swaps_weights or self._has_other_weights()

    def finish(self) -> None:
        job = self._job
        if job.custody and self._shared.is_live and not self._has_other_weights():
            job.custody.come_to_rest(finished=True)
        job.summary.tell()
        self.close()

    def close(self) -> None:
        """However the loop has ended. A donor can still give."""
        self._job.in_loop = False
        if self._turn in _hooks.turns:
            _hooks.turns.remove(self._turn)

    def _shared_state(self) -> dict[str, Any]:
        ours = {"swaps_weights": self.swaps_weights, "modes": self._modes.changes()}
        return self._framework.shared_state() | ours

    def _state_of(self, model: torch.nn.Module, optimizers: Iterable[Any] = ()) -> TrainerState:
        return TrainerState({"model": model, self._framework.name: self._shared, "own": self.own}, optimizers)

    def _has_other_weights(self) -> bool:
        before = self._job.sample_before_once
        return before is not None and before != _checks.sample_of(self._job.state)

    def _note_own(self) -> None:
        self.own.clear()
        self.own.update(self._framework.own_state())

    def _agree(self) -> None:
        job, transaction = self._job, self.link.transaction
        if job.custody is None:
            return
        _torch.wait_for(self.device)  # gradients whose collective is aborted must not be applied
        self._note_own()
        job.custody.recorder.at_vote(self._turn, [])
        job.deciding = True
        transaction.begin()
        try:
            committed = transaction.agree(1, 0, False)
            assert committed, "no rank marks a trainer's step as lost"
            job.allow_updates()
        finally:
            job.deciding = False
            transaction.leave()


def generators_of(loaders: Iterable[object]) -> dict[str, bytes]:
    """The states of those that the loaders and their samplers have of their own."""
    return {key: _random.bytes_of(it.get_state()) for key, it in _generators(loaders)}


def set_generators(loaders: Iterable[object], states: dict[str, bytes]) -> None:
    for key, generator in _generators(loaders):
        if key in states:
            generator.set_state(_random.tensor_of(states[key]))


def _generators(loaders: Iterable[object]) -> Iterator[tuple[str, torch.Generator]]:
    parts = (part for loader in loaders for part in parts_of(loader))
    for number, part in enumerate(parts):
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            yield str(number), generator
