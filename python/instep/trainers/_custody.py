"""A Job's custody, where the framework makes the large state and loads it."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from instep._core import JobCall, Refused
from instep.job._copies import PER_PARAMETER
from instep.job._progress import Progress
from instep.job._state import State
from instep.resuming import _checkpoint, _donor
from instep.resuming._checkpoint import Checkpoint
from instep.resuming._custody import Custody, Settings


def refusal_of_shards(kind: str) -> Refused:
    return Refused(
        f"Resilient needs every rank to hold the whole state, as under DDP, but this trainer uses {kind}. "
        "Take the callback out, resume from the framework's own checkpoints, and pass --max-restarts"
    )


class TrainerState(State):
    """Its optimizers are not entries, since they are made after the state has been found."""

    def __init__(self, entries: Mapping[str, Any], optimizers: Iterable[Any] = ()) -> None:
        self._trainers_optimizers = list(optimizers)
        super().__init__(entries)

    def refresh(self, *, first: bool = False) -> None:
        self.optimizers = self._trainers_optimizers
        super().refresh(first=first)
        if self.sharded_by:
            raise refusal_of_shards(self.sharded_by)
        self.small, self.loose_parameters = self.others, []

    def large_dicts(self) -> list[str]:
        """The only one is not the user's."""
        return []


class TrainerCustody(Custody):
    found: Checkpoint | None = None  # until the framework has loaded it

    def __init__(
        self, job: Progress, settings: Settings, in_group: bool, complete: Callable[[Checkpoint], Checkpoint]
    ) -> None:
        self._complete = complete
        super().__init__(job, settings, in_group)

    def assemble(
        self, *, finished: bool = False, asked_for: bool = False, or_refuse: bool = False
    ) -> Checkpoint | None:
        """An odd value is never refused, since the user may not be the one who put it there."""
        found = _checkpoint.assemble(self.job, self.recorder, self.identity, finished=finished)
        return found and _checkpoint.make_loadable(
            self.job.state, self._complete(found) | found, or_refuse=False
        )

    def keep_copy(self) -> None:
        """All ranks call it, after a resume point. No donor is needed until the next step."""
        job = self.job
        if job.step_count != self.sealed_step and any(
            job.link.team.exchange(JobCall.SAVE, b"kept" if self._keep_for_pause() else b"")
        ):
            _donor.note_sealed(self)

    def _load(self, checkpoint: Checkpoint, path: Path | None) -> None:
        self.found = checkpoint


def settings_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [
        {key: it for key, it in group.items() if key not in PER_PARAMETER} for group in optimizer.param_groups
    ]


def with_settings(saved: dict[str, Any], settings: list[dict[str, Any]]) -> dict[str, Any]:
    """An optimizer's state with its groups as at the resume point. A validation may have lowered a rate."""
    groups = zip(saved["param_groups"], settings, strict=False)
    return saved | {"param_groups": [group | its for group, its in groups]}
