"""Notices a shuffling DistributedSampler whose order is trained on again, since nobody calls `set_epoch`.

A pass is trained on if it moves on between two updates of one optimizer. Validation and peeks do not.
"""

import contextlib
import functools
import operator
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils.data import DistributedSampler
from torch.utils.weak import WeakIdKeyDictionary

from instep._core import Member, Site
from instep.rank import _updates

_UPDATES_WATCHED = 8  # from a pass's start
# One that is broken off, as by a search for the learning rate, may come before the real one.
_MOST_PARTIAL_PASSES = 2
# For two samplers over one dataset. Each that was broken off holds its list of indices.
_PASSES_KEPT = 2 * _MOST_PARTIAL_PASSES


@dataclass(eq=False)
class _Pass:
    order: tuple[int, ...]  # the seed, the size of the data, and this share of it
    indices: Iterator[int]
    length: int
    site: Site
    earlier: "list[_Pass]"  # over its data, that were trained on
    updates: int = 0
    left_at: dict[int, int] = field(default_factory=dict)  # at the first update of each optimizer, by id
    trainer: weakref.ref[Any] | None = None

    @property
    def left(self) -> int:
        return operator.length_hint(self.indices)


_trained_on = WeakIdKeyDictionary()  # lists of passes, by dataset, since each epoch may make a new sampler
_settled: weakref.WeakSet[Any] = weakref.WeakSet()  # samplers that had `set_epoch`, or the warning
_young: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()  # by sampler


def install() -> None:
    stock_iter, stock_set_epoch = DistributedSampler.__iter__, DistributedSampler.set_epoch

    @functools.wraps(stock_iter)
    def iterate(sampler: DistributedSampler[Any]) -> Iterator[Any]:
        indices = stock_iter(sampler)
        if not is_compiling() and not _updates.dynamo_is_on():
            with contextlib.suppress(Exception):  # a subclass may not be hashable
                _begin(sampler, indices)
        return indices

    @functools.wraps(stock_set_epoch)
    def set_epoch(self: DistributedSampler[Any], epoch: int) -> None:
        stock_set_epoch(self, epoch)
        with contextlib.suppress(TypeError):
            _settled.add(self)

    DistributedSampler.__iter__ = iterate  # type: ignore[method-assign]
    DistributedSampler.set_epoch = set_epoch  # type: ignore[method-assign]


def _begin(sampler: DistributedSampler[Any], indices: Iterator[int]) -> None:
    member = Member.current()
    if member and sampler.shuffle and torch.is_grad_enabled() and sampler not in _settled:
        try:
            earlier = _trained_on.setdefault(sampler.dataset, [])
        except TypeError:  # a list has no weak reference
            earlier = _trained_on.setdefault(sampler, [])
        size = len(sampler.dataset)  # type: ignore[arg-type]
        order = sampler.seed + sampler.epoch, size, sampler.rank, sampler.num_replicas
        _young[sampler] = _Pass(order, indices, operator.length_hint(indices), member.users_line(), earlier)
        _updates.add(_follow)


def _follow(optimizer: Any) -> None:
    for sampler, young in list(_young.items()):
        young.updates += 1
        if young.left < young.left_at.setdefault(id(optimizer), young.left) < young.length:
            young.trainer = weakref.ref(optimizer)
            _judge(sampler, young)
        if young.trainer or young.updates >= _UPDATES_WATCHED:
            _young.pop(sampler, None)
    if not _young:
        _updates.remove(_follow)


def _judge(sampler: Any, latest: _Pass) -> None:
    alike = [it for it in latest.earlier if (it.order, it.trainer) == (latest.order, latest.trainer)]
    latest.earlier[:] = [*latest.earlier, latest][-_PASSES_KEPT:]
    repeats = len(alike) >= _MOST_PARTIAL_PASSES or any(it.left == 0 for it in alike)
    if repeats and sampler not in _settled and (member := Member.current()):
        _settled.add(sampler)
        member.note_repeated_order(latest.site)
