"""Gets the entries of `state` out of the program's objects, and puts them back."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from instep._core import make_resident
from instep.job import _torch
from instep.job._copies import PER_PARAMETER, is_run_of_bytes, put_back
from instep.job._state import SMALL_BYTES, State

_NAMES_SHOWN = 4


def plain_key(root: torch.nn.Module, key: str) -> str:
    """Without the `module.` of DDP and the `_orig_mod.` of torch.compile, but with any of the user's."""
    names: list[str] = []
    module: Any = root
    for name in key.split("."):
        wrapper = isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
        if name != "_orig_mod" and not (wrapper and name == "module"):
            names.append(name)
        module = getattr(module, name, None) if isinstance(module, torch.nn.Module) else None
    return ".".join(names)


def saved_form(state: State, entry: Any) -> Any:
    """It refers to the entry's own tensors."""
    if any(entry is plain for plain in state.dicts):
        return dict(entry)
    saved = entry.state_dict()
    if isinstance(entry, torch.nn.Module):
        return {plain_key(entry, key): value for key, value in saved.items()}
    return saved


def misfits(state: State, saved: dict[str, Any]) -> Iterator[str]:
    yield from _differences("the Job's state", list(state.entries), list(saved))
    for name, entry in state.entries.items():
        if name in saved and isinstance(entry, torch.nn.Module):
            own = saved_form(state, entry)
            yield from _differences(f"state[{name!r}]", list(own), list(saved[name]))
            buffers = set(map(id, entry.buffers()))  # some are resized as they load
            for key, value in entry.state_dict(keep_vars=True).items():
                theirs = saved[name].get(key := plain_key(entry, key))
                fixed = isinstance(value, torch.Tensor) and not is_lazy(value) and id(value) not in buffers
                if fixed and isinstance(theirs, torch.Tensor) and theirs.shape != value.shape:
                    yield f"{name}.{key} has shape {list(value.shape)}, but {list(theirs.shape)} there"
        elif name in saved and isinstance(entry, torch.optim.Optimizer):
            yield from _optimizer_misfits(name, entry, saved[name])


def _optimizer_misfits(name: str, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> Iterator[str]:
    if "param_groups" not in saved:
        return
    groups = optimizer.param_groups, saved["param_groups"]
    own, theirs = ([len(group["params"]) for group in it] for it in groups)
    if own != theirs:
        yield f"the groups of state[{name!r}] have {own} parameters, but {theirs} there"
    elif groups[0] and not set(groups[0][0]).intersection(optimizer.defaults) <= set(groups[1][0]):
        yield f"state[{name!r}] is another kind of optimizer than the one there"


def _differences(what: str, own: list[str], theirs: list[str]) -> Iterator[str]:
    for verb, names in (("lacks", set(theirs) - set(own)), ("also has", set(own) - set(theirs))):
        if names:
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            yield f"{what} {verb} {', '.join(sorted(names)[:_NAMES_SHOWN])}{more}"


def load(state: State, entry: Any, saved: Any) -> None:
    """Nothing refers to `saved` afterwards, so its file can go."""
    if isinstance(entry, torch.nn.Module):
        own = entry.state_dict()
        keyed: Any = OrderedDict((key, saved[plain_key(entry, key)]) for key in own)
        keyed._metadata = getattr(own, "_metadata", None)
        for value in filter(_is_large, own.values()):
            make_resident(value.data_ptr(), value.nbytes)
        entry.load_state_dict(keyed)
    elif any(entry is plain for plain in state.dicts):
        _load_dict(entry, cloned(saved))
    elif isinstance(entry, torch.optim.Optimizer) and hasattr(entry, "state"):
        _load_optimizer(entry, cloned(saved))
    elif saved or not isinstance(entry, torch.amp.GradScaler):
        entry.load_state_dict(cloned(saved))


def _is_large(value: object) -> bool:
    return isinstance(value, torch.Tensor) and is_run_of_bytes(value) and value.nbytes > SMALL_BYTES


def cloned(value: Any) -> Any:
    if _is_large(value):
        fresh = torch.empty_like(value)
        make_resident(fresh.data_ptr(), fresh.nbytes)
        return fresh.copy_(value.detach())
    if isinstance(value, torch.Tensor):
        # A shard is never in the file, and a second one might not fit on its device.
        return value if _torch.is_sharded(value) else value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(map(cloned, value))
    if type(value) is dict:
        return {key: cloned(item) for key, item in value.items()}
    return copy.deepcopy(value)


def _load_dict(entry: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """In place as far as it can, since the program may have other names for the values."""
    for key in [key for key in entry if key not in saved]:
        del entry[key]
    for key, value in saved.items():
        own = entry.get(key)
        if isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor) and _can_hold(own, value):
            put_back(own, value)
        elif type(own) is list and type(value) is list:
            own[:] = value
        elif isinstance(own, dict) and isinstance(value, dict):
            _load_dict(own, value)
        else:
            entry[key] = value


def _can_hold(own: torch.Tensor, saved: torch.Tensor) -> bool:
    """The script may begin with a placeholder on the CPU."""
    return own.dtype == saved.dtype and (saved.is_cpu or not own.is_cpu)


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    groups = list(optimizer.param_groups)
    rates = [group.get("lr") for group in groups]
    optimizer.load_state_dict(saved)
    _torch.note_update(optimizer)
    # It has made new groups and rates, but a scheduler or the program may hold the old ones.
    for index, (group, rate) in enumerate(zip(groups, rates, strict=True)):
        group.update(optimizer.param_groups[index])
        if isinstance(rate, torch.Tensor):
            group["lr"] = rate.detach().fill_(float(group["lr"]))
        optimizer.param_groups[index] = group
    # And it has rounded each value to its parameter's dtype, though some optimizers keep more digits.
    for number, parameter in enumerate(it for group in groups for it in group["params"]):
        values = saved.get("state", {}).get(number)
        for key, value in values.items() if isinstance(values, dict) else ():
            own = optimizer.state[parameter].get(key)
            if isinstance(value, torch.Tensor) and isinstance(own, torch.Tensor) and own.dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(own.device)


def load_settings(optimizer: Any, settings: list[dict[str, Any]]) -> None:
    for group, saved in zip(optimizer.param_groups, settings, strict=False):
        for key, value in cloned(saved).items():
            if isinstance(group.get(key), torch.Tensor):
                put_back(group[key], torch.as_tensor(value))
            elif key not in PER_PARAMETER:
                group[key] = value
