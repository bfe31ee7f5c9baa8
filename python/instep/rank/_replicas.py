"""Now and then shows the supervisor a few elements of each DDP replica, which it compares with the others'.

No rank waits for another here. Each chooses how often to look, but always at multiples of a power of two, so
the ranks have the rarest looks in common.
"""

import contextlib
import functools
import hashlib
import itertools
import math
import operator
import time
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.hooks import RemovableHandle

from instep._core import Member
from instep.rank import _torch, _updates

_TENSORS = 32  # in one look
_ELEMENTS = 64  # of each
# Neither a shift of all elements nor an exchange of two leaves their weighted sum alone.
_WEIGHTS = [math.sin(1 + index * index) + 0.5 for index in range(_ELEMENTS)]
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DENSE_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_USUAL_INTERVAL = 10  # seconds, once the first updates are past
_MOST_SHARE = 0.001  # of the time
# For each model. A program that makes an optimizer for every step would pay for it in every step.
_MOST_OPTIMIZERS = 64
# Updates for which a device's copy is left to arrive. To wait for it would be to wait for other ranks.
_DEVICE_LAG = 8
_NEVER = 2**63


@dataclass(frozen=True)
class _Look:
    updates: int
    names: list[bytes]
    lengths: list[int]
    values: torch.Tensor
    copied: torch.Event | None


class _Replica:
    """The parameters of one DDP model that one optimizer updates."""

    def __init__(self, ddp: DDP, subject: int, parameters: list[tuple[str, torch.Tensor]]) -> None:
        self.ddp = weakref.ref(ddp)
        self.may_differ = False
        self.hook: RemovableHandle | None = None
        self._subject = subject
        self._parameters = [(name.encode(errors="replace"), weakref.ref(it)) for name, it in parameters]
        self._stride = 1
        self.count_from(_watch.first_count)

    def count_from(self, updates: int, *, has_looked: bool = False) -> None:
        self.updates = updates
        self.due = math.ceil(max(updates + has_looked, 1) / self._stride) * self._stride
        self._counted_from = updates, time.perf_counter()
        self._look: _Look | None = None

    def plan(self, optimizer: Any) -> None:
        """A look waits for the next update, since the program may yet average the parameters itself."""
        if self.hook is not None:
            self.hook.remove()
        self.hook = _updates.add_before(optimizer, self._attend) if self.updates >= self.due else None

    def _attend(self, _optimizer: object) -> None:
        if self.updates < self.due:  # a lost step has set the count back
            return
        began = time.perf_counter()
        ddp, member = self.ddp(), Member.current()
        self.due = _NEVER  # also if this raises
        if ddp is None or member is None or self.may_differ or not _torch.keeps_replicas_equal(ddp):
            self._look = None
            return
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            if self._look is None:
                self._look = self._take_look()
                if self._look and self._look.copied is not None:
                    self.due = self.updates + _DEVICE_LAG
                    return
            if (look := self._look) and (look.copied is None or look.copied.query()):
                handle = _torch.handle_of(ddp.process_group)
                member.show_replica(handle, self._subject, look.updates, look.names, _marks_of(look))
        interval = max(_USUAL_INTERVAL, (time.perf_counter() - began) / _MOST_SHARE)
        count, since = self._counted_from
        wanted = min(interval * (self.updates - count) / (began - since), self.updates)
        self._stride = 2 ** math.ceil(math.log2(max(wanted, 1)))
        self.count_from(self.updates, has_looked=True)

    def _take_look(self) -> _Look | None:
        turn, rounds = _digest(self.updates), math.ceil(len(self._parameters) / _TENSORS)
        chosen = ((name, _part_of(it(), turn)) for name, it in self._parameters[turn % rounds :: rounds])
        parts = {name: part for name, part in chosen if part is not None}
        if not parts:
            return None
        device, copied = next(iter(parts.values())).device, None
        parts = {name: part for name, part in parts.items() if part.device == device}
        values = torch.cat(list(parts.values()))
        if device.type != "cpu":
            values, copied = values.to("cpu", non_blocking=True), torch.Event(device)
            copied.record(torch.accelerator.current_stream(device))
        return _Look(self.updates, list(parts), [part.numel() for part in parts.values()], values, copied)


