"""Hooks the functions that make and destroy groups. They are not operators, so the guard cannot see them."""

import contextlib
import functools
import gc
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import ModuleType
from typing import Any

from instep._core import GroupId, Member, Reuse
from instep.rank import _guard, _imports, _lines, _link, _torch
from instep.rank._boot import GENERATION_VARIABLE, STORE_VARIABLE
from instep.rank._timers import LIFTED, Timers

# Their peers are not processes.
_UNGUARDED_BACKENDS = ("fake", "threaded")

Call = Callable[[], Any]
Arguments = dict[str, Any]


def install(c10d: ModuleType) -> None:
    hooks = _Hooks(c10d)
    for name, hook in (
        ("init_process_group", hooks.init),
        (_torch.GROUP_HELPER, hooks.new_group),
        ("split_group", hooks.split),
        ("destroy_process_group", hooks.destroy),
        (_torch.ABORT, hooks.abort),
    ):
        _wrap(c10d, name, hook)
    os.register_at_fork(after_in_child=hooks.forget)
    _link.connect()
    _link.watch_exits()
    for module in _torch.ASYNC_SAVERS:
        _imports.after_import(module, _lines.follow_submissions)


def _wrap(c10d: ModuleType, name: str, hook: Callable[[Call, Arguments], Any]) -> None:
    stock = getattr(c10d, name)
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            bound = None
        if bound is None:
            return stock(*args, **kwargs)
        # The hook may change the arguments before it makes the call.
        return hook(lambda: stock(*bound.args, **bound.kwargs), bound.arguments)

    for module in (c10d, sys.modules["torch.distributed"]):
        if getattr(module, name, None) is stock:
            setattr(module, name, hooked)


class _Hooks:
    def __init__(self, c10d: ModuleType) -> None:
        self._c10d = c10d
        self.forget()

    def forget(self) -> None:
        self._member: Member | None = None  # while this process is in a guarded world
        self._groups: dict[Any, GroupId] = {}
        self._store_prefix = ""
        self._has_had_world = False

    def init(self, call: Call, arguments: Arguments) -> Any:
        backend = arguments.get("backend")
        if self._c10d.is_initialized():
            return call()
        self._close_dead_groups()
        if backend in _UNGUARDED_BACKENDS:
            return call()
        try:
            backend = _torch.default_backend(self._c10d, backend, arguments.get("device_id"))
            timers = Timers(self._c10d, backend, arguments.get("timeout"))
            place = _torch.meeting_place(arguments)
        except Exception:
            place = None  # torch will say what is wrong
        timeout = timers.timeout if place else None
        if place is None or not isinstance(timeout, timedelta) or (member := _guarded_member()) is None:
            return call()
        if self._has_had_world:
            gc.collect()  # so that the old store does not close once a peer has connected to it
        world = member.begin_world(os.fsencode(place[0]), place[1], place[2], timeout, timers.chosen)
        if world == GroupId.NONE:
            return call()
        self._has_had_world = True
        _listen_to_supervisor()
        with _making(member, world), _own_store_if_port_changed(place[0]), timers.lifted(arguments):
            self._store_prefix = _fresh_namespace(member, world, timeout)
            result = call()
        if arguments.get("store") is None:
            timers.restore_own_store()
        self._member = member
        self._attach(member, world, self._c10d.GroupMember.WORLD, timers)
        return result

    def new_group(self, call: Call, arguments: Arguments) -> Any:
        members, backend = list(arguments["global_ranks_in_group"]), arguments["backend"]
        if not members and self._store_prefix:
            arguments["store"] = self._c10d.PrefixStore(self._store_prefix, arguments["store"])
            self._store_prefix = ""
        member, timeout = self._member, arguments.get("timeout")
        if (
            member is None
            or not members
            or backend in _UNGUARDED_BACKENDS
            or not isinstance(timeout, timedelta)
        ):
            return call()
        timers = Timers(self._c10d, backend, timeout)
        group_id = member.begin_group(arguments["group_name"], members, timeout, timers.chosen)
        if group_id == GroupId.NONE:
            return call()
        with _making(member, group_id), timers.lifted(arguments):
            result = call()
        self._attach(member, group_id, result[0], timers)
        return result

    def split(self, call: Call, arguments: Arguments) -> Any:
        member, timeout = self._member, arguments.get("timeout")
        parent = arguments.get("parent_pg") or self._c10d.GroupMember.WORLD
        if member is None or parent not in self._groups or not isinstance(timeout, timedelta | None):
            return call()
        timers = Timers(self._c10d, arguments.get("backend") or self._c10d.get_backend(parent), timeout)
        if timers.watches_nccl:
            # NCCL's split waits for all of the parent's ranks, as if they made a group.
            name, members = _torch.name_and_members(self._c10d, parent)
            meeting = member.begin_group(name, members, timers.timeout, timers.chosen)
            with _making(member, meeting), timers.lifted(arguments):
                group = call()
            member.attach(meeting, 0, False, LIFTED)
            member.close(meeting, False, False)
        else:
            group = call()
        if type(group) is self._c10d.ProcessGroup:
            name, members = _torch.name_and_members(self._c10d, group)
            self._attach(
                member, member.begin_group(name, members, timers.timeout, timers.chosen), group, timers
            )
        return group

    def destroy(self, call: Call, arguments: Arguments) -> Any:
        # Before the call, which waits for the peers under NCCL.
        self._close(self._named(arguments.get("group")), drain=True)
        return call()

    def abort(self, call: Call, arguments: Arguments) -> Any:
        # The errors that the program's own abort gives its calls are no fault.
        for group in self._named(arguments.get("group")):
            _guard.release_device(group, drain=False)
        try:
            return call()
        finally:
            self._close_dead_groups()

    def _named(self, group: Any) -> list[Any]:
        """The default group stands for all."""
        everything = group is None or group is self._c10d.GroupMember.WORLD
        return [known for known in self._groups if everything or known is group]

    def _attach(self, member: Member, group_id: GroupId, group: Any, timers: Timers) -> None:
        if group_id == GroupId.NONE:
            return
        if type(group) is not self._c10d.ProcessGroup or group in self._groups:
            member.attach(group_id, 0, False, LIFTED)  # its calls do not pass the guard under this id
            return
        gloo = _torch.gloo_backend(self._c10d, group)
        supervised = member.attach(group_id, _torch.handle_of(group), gloo is not None, LIFTED)
        if member.ranks_per_host and (seat := _guard.seat_on_bridge(group)):
            with _making(member, group_id):
                _guard.attach_bridge(self._c10d, group, self._connect_bridge(group, seat, timers))
        self._groups[group] = group_id
        timers.hand_over(group, gloo, gloo_is_supervised=supervised)

    def _connect_bridge(self, group: Any, seat: _guard.Seat, timers: Timers) -> Any:
        """A Gloo of its own, so that calls which do not match never meet on one connection."""
        store = self._c10d.PrefixStore(f"instep/bridge/{seat.place}", group.get_group_store())
        timeout = timers.timeout if timers.chosen else LIFTED
        gloo = self._c10d.ProcessGroupGloo(store, seat.host, seat.hosts, timeout=timeout)
        _torch.set_timeout(gloo, LIFTED)  # the transport keeps the time of calls
        return gloo

    def _close_dead_groups(self) -> None:
        live = _torch.live_groups(self._c10d)
        self._close([group for group in self._groups if group not in live], drain=False)

    def _close(self, groups: list[Any], *, drain: bool) -> None:
        if member := self._member:
            for group in reversed(groups):  # the default group goes last
                unwinding = _link.unwinding()
                _guard.release_device(group, drain=drain and not unwinding)
                member.close(self._groups.pop(group), drain, unwinding)
        if not self._groups:
            self._member = None


