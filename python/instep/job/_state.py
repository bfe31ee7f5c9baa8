"""Sorts a Job's `state` into the kinds of things that a step treats differently."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.parameter import is_lazy

from instep._core import Refused
from instep.job import _torch
from instep.job._copies import Slot, size_of

# What a lost step puts back is copied before every step.
SMALL_BYTES = 1 << 16


class State:
    def __init__(self, entries: Mapping[str, Any]) -> None:
        if not isinstance(entries, Mapping):
            raise TypeError(f"state must be a dict such as {{'model': model}}, not {type(entries).__name__}")
        for name, entry in entries.items():
            if not isinstance(name, str):
                raise TypeError(f"the names in state must be strings, not {name!r}")
            if not isinstance(entry, dict) and not _is_stateful(entry):
                raise TypeError(
                    f"state[{name!r}] is of type {type(entry).__name__}, which is no dict and lacks "
                    "state_dict or load_state_dict; put plain values in a dict"
                )
        self.entries = dict(entries)
        values = list({id(entry): entry for entry in entries.values()}.values())
        self.dicts = [entry for entry in values if not _is_stateful(entry)]
        self.modules = [entry for entry in values if isinstance(entry, torch.nn.Module)]
        self.scalers = [entry for entry in values if isinstance(entry, torch.amp.GradScaler)]
        self.optimizers = _distinct(inner for entry in values for inner in _optimizers_in(entry))
        self.optimizer_numbers = {id(optimizer): number for number, optimizer in enumerate(self.optimizers)}
        known = {id(entry) for entry in (*self.dicts, *self.modules, *self.scalers, *self.optimizers)}
        # A loader's state is its place in the data, which a lost step must not move.
        self.others = [entry for entry in values if id(entry) not in known and not _gives_data(entry)]
        self.loaders = [entry for entry in values if id(entry) not in known and _gives_data(entry)]
        self.sharded_by = ""
        self.refresh(first=True)

    def named(self, chosen: list[Any]) -> list[tuple[str, Any]]:
        ids = set(map(id, chosen))
        return [(name, entry) for name, entry in self.entries.items() if id(entry) in ids]

    def trained_outside_ddp(self) -> list[torch.Tensor]:
        shared = _replicated_parameters(self.ddps)
        return [it for parameters in self.optimized for it in parameters if id(it) not in shared]

    def refresh(self, *, first: bool = False) -> None:
        """Looks at the insides again, which the program may have changed."""
        self.submodules = _distinct(inner for module in self.modules for inner in module.modules())
        self.ddps = [module for module in self.submodules if isinstance(module, DDP)]
        self.ddp_ids = set(map(id, self.ddps))
        for ddp in self.ddps:
            if option := _torch.unsupported_option(ddp):
                raise Refused(f"a Job cannot undo the steps of a DDP model with {option}")
        self.optimized = [list(_parameters_of(optimizer)) for optimizer in self.optimizers]
        self._replicated = _replicated_optimizers(self.optimizers, self.ddps)
        held = _distinct(p for module in self.modules for p in module.parameters())
        everything = _distinct([*held, *(p for ps in self.optimized for p in ps)])
        # Those that an optimizer trains and no module holds, such as a learned temperature.
        self.loose_parameters = [
            p for p in everything[len(held) :] if not (is_lazy(p) or _torch.is_sharded(p))
        ]
        self.parameters = [parameter for parameter in everything if not is_lazy(parameter)]
        devices = (
            parameter.device for parameter in self.parameters if not (parameter.is_cpu or parameter.is_meta)
        )
        self.device = next(devices, torch.device("cpu"))
        self.buffers: list[Slot] = [
            (buffers, name)
            for module in self.submodules
            for buffers in [_torch.own_buffers(module)]
            for name, buffer in buffers.items()
            if not is_lazy(buffer)
        ]
        self.has_lazy_modules = len(self.parameters) < len(everything) or any(
            is_lazy(buffer) for module in self.modules for buffer in module.buffers()
        )
        saved = [entry.state_dict() for entry in self.others]
        self.small = [
            entry
            for entry, its in zip(self.others, saved, strict=True)
            if size_of(its) <= SMALL_BYTES and not _sharded_kind(_tensors_in(its))
        ]
        buffers = (holder[name] for holder, name in self.buffers)
        kind = _sharded_kind(
            [*self.submodules, *self.parameters, *self.optimizers, *buffers, *_tensors_in(saved)]
        )
        if kind and not (first or self.sharded_by):
            raise Refused(f"the Job's state was sharded ({kind}) after the Job was made; shard it before")
        self.sharded_by = self.sharded_by or kind

    def shared_rates(self) -> list[float]:
        """The learning rates that must be the same on all ranks, except those that a device holds."""
        return [
            float(rate)
            for optimizer in self._replicated
            for group in optimizer.param_groups
            if isinstance(rate := group.get("lr"), float) or getattr(rate, "is_cpu", False)
        ]

    def large_dicts(self) -> list[str]:
        return [name for name, plain in self.named(self.dicts) if size_of(plain) > SMALL_BYTES]

    def name_of(self, parameter: torch.Tensor) -> str:
        for entry, module in self.entries.items():
            for name, known in module.named_parameters() if isinstance(module, torch.nn.Module) else ():
                if known is parameter:
                    return f"{entry}.{name}"
        return f"of shape {list(parameter.shape)}"


def _sharded_kind(parts: Iterable[Any]) -> str:
    kinds = {type(part): part for part in parts}
    return next((kind.__name__ for kind, part in kinds.items() if _torch.is_sharded(part)), "")


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _is_stateful(entry: object) -> bool:
    return callable(getattr(entry, "state_dict", None)) and callable(getattr(entry, "load_state_dict", None))


def _gives_data(entry: object) -> bool:
    return isinstance(entry, Iterable | torch.utils.data.Dataset)


def _optimizers_in(entry: Any) -> Iterator[Any]:
    """A wrapper's `state_dict` stands for the optimizers inside it. A scheduler's does not."""
    if _is_stateful(entry) and hasattr(entry, "param_groups"):
        yield entry
        yield from (inner for inner in vars(entry).values() if isinstance(inner, torch.optim.Optimizer))


def _replicated_parameters(ddps: list[DDP]) -> set[int]:
    everywhere = [ddp for ddp in ddps if dist.is_initialized() and ddp.process_group is dist.group.WORLD]
    return {id(it) for ddp in everywhere for it in ddp.parameters()}.difference(
        *map(_torch.ignored_by, everywhere)
    )


def _replicated_optimizers(optimizers: list[Any], ddps: list[DDP]) -> list[Any]:
    """Those whose parameters every rank holds alike."""
    shared = _replicated_parameters(ddps)
    return [
        it
        for it in optimizers
        if not _torch.is_sharded(it) and shared.issuperset(map(id, _parameters_of(it)))
    ]


def _parameters_of(optimizer: Any) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _distinct(things: Iterable[Any]) -> list[Any]:
    return list({id(thing): thing for thing in things}.values())
