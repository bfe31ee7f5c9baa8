"""Now and then shows the supervisor a few elements of each DDP replica, which it compares with the others'.

No rank waits for another here. Each chooses how often to look, but always at multiples of a power of two, so
the ranks have the rarest looks in common.
"""

import contextlib
import functools
import math
import time
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.hooks import RemovableHandle

from instep._core import Member, drop_nap, nap, with_naps
from instep.rank import _torch, _updates
from instep.rank._samples import Sample, digest, sample_of

_USUAL_INTERVAL = 10  # seconds, once the first updates are past
_MOST_SHARE = 0.001  # of the time
# For each model. A program that makes an optimizer for every step would pay for it in every step.
_MOST_OPTIMIZERS = 64
# Updates for which a device's copy is left to arrive. To wait for it would be to wait for other ranks.
_DEVICE_LAG = 8
_NEVER = 2**63


@dataclass(frozen=True)
class _Look:
    sample: Sample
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
        self._earlier: Sample | None = None
        self.count_from(_watch.first_count)

    def count_from(self, updates: int, *, has_looked: bool = False) -> None:
        self.updates = updates
        self.due = math.ceil(max(updates + has_looked, 1) / self._stride) * self._stride
        self._counted_from = updates, time.perf_counter()
        self._look: _Look | None = None

    def plan(self, optimizer: Any) -> None:
        """A look samples now and before the next update, since a correct program may differ at either moment.

        One averages its parameters by hand after each update. Another, such as SAM, perturbs them before it.
        """
        if self.hook is not None:
            self.hook.remove()
        self.hook = _updates.add_before(optimizer, self._attend) if self.updates >= self.due else None
        if self.hook is not None and self._look is None and not _is_capturing():
            self._earlier = sample_of(self._parameters, self.updates)

    def _attend(self, _optimizer: object) -> None:
        if self.updates < self.due:  # a lost step has set the count back
            return
        began = time.perf_counter()
        ddp, member = self.ddp(), Member.current()
        self.due = _NEVER  # also if this raises
        if ddp is None or member is None or self.may_differ or not _torch.keeps_replicas_equal(ddp):
            self._look = None
            return
        if not _is_capturing():
            if self._look is None:
                self._look = self._take_look()
                if self._look and self._look.copied is not None:
                    self.due = self.updates + _DEVICE_LAG
                    return
            if (look := self._look) and (look.copied is None or look.copied.query()):
                handle, sample = _torch.handle_of(ddp.process_group), look.sample
                member.show_replica(handle, self._subject, sample.updates, sample.names, sample.marks())
        interval = max(_USUAL_INTERVAL, 2 * (time.perf_counter() - began) / _MOST_SHARE)  # for two samples
        count, since = self._counted_from
        wanted = min(interval * (self.updates - count) / (began - since), self.updates)
        # Ranks whose looks outlast their strides would look at different updates for good.
        least = 2 * _DEVICE_LAG if self._look and self._look.copied is not None else 1
        self._stride = 2 ** math.ceil(math.log2(max(wanted, least)))
        self.count_from(self.updates, has_looked=True)

    def _take_look(self) -> _Look | None:
        later = sample_of(self._parameters, self.updates)
        if (sample := self._earlier and later and self._earlier.followed_by(later)) is None:
            return None
        device, copied = sample.values.device, None
        if device.type != "cpu":
            sample = sample._replace(values=sample.values.to("cpu", non_blocking=True))
            copied = torch.Event(device)
            copied.record(torch.accelerator.current_stream(device))
        return _Look(sample, copied)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class _Watch:
    def __init__(self) -> None:
        self.first_count = 0
        self.models: weakref.WeakKeyDictionary[DDP, int] = weakref.WeakKeyDictionary()  # optimizers tried
        self.optimizers: dict[int, list[_Replica]] = {}  # by id, which is quicker than a weak key
        self._namesakes: Counter[int] = Counter()
        self._listener = with_naps(self._after_update)

    def add(self, ddp: DDP) -> None:
        if ddp.process_group.size() > 1 and ddp not in self.models:
            self.models[ddp] = 0
            _updates.add(self._listener)

    def _after_update(self, optimizer: Any, slept: int) -> None:
        """It has `slept` through that many updates before this one."""
        if (replicas := self.optimizers.get(id(optimizer))) is None:
            weakref.finalize(optimizer, self._forget, id(optimizer))
            replicas = self.optimizers[id(optimizer)] = self._replicas_under(optimizer)
        for replica in replicas:
            if (ddp := replica.ddp()) is not None and not all(getattr(ddp, it) for it in _torch.SYNC_FLAGS):
                replica.may_differ = True  # this update's gradients were made under no_sync
            replica.updates += slept + 1
            if replica.hook is not None or replica.updates >= replica.due:
                replica.plan(optimizer)
        if all(it.hook is None for it in replicas):
            compared = [it.ddp for it in replicas if it.ddp() is not None and not it.may_differ]
            length = min((it.due - it.updates - 1 for it in replicas), default=_NEVER)
            nap(id(optimizer), length, [(ddp, flag) for ddp in compared for flag in _torch.SYNC_FLAGS])

    def _forget(self, optimizer: int) -> None:
        self.optimizers.pop(optimizer, None)
        drop_nap(optimizer)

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
                kind = digest((ddp.process_group.group_name, type(optimizer).__name__, names))
                self._namesakes[kind] += 1
                replicas.append(_Replica(ddp, digest((kind, self._namesakes[kind])), shared))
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
    for optimizer, replicas in _watch.optimizers.copy().items():
        drop_nap(optimizer)
        for replica in replicas:
            replica.count_from(updates)