def _part_of(parameter: torch.Tensor | None, turn: int) -> torch.Tensor | None:
    """A view of elements that are spread evenly over its memory."""
    if type(parameter) is not torch.nn.Parameter or parameter.layout != torch.strided:
        return None
    is_dense = any(parameter.is_contiguous(memory_format=it) for it in _DENSE_FORMATS)
    if not (is_dense and parameter.dtype in _DTYPES and (length := min(parameter.numel(), _ELEMENTS))):
        return None
    gap = parameter.numel() // length
    first = turn % (parameter.numel() - gap * (length - 1))
    return parameter.detach().as_strided((length,), (gap,), parameter.storage_offset() + first)


def _marks_of(look: _Look) -> list[tuple[float, float]]:
    values = iter(look.values.tolist())
    parts = (list(itertools.islice(values, length)) for length in look.lengths)
    return [(sum(map(operator.mul, part, _WEIGHTS)), math.hypot(*part)) for part in parts]


def _digest(value: object) -> int:
    """Unlike `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=8).digest())


class _Watch:
    def __init__(self) -> None:
        self.first_count = 0
        self.models: weakref.WeakKeyDictionary[DDP, int] = weakref.WeakKeyDictionary()  # optimizers tried
        self.optimizers: dict[int, list[_Replica]] = {}  # by id, which is quicker than a weak key
        self._namesakes: Counter[int] = Counter()

    def add(self, ddp: DDP) -> None:
        if ddp.process_group.size() > 1 and ddp not in self.models:
            self.models[ddp] = 0
            _updates.add(self.after_update)

    def after_update(self, optimizer: Any) -> None:
        if (replicas := self.optimizers.get(id(optimizer))) is None:
            weakref.finalize(optimizer, self.optimizers.pop, id(optimizer), None)
            replicas = self.optimizers[id(optimizer)] = self._replicas_under(optimizer)
        for replica in replicas:
            if (ddp := replica.ddp()) is not None and not (
                ddp.require_backward_grad_sync and ddp.require_forward_param_sync
            ):
                replica.may_differ = True  # this update's gradients were made under no_sync
            replica.updates += 1
            if replica.hook is not None or replica.updates >= replica.due:
                replica.plan(optimizer)

    def _replicas_under(self, optimizer: Any) -> list[_Replica]:
        replicas = []
        for ddp, tried in list(self.models.items()):
            if tried >= _MOST_OPTIMIZERS:
                continue
            self.models[ddp] += 1
            updated = {id(it) for group in optimizer.param_groups for it in group["params"]}
            ignored = ddp.parameters_to_ignore
            named = ddp.module.named_parameters()
            if shared := [(name, it) for name, it in named if id(it) in updated and name not in ignored]:
                # ZeRO's inner optimizers have other parameters on each rank, and so are never compared.
                names = [name for name, _ in shared]
                kind = _digest((ddp.process_group.group_name, type(optimizer).__name__, names))
                self._namesakes[kind] += 1
                replicas.append(_Replica(ddp, _digest((kind, self._namesakes[kind])), shared))
        return replicas


_watch = _Watch()


def install() -> None:
    stock = getattr(DDP, _torch.DDP_SETUP)

    @functools.wraps(stock)
    def set_up_and_watch(ddp: DDP, /, *args: Any, **kwargs: Any) -> Any:
        result = stock(ddp, *args, **kwargs)
        with contextlib.suppress(Exception):
            _watch.add(ddp)
        return result

    setattr(DDP, _torch.DDP_SETUP, set_up_and_watch)


def count_from(updates: int) -> None:
    """For all ranks after a lost step, in which only some may have begun an update."""
    _watch.first_count = updates
    for replicas in list(_watch.optimizers.values()):
        for replica in replicas:
            replica.count_from(updates)
