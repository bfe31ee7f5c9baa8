"""Takes the tensors out of a Job's sharded entries, and puts them back."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed import tensor as dtensor
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

from instep._core import Refused
from instep.job import _torch
from instep.job._state import State
from instep.resuming import _checkpoint, _entries, _placement, _plain
from instep.resuming._checkpoint import Checkpoint
from instep.resuming.sharded import _dcp
from instep.resuming.sharded._layouts import Layout, Resharding, layout_of


def obstacle_in(state: State) -> str:
    """Why no checkpoint could hold this state, as far as the kinds of its parts show."""
    kinds = {kind.__name__ for it in (*state.submodules, *state.parameters) for kind in type(it).__mro__}
    if "FullyShardedDataParallel" in kinds:
        return "FullyShardedDataParallel gives its state only through collectives. Use fully_shard"
    if "ShardedTensor" in kinds:
        return "a ShardedTensor cannot be made again from a checkpoint. Use DTensor"
    for optimizer in state.optimizers:
        if isinstance(optimizer, ZeroRedundancyOptimizer):
            if _torch.overlaps_with_ddp(optimizer):
                return "ZeroRedundancyOptimizer with overlap_with_ddp=True updates outside optimizer.step()"
            if not state.named([optimizer]):
                return "a wrapper hides its ZeroRedundancyOptimizer. Put that itself in the state"
    return ""


class Share:
    """This rank's part of the sharded entries. It refers to their tensors.

    All ranks make one together, since `state_dict()` makes FSDP drop the parameters that it has gathered, and
    a rank that did so alone would gather them again alone.
    """

    def __init__(self, state: State, rank: int) -> None:
        self._rank = rank
        self.outlines: dict[str, Any] = {}  # each entry's `state_dict()`, with None for its tensors
        self.tensors: dict[str, dict[str, torch.Tensor]] = {}
        self.layouts: dict[str, Layout] = {}
        # Of a ZeroRedundancyOptimizer's outline, what no other rank has.
        self.own_states: dict[str, dict[int, Any]] = {}
        ranks_own = dict(state.named([*state.dicts, *state.loaders]))
        for name, entry in state.entries.items():
            is_zero = isinstance(entry, ZeroRedundancyOptimizer)
            saved = _local_form(entry) if is_zero else _entries.saved_form(state, entry)
            _checkpoint.require_plain_entry(state, name, saved)
            if (sharded := _dtensors_in(saved, name)) and name in ranks_own:
                raise Refused(
                    f"{next(iter(sharded))} is a DTensor, which a checkpoint cannot hold in a dict or a "
                    "loader. Use its full_tensor(), or an object with state_dict and load_state_dict"
                )
            if sharded or is_zero:
                self._take(name, saved, is_zero)

    def _take(self, name: str, saved: Any, is_zero: bool) -> None:
        tensors = self.tensors[name] = {}

        def take(key: str, value: Any) -> Any:
            if not isinstance(value, DTensor) and not _is_dense(value):
                return value
            if key in self.layouts:
                raise Refused(f"two tensors of the Job's state would be saved as {key}; rename one")
            if isinstance(value, DTensor) and any(it.is_partial() for it in value.placements):
                raise Refused(f"{key} has a Partial placement, which torch.distributed.checkpoint refuses")
            if (
                self._rank == 0
                or isinstance(value, DTensor)
                or (is_zero and key.startswith(f"{name}.state."))
            ):
                tensors[key.removeprefix(f"{name}.")] = value
                self.layouts[key] = layout_of(value)
            return None

        self.outlines[name] = outline = _mapped(saved, name, take)
        if is_zero:
            self.own_states[name] = _plain.made_plain(outline["state"], name)


class Loader:
    """Brings this rank's part of a checkpoint into the program's objects. All ranks make one together."""

    def __init__(self, state: State, checkpoint: Checkpoint) -> None:
        self._state, self._saved = state, checkpoint["state"]
        self._layouts: dict[str, Layout] = checkpoint["shards"]["tensors"]
        self._on_device: list[str] = checkpoint["job"].get("on_device", [])
        self._zeros = {
            name: it for name, it in state.entries.items() if isinstance(it, ZeroRedundancyOptimizer)
        }
        self._in_modules: dict[str, DTensor] = {}
        present: dict[str, DTensor] = {}
        for name, entry in state.entries.items():
            found = {} if name in self._zeros else _dtensors_in(_entries.saved_form(state, entry), name)
            present |= found
            self._in_modules |= found if isinstance(entry, torch.nn.Module) else {}
        self._resharding = Resharding(state, present, self._layouts)

    def misfits(self) -> Iterator[str]:
        for key, own in self._in_modules.items():
            layout = self._layouts.get(key, {})
            if "mesh" not in layout:
                yield f"{key} is sharded, but not there"
            elif layout["shape"] != list(own.shape):
                yield f"{key} has shape {list(own.shape)}, but {layout['shape']} there"
        for name, module in self._state.named(self._state.modules):
            for key, own in module.named_parameters(remove_duplicate=False):
                layout = self._layouts.get(key := f"{name}.{_entries.plain_key(module, key)}", {})
                if layout and key not in self._in_modules:
                    if "mesh" in layout:
                        yield f"{key} is not sharded, but is there"
                    elif not torch.nn.parameter.is_lazy(own) and layout["shape"] != list(own.shape):
                        yield f"{key} has shape {list(own.shape)}, but {layout['shape']} there"
        for key, layout in self._layouts.items():
            if "mesh" in layout and self._resharding.way_of(key) is None:
                how = f"{', '.join(layout['placements'])} on a mesh of {layout['mesh']}"
                yield f"{key} cannot be resharded: it is {how} there, and nothing in this Job shows how now"

    def load(self, folder: Path, names: list[str]) -> None:
        tensors: dict[str, torch.Tensor] = {}

        def make_room(key: str, value: Any) -> Any:
            if key not in self._layouts:
                return value
            tensors[key] = self._in_modules[key] if key in self._in_modules else self._new(key)
            return tensors[key]

        filled = {name: _mapped(self._own_outline(name), name, make_room) for name in names}
        _dcp.load(folder, tensors)
        filled = _placement.placed({"state": filled}, self._on_device, self._state.device)["state"]
        for name, saved in filled.items():
            if name in self._zeros:
                _load_local_form(self._state, self._zeros[name], saved)
            else:
                _entries.load(self._state, self._state.entries[name], saved)

    def _own_outline(self, name: str) -> Any:
        saved = self._saved[name]
        if name not in self._zeros:
            return saved
        own = {number for group in _local_numbers(self._zeros[name]) for number in group}
        return saved | {"state": {number: it for number, it in saved["state"].items() if number in own}}

    def _new(self, key: str) -> torch.Tensor:
        shape, dtype = (self._layouts[key][it] for it in ("shape", "dtype"))
        if "mesh" not in self._layouts[key] or (way := self._resharding.way_of(key)) is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return dtensor.empty(shape, dtype=dtype, device_mesh=way.mesh, placements=way.placements)


def _local_numbers(zero: Any) -> list[list[int]]:
    """For each group, the places of this rank's parameters among those of all ranks."""
    numbers = {id(it): n for n, it in enumerate(p for group in zero.param_groups for p in group["params"])}
    return [[numbers[id(it)] for it in group["params"]] for group in zero.optim.param_groups]


