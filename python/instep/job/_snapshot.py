"""What a lost step puts back."""

import operator
from typing import Any

from instep.job import _random, _torch
from instep.job._copies import Contents, Tensors
from instep.job._state import State

_training_of = operator.attrgetter("training")
_sync_flags_of = operator.attrgetter("require_forward_param_sync", "require_backward_grad_sync")


class Snapshot:
    """Small state, buffers and random state, as they were at the last resume point."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.buffers = Tensors(state.buffers)
        # A scaler's `state_dict` would wait for the device.
        self._scalers = Tensors([(vars(it), name) for it in state.scalers for name in _torch.SCALER_TENSORS])

    def take(self) -> None:
        state = self._state
        self.random = _random.capture(state.device)
        if state.buffers:
            self.buffers.save()
        if state.scalers:
            self._scalers.save()
        self._contents = contents = Contents()
        self._state_dicts = _save_state_dicts(state.small, contents) if state.small else []
        for plain in state.dicts:
            contents.save(plain)
        for optimizer in state.optimizers:
            for group in optimizer.param_groups:
                contents.save_group(group)
        self._training = list(map(_training_of, state.modules))
        self._sync_flags = list(map(_sync_flags_of, state.ddps))
        self.graphs_to_learn = list(map(_torch.graph_to_learn, state.ddps))

    def restore(self) -> None:
        """All but the random state. It can be done again."""
        state = self._state
        self.buffers.restore()
        self._scalers.restore()
        for scaler in state.scalers:
            if scaler.is_enabled():
                _torch.forget_stages(scaler)
        _load_state_dicts(self._state_dicts, self._contents)
        for module, training in zip(state.modules, self._training, strict=True):
            if module.training != training:
                module.train(training)
        for ddp, flags in zip(state.ddps, self._sync_flags, strict=True):
            ddp.require_forward_param_sync, ddp.require_backward_grad_sync = flags


class EntryCopy:
    """The rest of the state, for `undo=True`."""

    def __init__(self, state: State) -> None:
        self.contents = contents = Contents()
        contents.save(tuple(state.parameters))
        for optimizer in state.optimizers:
            contents.save(getattr(optimizer, "state", None))
        large = [entry for entry in state.others if not any(entry is small for small in state.small)]
        self._state_dicts = _save_state_dicts(large, contents)
        self._frozen = [(parameter, not parameter.requires_grad) for parameter in state.parameters]
        self._training = [(module, module.training) for module in state.submodules]
        # Behind a collective that never finishes, it would stay unwritten.
        _torch.wait_for(state.device)

    def restore(self) -> None:
        _load_state_dicts(self._state_dicts, self.contents)
        for parameter, frozen in self._frozen:
            parameter.requires_grad_(not frozen)
        for module, training in self._training:
            module.training = training


def _save_state_dicts(entries: list[Any], contents: Contents) -> list[tuple[Any, Any]]:
    pairs = [(entry, entry.state_dict()) for entry in entries]
    for _, state_dict in pairs:
        contents.save(state_dict)
    return pairs


def _load_state_dicts(pairs: list[tuple[Any, Any]], contents: Contents) -> None:
    contents.restore()
    for entry, state_dict in pairs:
        entry.load_state_dict(state_dict)
