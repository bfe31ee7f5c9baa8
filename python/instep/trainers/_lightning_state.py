"""Makes a Lightning checkpoint of the last resume point, when the trainer has already gone further."""

import copy
from typing import Any

from instep.job._copies import identity_of, size_of
from instep.job._state import SMALL_BYTES
from instep.resuming import _entries, _plain
from instep.resuming._checkpoint import Checkpoint
from instep.trainers._custody import settings_of, with_settings

INSTEPS_KEYS = ("format", "state", "job", "ranks")


def at_point(trainer: Any, large: set[str]) -> dict[str, Any]:
    """The small parts. A callback that is once found to be `large` is not asked again."""
    loop = trainer.fit_loop.state_dict()
    loop["state_dict"].pop("combined_loader", None)  # each rank has its own
    # A survivor may have been held up in `on_train_batch_end`.
    for counts in _batch_counts(loop):
        counts["completed"] = counts["processed"]
    callbacks = {}
    for callback in trainer.callbacks:
        if (key := callback.state_key) not in large and (saved := callback.state_dict()):
            if size_of(saved) > SMALL_BYTES:
                large.add(key)
            else:
                callbacks[key] = saved
    keys = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "lr_schedulers": [it.scheduler.state_dict() for it in trainer.lr_scheduler_configs],
    }
    for part in (trainer.precision_plugin, trainer.datamodule):
        if part is not None and (saved := part.state_dict()):
            keys[type(part).__qualname__] = saved
    return {
        "keys": keys,
        "fit_loop": loop,
        "callbacks": callbacks,
        "large": sorted(large),
        "settings": list(map(settings_of, trainer.optimizers)),
        "trainer": {name: getattr(trainer, name) for name in ("should_stop", "accumulate_grad_batches")},
    }


def whole(trainer: Any, checkpoint: Checkpoint) -> dict[str, Any]:
    then, first = checkpoint["state"]["lightning"], checkpoint["ranks"][0]
    now: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(False)
    model, buffers = trainer.lightning_module, first["buffers"].get("model", {})
    copies = {
        identity_of(buffer): buffers[key]
        for name, buffer in model.named_buffers()
        if (key := _entries.plain_key(model, name)) in buffers
    }
    # Without instep, Lightning goes on as from a checkpoint that it made in `on_train_batch_end`.
    loop = copy.deepcopy(then["fit_loop"])
    for counts in _batch_counts(loop):
        counts["completed"] -= 1
    if loaders := first["dicts"]["own"]["loaders"]:
        loop["state_dict"]["combined_loader"] = loaders
    changes: dict[str, Any] = then["keys"] | {
        "loops": now["loops"] | {"fit_loop": loop},
        "callbacks": {key: it for key, it in now["callbacks"].items() if key in then["large"]}
        | then["callbacks"],
        "optimizer_states": list(map(with_settings, now["optimizer_states"], then["settings"])),
    }
    # A callback may have moved the model's state to another key.
    with_buffers: dict[str, Any] = _plain.with_copies(_plain.made_plain(now, "the checkpoint"), copies)
    return with_buffers | changes


def to_load(checkpoint: Checkpoint, max_steps: int) -> dict[str, Any]:
    """Only the model's weights, which are copied as they load, still refer to the checkpoint's file."""
    loaded = {
        key: copy.copy(it) if key == "state_dict" else _entries.cloned(it)
        for key, it in checkpoint.items()
        if key not in INSTEPS_KEYS
    }
    loop = loaded["loops"]["fit_loop"] = copy.deepcopy(checkpoint["state"]["lightning"]["fit_loop"])
    if max_steps > 0:
        # The loop must be entered once more, for the validation and checkpoint after its last step.
        for counts in (
            loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"],
            loop["epoch_loop.manual_optimization.optim_step_progress"]["total"],
        ):
            counts["completed"] = min(counts["completed"], max_steps - 1)
    return loaded


def _batch_counts(loop: dict[str, Any]) -> list[dict[str, int]]:
    return [loop["epoch_loop.batch_progress"][kind] for kind in ("total", "current")]
