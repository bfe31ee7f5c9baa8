"""Undoes what a restart's start hooks did to the state that Lightning had just loaded."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.trainer import call
from lightning_utilities.core.apply_func import apply_to_collection

from instep.job._copies import identity_of
from instep.resuming import _entries, _plain
from instep.trainers._lightning_state import INSTEPS_KEYS

_FACTS = ("epoch", "global_step", "pytorch-lightning_version")
_STATES = ("state_dict", "loops", "callbacks", "optimizer_states", "lr_schedulers")
_HYPERPARAMETERS = ("hyper_parameters", "hparams_name", "hparams_type")  # the data module's have a prefix


class Loaded:
    """The state after `on_load_checkpoint`, which may have edited the checkpoint or chosen other weights."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._connector = trainer, trainer._checkpoint_connector
        loaded, weights = self._connector._loaded_checkpoint, trainer.lightning_module.state_dict()
        self._weight_names = set(weights)
        self._weights = _plain.copied_to_cpu(_given_by(loaded.get("state_dict", {}), weights))
        # What is loaded without a copy would change with the hooks.
        aliased = "lr_schedulers", type(trainer.datamodule).__qualname__
        self._checkpoint = loaded | {key: _entries.cloned(loaded[key]) for key in aliased if key in loaded}
        if states := loaded.get("optimizer_states"):
            self._checkpoint["optimizer_states"] = _apart_from_optimizers(
                states, trainer.strategy.root_device
            )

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
        model = trainer.lightning_module
        model.load_state_dict(_donors_weights(model, saved) | self._weights, strict=False)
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
            key: it for key, it in checkpoint.get("state_dict", {}).items() if key not in self._weight_names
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


def _given_by(loaded: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    """A hook may fill the checkpoint's gaps with the module's own tensors, which loads nothing."""

    def is_own(key: str) -> bool:
        pair = loaded[key], weights[key]
        return all(map(torch.is_tensor, pair)) and identity_of(pair[0]) == identity_of(pair[1])

    return {key: it for key, it in weights.items() if key in loaded and not is_own(key)}


def _donors_weights(model: torch.nn.Module, saved: dict[str, Any]) -> dict[str, Any]:
    """With those that `on_save_checkpoint` drops, such as a frozen teacher's."""
    theirs = saved["state"]["model"]
    return {
        key: its
        for key, own in model.state_dict().items()
        if torch.is_tensor(its := theirs.get(_entries.plain_key(model, key))) and its.shape == own.shape
    }


def _apart_from_optimizers(states: Any, device: torch.device) -> Any:
    """They copy what they move to a device, but a count of steps stays where it is."""
    if device.type == "cpu":
        return _entries.cloned(states)
    return apply_to_collection(states, torch.Tensor, lambda it: it.clone() if it.numel() == 1 else it)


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