def _local_form(zero: Any) -> dict[str, Any]:
    """What its own `state_dict()` gives after gathering all on one rank, but with only this rank's state."""
    numbers = [number for group in _local_numbers(zero) for number in group]
    own = {numbers[local]: values for local, values in zero.optim.state_dict()["state"].items()}
    return torch.optim.Optimizer.state_dict(zero) | {"state": own}


def _load_local_form(state: State, zero: Any, saved: dict[str, Any]) -> None:
    groups = _local_numbers(zero)
    local = {number: place for place, number in enumerate(it for group in groups for it in group)}
    own = {
        "state": {local[number]: values for number, values in saved["state"].items()},
        "param_groups": [
            settings | {"params": [local[number] for number in group]}
            for settings, group in zip(saved["param_groups"], groups, strict=True)
        ],
    }
    _entries.load(state, zero.optim, own)
    _torch.note_update(zero)


def _is_dense(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return plain and value.layout == torch.strided and not value.is_quantized


def _dtensors_in(saved: Any, name: str) -> dict[str, DTensor]:
    leaves: dict[str, Any] = {}
    _mapped(saved, name, leaves.__setitem__)
    return {key: it for key, it in leaves.items() if isinstance(it, DTensor)}


def _mapped(value: Any, key: str, on_leaf: Callable[[str, Any], Any]) -> Any:
    """Keys are joined with dots, as torch.distributed.checkpoint joins them."""
    if isinstance(value, dict):
        mapping = copy.copy(value)
        for inner, item in value.items():
            mapping[inner] = _mapped(item, f"{key}.{inner}", on_leaf)
        return mapping
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, f"{key}.{index}", on_leaf) for index, item in enumerate(value))
    return on_leaf(key, value)
