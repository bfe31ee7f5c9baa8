"""Loads the guard, and tells it what no c10d operator does."""

import ctypes
import functools
import os
import sys
from datetime import timedelta
from types import ModuleType
from typing import Any, NamedTuple

from instep.rank import _torch
from instep.rank._boot import GUARD_VARIABLE, TORCH_VARIABLE


class Seat(NamedTuple):
    """A rank's, in a group that spans hosts."""

    place: int  # on its host
    host: int  # among the group's
    hosts: int


@functools.cache
def load() -> str:
    """Returns why it cannot, or nothing."""
    folder = os.path.realpath(os.path.dirname(sys.modules["torch"].__file__ or ""))
    if folder != os.environ.get(TORCH_VARIABLE):
        return f"its torch ({folder}) is not instep's; start instep from the same environment"
    try:
        _library()
    except (OSError, KeyError) as error:
        return f"the guard does not load ({error})"
    return ""


def watch_device(c10d: ModuleType, group: Any, lifted_timeout: timedelta) -> None:
    """From now on the guard reports the group's NCCL calls that do not finish, and NCCL's errors."""
    _follow_coalesced_blocks(c10d)
    milliseconds = ctypes.c_int64(lifted_timeout // timedelta(milliseconds=1))
    _library().instep_watch_device(ctypes.c_void_p(_torch.handle_of(group)), milliseconds)


def release_device(group: Any, *, drain: bool) -> None:
    """It does nothing for a group that is not watched."""
    _library().instep_release_device(ctypes.c_void_p(_torch.handle_of(group)), ctypes.c_bool(drain))


def seat_on_bridge(group: Any) -> Seat | None:
    """None unless the group's all_reduce runs in two levels."""
    needs_bridge, seat = _library().instep_needs_bridge, (ctypes.c_int * len(Seat._fields))()
    needs_bridge.restype = ctypes.c_bool
    return Seat(*seat) if needs_bridge(ctypes.c_void_p(_torch.handle_of(group)), seat) else None


def attach_bridge(c10d: ModuleType, group: Any, gloo: Any) -> None:
    """The guard keeps `gloo` until the group is closed."""
    holder = _torch.group_around(c10d, gloo)
    _library().instep_attach_bridge(*(ctypes.c_void_p(_torch.handle_of(each)) for each in (group, holder)))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(os.environ[GUARD_VARIABLE], os.RTLD_NOW | os.RTLD_NODELETE)


@functools.cache
def _follow_coalesced_blocks(c10d: ModuleType) -> None:
    follow = sys.modules["torch"].ops.instep.follow_coalesced.default
    _torch.on_coalesced_work(c10d, lambda work: follow(work.boxed()))
