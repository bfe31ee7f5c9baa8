"""`Resilient`, a callback with which the Transformers Trainer loses no finished step."""

import os
from typing import Any

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        "instep.transformers needs Transformers: pip install transformers accelerate", name="transformers"
    ) from None

from instep._core import Refused
from instep.trainers._options import Options
from instep.trainers._transformers_run import Run

__all__ = ["Resilient"]


class Resilient(TrainerCallback):  # type: ignore[misc]
    """When a rank fails in `trainer.train`, the job starts again and goes on after its last finished step.

    Give it to the Trainer, and call `trainer.train(resume_from_checkpoint=resilient.checkpoint(trainer))`.
    The arguments are those of `instep.Job`.
    """

    def __init__(
        self,
        *,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 600,
        keep: int = 3,
        name: str | None = None,
    ) -> None:
        self._options = Options(name, checkpoint_dir, checkpoint_every, keep)
        self._was_asked = False
        self._run: Run | None = None

    def checkpoint(self, trainer: Any) -> str | None:
        """The folder to resume from, or None at a fresh start. Every rank calls it, for each `train`."""
        if self not in getattr(getattr(trainer, "callback_handler", None), "callbacks", ()):
            raise ValueError("checkpoint() takes the Trainer that has this Resilient among its callbacks")
        if not self._is_prepared:
            settings = self._options.for_next_job()
            self._run = Run(trainer, settings) if settings else None
            self._was_asked = True
        return self._run.folder if self._run else None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if not self._is_prepared:
            raise Refused(
                "Resilient needs trainer.train(resume_from_checkpoint=resilient.checkpoint(trainer)), where "
                "`resilient` is the callback"
            )
        self._was_asked, self._run = False, None

    @property
    def _is_prepared(self) -> bool:
        """A `train` may have failed before it began."""
        return self._was_asked and not (self._run and self._run.has_ended)
