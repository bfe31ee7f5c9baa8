"""`Resilient`, a callback with which Lightning's Trainer loses no finished step."""

import os
from typing import Any

try:
    from lightning.pytorch import Callback
except ModuleNotFoundError as error:
    if error.name not in ("lightning", "lightning.pytorch"):
        raise
    raise ModuleNotFoundError(
        "instep.lightning needs Lightning: pip install lightning", name="lightning"
    ) from None

from instep.trainers._lightning_fit import Fit, is_tuning
from instep.trainers._options import Options

__all__ = ["Resilient"]


class Resilient(Callback):  # type: ignore[misc]
    """When a rank fails in `trainer.fit`, the job starts again and goes on after its last finished step.

    `checkpoint_dir`, `checkpoint_every`, `keep` and `name` are those of `instep.Job`. The checkpoints are
    Lightning's. `undo` says whether to copy the state before each step's first update, which a step needs
    if it communicates after that; by default manual optimization and LBFGS get it.
    """

    def __init__(
        self,
        *,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 600,
        keep: int = 3,
        name: str | None = None,
        undo: bool | None = None,
    ) -> None:
        if not isinstance(undo, bool | None):
            raise TypeError(f"undo must be True, False or None, not {undo!r}")
        self._options = Options(name, checkpoint_dir, checkpoint_every, keep)
        self._undo = undo
        self._fit: Fit | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:
            return
        if sum(isinstance(it, Resilient) for it in trainer.callbacks) > 1:
            raise ValueError("a Trainer takes only one Resilient callback")
        if (settings := self._options.for_next_job()) and not is_tuning(trainer):
            # The step must count before another callback can wait for a rank that is gone.
            trainer.callbacks = [self, *(it for it in trainer.callbacks if it is not self)]
            self._fit = Fit(trainer, settings, self._undo)

    def on_train_start(self, *_: Any) -> None:
        if self._fit:
            self._fit.begin()

    def on_train_epoch_start(self, *_: Any) -> None:
        if self._fit:
            self._fit.start_epoch()

    def on_train_batch_end(self, *_: Any) -> None:
        if self._fit:
            self._fit.end_batch()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._fit and batch_idx == dataloader_idx == 0:
            self._fit.steps.look_for_swap()

    def on_fit_end(self, *_: Any) -> None:
        self._close()

    def on_exception(self, *_: Any) -> None:
        self._close()

    def _close(self) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.close()
