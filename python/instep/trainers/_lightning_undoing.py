"""Undoes what a restart's start hooks did to the state that Lightning had just loaded."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.trainer import call

from instep.resuming import _entries, _plain
from instep.trainers._lightning_state import INSTEPS_KEYS

_FACTS = ("epoch", "global_step", "pytorch-lightning_version")
_STATES = ("state_dict", "loops", "callbacks", "optimizer_states", "lr_schedulers")
_HYPERPARAMETERS = ("hyper_parameters", "hparams_name", "hparams_type")  # the data module's have a prefix


class Loaded:
    """The state after `on_load_checkpoint`, which may have edited the checkpoint or chosen other weights."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._connector = trainer, trainer._checkpoint_connector
        self._weights = _plain.copied_to_cpu(trainer.lightning_module.state_dict())
        # What is loaded without a copy would change with the hooks.
        aliased = {"lr_schedulers", type(trainer.datamodule).__qualname__}
        if trainer.strategy.root_device.type == "cpu":
            aliased.add("optimizer_states")
        self._checkpoint = {
            key: _entries.cloned(it) if key in aliased else it
            for key, it in self._connector._loaded_checkpoint.items()
        }

    def put_back(self, saved: dict[str, Any], unedited: Callable[[], dict[str, Any]]) -> None:
        """The user's own loading code runs again only for what has changed. Lightning runs it just once."""
        trainer, connector, checkpoint = self._trainer, self._connector, self._checkpoint
        for optimizer in trainer.optimizers:
            optimizer.state.clear()  # a device may have no room for two
        connector._loaded_checkpoint = checkpoint
        connector.restore_training_state()
        connector._loaded_checkpoint = {}
        try:
            now = self._added_by_hooks(connector.dump_checkpoint(False))
        except Exception:  # `on_save_checkpoint` may read what only a step sets
            now = None
        if not _alike(self._added_by_hooks(saved), now):
            self._run_load_hooks(_placed_like(unedited(), now))
        trainer.lightning_module.load_state_dict(self._weights, strict=False)
        parts = [(it, checkpoint.get("callbacks", {}).get(it.state_key)) for it in trainer.callbacks]
        parts.append((trainer.datamodule, checkpoint.get(type(trainer.datamodule).__qualname__)))
        for part, then in parts:
            if then and not _alike(then, its := part.state_dict()):
                part.load_state_dict(_placed_like(then, its))

    def _added_by_hooks(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """What `on_save_checkpoint` has put there."""
        trainer = self._trainer
        names = (type(it).__qualname__ for it in (trainer.datamodule, trainer.precision_plugin))
        known = {*_FACTS, *_STATES, *INSTEPS_KEYS, *names}
        weights = {
            key: it for key, it in checkpoint.get("state_dict", {}).items() if key not in self._weights
        }
        return {"state_dict": weights} | {
            key: it
            for key, it in checkpoint.items()
            if key not in known and not str(key).endswith(_HYPERPARAMETERS)
        }

    def _run_load_hooks(self, checkpoint: dict[str, Any]) -> None:
        """A layer that they build anew is dropped, since the optimizers and DDP have the first."""
        trainer = self._trainer
        modules = trainer.lightning_module.modules()
        holders = (it for module in modules for it in (module._modules, module._parameters, module._buffers))
        layout = [(it, dict(it)) for it in holders if isinstance(it, dict)]
        call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
        call._call_callbacks_on_load_checkpoint(trainer, checkpoint)
        for holder, parts in layout:
            holder.update(parts)


def _alike(saved: Any, now: Any) -> bool:
    if isinstance(saved, torch.Tensor) and isinstance(now, torch.Tensor):
        return torch.equal(saved.cpu(), now.cpu())
    if isinstance(saved, dict) and isinstance(now, dict):
        return saved.keys() == now.keys() and all(_alike(it, now[key]) for key, it in saved.items())
    if isinstance(saved, list | tuple) and isinstance(now, list | tuple):
        return len(saved) == len(now) and all(map(_alike, saved, now))
    return type(saved) is type(now) and (saved == now) is True


def _placed_like(saved: Any, now: Any) -> Any:
    """Each tensor is on the device of the one that it replaces, where a start hook may have moved that."""
    if isinstance(saved, torch.Tensor) and isinstance(now, torch.Tensor):
        return saved.to(now.device)
    if isinstance(saved, dict) and isinstance(now, dict):
        placed = copy.copy(saved)
        for key in saved.keys() & now.keys():
            placed[key] = _placed_like(saved[key], now[key])
        return placed
    if type(saved) in (list, tuple) and isinstance(now, list | tuple):
        return type(saved)([*map(_placed_like, saved, now), *saved[len(now) :]])
    return saved
