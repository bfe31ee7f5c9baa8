"""The arguments that both callbacks take."""

import os
from dataclasses import dataclass

from instep.job import _arguments
from instep.resuming._custody import Settings


@dataclass(frozen=True)
class Options:
    name: str | None
    checkpoint_dir: str | os.PathLike[str] | None
    checkpoint_every: float
    keep: int

    def __post_init__(self) -> None:
        self._settings(counts=False)

    def for_next_job(self) -> Settings:
        """Each run of a trainer is one of the script's Jobs."""
        return self._settings(counts=True)

    def _settings(self, *, counts: bool) -> Settings:
        return _arguments.settings_of(
            self.name, None, self.checkpoint_dir, self.checkpoint_every, self.keep, counts=counts
        )