@contextlib.contextmanager
def _making(member: Member, group_id: GroupId) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        from instep.rank._errors import is_timeout

        member.abandon(group_id, is_timeout(error))
        raise


def _fresh_namespace(member: Member, world: GroupId, timeout: timedelta) -> str:
    """A store that served an earlier world still has the addresses of its dead connections."""
    # On several hosts, one store serves all generations.
    generation = os.environ.get(GENERATION_VARIABLE)
    shared = f"instep/{generation}/{member.earlier_worlds}" if generation else ""
    deadline = time.monotonic() + timeout.total_seconds()
    while (reuse := member.ask_reuse()) == Reuse.RANK_0_IS_LATE and time.monotonic() < deadline:
        time.sleep(0.01)
    return shared if reuse == Reuse.FIRST_USE else f"{shared}instep/{int(world)}"


@contextlib.contextmanager
def _own_store_if_port_changed(place: str) -> Iterator[None]:
    """A script that sets a port of its own would otherwise wait for a store that nobody serves."""
    served, name = os.environ.get(STORE_VARIABLE), "TORCHELASTIC_USE_AGENT_STORE"
    changed = served and not place.endswith(f":{served}") and os.environ.get(name) == "True"
    if changed:
        os.environ[name] = "False"
    try:
        yield
    finally:
        if changed:
            os.environ[name] = "True"


def _listen_to_supervisor() -> None:
    from instep.rank import _bulletin  # it needs all of torch, which imports c10d early

    _bulletin.listen()


def _guarded_member() -> Member | None:
    member = _link.connect()
    if problem := "its supervisor cannot be reached" if member is None else _guard.load():
        if member is not None and GENERATION_VARIABLE in os.environ:
            # The other hosts would take it for guarded, and send their tensors another way.
            raise RuntimeError(f"on several hosts every rank needs the guard, but {problem}")
        print(f"instep: process {os.getpid()} runs unguarded: {problem}", file=sys.stderr)
        return None
    return member
