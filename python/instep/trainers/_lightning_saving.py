"""Lets a `ModelCheckpoint` save again after a restart, and leave the files that it would have left."""

import math
import time
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ModelCheckpoint

from instep.trainers._wrapping import Stock, Wrappers

_SCORES = ("current_score", "best_model_score", "kth_value", "best_k_models")
_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path", "_last_checkpoint_saved")
_CHANGED_BY_SAVING = (*_SCORES, *_PATHS, "_last_global_step_saved", "_defer_save_until_validation")
_CLOCK_ERROR_SECONDS = 2


class Saving:
    def __init__(self, trainer: Any, wrappers: Wrappers) -> None:
        self._trainer = trainer
        self._callbacks = {it.state_key: it for it in trainer.callbacks if isinstance(it, ModelCheckpoint)}
        self._step_ended = time.time()
        self._before_hooks: dict[str, Any] | None = None  # while a step's `on_train_batch_end` may be saving
        self._repeats = False  # from a restart to the next step
        for callback in self._callbacks.values():
            wrappers.around(callback, "file_exists", self._is_taken)

    def before_hooks(self) -> None:
        self._step_ended, self._before_hooks, self._repeats = time.time(), self._attributes(), False

    def after_hooks(self) -> None:
        self._before_hooks = None

    def saved(self) -> dict[str, Any]:
        unfinished = self._before_hooks is not None
        attributes = self._before_hooks if unfinished else self._attributes()
        return {"attributes": attributes, "unfinished": unfinished, "step_ended": self._step_ended}

    def claim(self, states: dict[str, Any]) -> None:
        """A restart gives the logger a new folder, in which Lightning would forget the best scores."""
        for key in states.keys() & self._callbacks.keys():
            states[key]["dirpath"] = self._callbacks[key].dirpath

    def load(self, saved: dict[str, Any]) -> None:
        self._step_ended, self._repeats = saved["step_ended"], True
        for key in saved["attributes"].keys() & self._callbacks.keys():
            vars(self._callbacks[key]).update(saved["attributes"][key])
        if saved["unfinished"]:
            self._run_hooks_again()

    def _attributes(self) -> dict[str, Any]:
        return {
            key: {name: value for name, value in vars(it).items() if name in _CHANGED_BY_SAVING}
            | {"best_k_models": dict(it.best_k_models)}
            for key, it in self._callbacks.items()
        }

    def _run_hooks_again(self) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        for counts in (loop.batch_progress.total, loop.batch_progress.current):
            counts.completed -= 1
        for callback in self._callbacks.values():
            callback._last_time_checked = -math.inf  # a save by the clock may have been under way
            callback.on_train_batch_end(trainer, trainer.lightning_module, None, None, loop.batch_idx)
        loop.batch_progress.increment_completed()

    def _is_taken(self, stock: Stock, path: str, trainer: Any) -> bool:
        exists: bool = stock(path, trainer)
        if exists and self._repeats:
            return not trainer.strategy.broadcast(trainer.is_global_zero and self._is_left_over(path))
        return exists

    def _is_left_over(self, path: str) -> bool:
        """By the attempt that failed. Otherwise `last.ckpt` would stay behind, and `last-v1.ckpt` go on."""
        for it in self._callbacks.values():
            if path in (*it.best_k_models, it.best_model_path, it.last_model_path):
                return False
        written: float = get_filesystem(path).modified(path).timestamp()
        return written >= self._step_ended - _CLOCK_ERROR_SECONDS
