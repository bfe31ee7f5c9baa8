"""Keeps a batch as it came, so that it can be given out again whatever the program has done to it."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import torch

from instep._core import Refused
from instep.job import _torch
from instep.job._copies import ATOMS, is_array
from instep.job._step import Turn


class Kept:
    """`batches` has one batch, or those of one step with `accumulate=`."""

    def __init__(self, batches: list[Any], copy_tensors: bool) -> None:
        self.length = len(batches)
        self._copied = copy_tensors
        self._tensors: list[torch.Tensor] = []
        self._pristine = _rebuilt(batches, self._keep)
        self._first: list[Any] | None = batches

    def give(self) -> list[Any]:
        """The first time, the very objects that the iterable gave."""
        if batches := self._first:
            self._first = None
            self._versions = list(map(_torch.version_of, self._tensors))
            return batches
        if not self._copied and self.edited():
            raise Refused(
                "the step's batch cannot be given again, since the program changed one of its tensors in "
                "place. Change a copy"
            )
        return self.as_filler(self.length)

    def edited(self) -> bool:
        return self._first is None and self._versions != list(map(_torch.version_of, self._tensors))

    def as_filler(self, length: int) -> list[Any]:
        leaf = _cloned if self._copied else _aliased
        return [_rebuilt(self._pristine[index % self.length], leaf) for index in range(length)]

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_inference():  # those count no versions
            self._tensors.append(tensor)
        return _cloned(tensor) if self._copied else _aliased(tensor)


def _aliased(tensor: torch.Tensor) -> torch.Tensor:
    """A gradient that the program asks for then goes to its tensor, and not to the kept one."""
    return tensor if tensor.requires_grad or type(tensor) is not torch.Tensor else tensor.detach()


def _cloned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.requires_grad else tensor.clone()


def _rebuilt(value: Any, leaf: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """New containers and arrays, with `leaf` of each tensor."""
    kind = type(value)
    if kind is list or kind is tuple:
        items = list(value)
        for index, item in enumerate(items):
            if type(item) is torch.Tensor:
                items[index] = leaf(item)
            elif type(item) not in ATOMS:
                items[index] = _rebuilt(item, leaf)
        return items if kind is list else tuple(items)
    if isinstance(value, torch.Tensor):
        return leaf(value)
    if kind is dict:
        return {key: item if type(item) in ATOMS else _rebuilt(item, leaf) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make([_rebuilt(item, leaf) for item in value])
    if isinstance(value, dict | UserDict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = _rebuilt(item, leaf)
        return mapping
    if dataclasses.is_dataclass(kind):
        instance = copy.copy(value)
        for field in dataclasses.fields(kind):
            if hasattr(value, field.name):
                object.__setattr__(instance, field.name, _rebuilt(getattr(value, field.name), leaf))
        return instance
    return value.copy() if is_array(value) else value


class Accumulated(Sequence[Any]):
    """The batches of one step. While it is iterated, DDP syncs gradients only for the last."""

    def __init__(self, batches: list[Any], turn: Turn) -> None:
        self._batches = batches
        self._turn = turn

    def __len__(self) -> int:
        return len(self._batches)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._batches[index]

    def __iter__(self) -> Iterator[Any]:
        try:
            self._pause_sync(True)
            yield from self._batches[:-1]
        finally:
            self._pause_sync(False)
        yield self._batches[-1]

    def end(self) -> None:
        """An iterator that the program has left part of the way may live on, and must do no more."""
        self._pause_sync(False)
        self._ended = True

    _ended = False

    def _pause_sync(self, paused: bool) -> None:
        if not self._ended and self._turn.accumulating != paused:
            self._turn.accumulating = paused
            for ddp in self._turn.job.state.ddps:
                ddp.require_backward_grad_sync = not paused
