"""The arguments that both callbacks take."""

import os
from dataclasses import dataclass

import torch.distributed as dist

from instep._core import Member, Refused
from instep.job import _arguments, _team
from instep.resuming._custody import Settings, is_needed


@dataclass(frozen=True)
class Options:
    name: str | None
    checkpoint_dir: str | os.PathLike[str] | None
    checkpoint_every: float
    keep: int

    def __post_init__(self) -> None:
        self._settings(counts=False)

    def for_next_job(self) -> Settings | None:
        """Each run of a trainer is one of the script's Jobs. None if nothing could keep its state."""
        if is_needed(settings := self._settings(counts=True)):
            if _team.in_a_group() and not Member.current():
                raise Refused(
                    "Resilient cannot save to its checkpoint_dir in a process group that instep does not "
                    "guard. Start the script with `instep run`, or its launcher with `instep watch`"
                )
            return settings
        if not (Member.current() or (_team.in_a_group() and dist.get_rank())):
            _team.tell(
                "warning",
                "warning: Resilient does nothing here. Start the script with `instep run` or `instep watch`",
            )
        return None

    def _settings(self, *, counts: bool) -> Settings:
        return _arguments.settings_of(
            self.name, None, self.checkpoint_dir, self.checkpoint_every, self.keep, counts=counts
        )
