"""The Transformers Trainer's state at a resume point, and the folder from which the Trainer loads it."""

import copy
import multiprocessing.util
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.utils import WEIGHTS_NAME

from instep._core import JobCall
from instep.resuming import _entries
from instep.resuming._checkpoint import Checkpoint
from instep.resuming._saver import reason_for
from instep.trainers._custody import settings_of, with_settings
from instep.trainers._steps import Steps

# What the Trainer's own checkpoints lack, and its logged losses need.
_COUNTS = ("_globalstep_last_logged", "_total_loss_scalar", "_initial_global_step")


def bare_optimizer(trainer: Any) -> Any:
    """Without Accelerate's wrapper."""
    optimizer = trainer.optimizer
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    return optimizer


def at_point(trainer: Any) -> dict[str, Any]:
    state, scaler = trainer.state, trainer.accelerator.scaler
    control = dict(vars(trainer.control))
    # A later launch may have more steps to do.
    control["should_training_stop"] &= state.global_step < state.max_steps
    return {
        # The history only grows, so the donor's begins with it.
        "state": vars(state) | {"log_history": len(state.log_history)},
        "control": control,
        "counts": {name: getattr(trainer, name) for name in _COUNTS if hasattr(trainer, name)},
        "callbacks": [(type(it).__name__, it.state().get("attributes", {})) for it in _with_state(trainer)],
        "scheduler": trainer.lr_scheduler.state_dict(),
        "scaler": scaler and scaler.state_dict(),
        "settings": settings_of(trainer.optimizer),
    }


def large_parts(trainer: Any, checkpoint: Checkpoint) -> dict[str, Any]:
    then = checkpoint["state"]["transformers"]
    return {
        "optimizer": with_settings(trainer.optimizer.state_dict(), then["settings"]),
        "log_history": trainer.state.log_history[: then["state"]["log_history"]],
    }


def unpack(checkpoint: Checkpoint, model: torch.nn.Module, steps: Steps) -> str:
    """The first rank of each host writes the folder, in a place that goes with the job."""
    link, folder = steps.link, Path()
    if link.place == 0:
        folder = Path(multiprocessing.util.get_temp_dir(), f"checkpoint-{steps.id}")
        try:
            _write(checkpoint, model, folder)
        except (OSError, RuntimeError) as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise OSError(
                f"cannot write {folder} for the Trainer to resume from: {reason_for(error)}. Set TMPDIR to "
                "a place with room for one checkpoint"
            ) from error
    return os.fsdecode(link.team.exchange(JobCall.START, os.fsencode(folder))[link.rank - link.place])


def loaded_fields(state: TrainerState, then: dict[str, Any]) -> dict[str, Any]:
    """Without those that the Trainer has set anew, such as another `max_steps`."""
    kept = {name: it for name, it in vars(state).items() if it == then["state"].get(name)}
    return copy.deepcopy(kept) | {"log_history": list(state.log_history)}


def load_again(trainer: Any, folder: str | None) -> None:
    """Undoes what `on_train_begin` and `on_epoch_begin` have done a second time."""
    bare_optimizer(trainer).state.clear()  # a device may have no room for two
    trainer._load_from_checkpoint(folder)
    trainer._load_optimizer_and_scheduler(folder)
    trainer._load_scaler(folder)


def load_the_rest(trainer: Any, then: dict[str, Any]) -> None:
    """What the Trainer does not read from the folder."""
    vars(trainer).update(then["counts"])
    vars(trainer.control).update(then["control"])
    trainer.control.should_training_stop |= trainer.state.global_step >= trainer.state.max_steps
    callbacks = _with_state(trainer)
    for name, attributes in then["callbacks"]:
        if callback := next((it for it in callbacks if type(it).__name__ == name), None):
            callbacks.remove(callback)
            vars(callback).update(attributes)


def _with_state(trainer: Any) -> list[Any]:
    return [it for it in trainer.callback_handler.callbacks if isinstance(it, ExportableState)]


def _write(checkpoint: Checkpoint, model: torch.nn.Module, folder: Path) -> None:
    then, weights = checkpoint["state"]["transformers"], checkpoint["state"]["model"]
    shutil.rmtree(folder, ignore_errors=True)  # an earlier attempt's
    folder.mkdir()
    files = {
        WEIGHTS_NAME: {key: weights[_entries.plain_key(model, key)] for key in model.state_dict()},
        OPTIMIZER_NAME: checkpoint["optimizer"],
        SCHEDULER_NAME: then["scheduler"],
        SCALER_NAME: then["scaler"],
    }
    for name, saved in files.items():
        if saved is not None:
            torch.save(saved, folder / name)
    state = TrainerState(**then["state"] | {"log_history": checkpoint["log_history"]})
    state.save_to_json(folder / TRAINER_STATE_NAME)
