"""This rank's link to the other ranks and to the supervisor, which all Jobs of a world share."""

import json
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from instep._core import Member, Refused, Team, Transaction, printable
from instep.job import _torch
from instep.rank._torch import group_around, handle_of
from instep.report import _logging

_TIME_TO_CONNECT = timedelta(minutes=30)


class Link:
    def __init__(self, team: Team) -> None:
        self.team = team
        self.rank, self.size = team.rank, team.size
        self.spans_hosts = team.ranks_per_host != 0
        self.ranks_per_host = team.ranks_per_host or self.size
        self.host, self.place = divmod(self.rank, self.ranks_per_host)
        self.transaction = Transaction(team)
        # Ends a step that an exception has left undecided. It is needed only if the program catches that.
        self.unfinished: Callable[[], None] | None = None
        self.broken_by = ""

    def make_ready(self) -> None:
        """Comes before each of a Job's calls to the other ranks."""
        if self.broken_by:
            raise Refused(f"this Job cannot go on: {self.broken_by}")
        if finish := self.unfinished:
            self.unfinished = None
            finish()


_links: weakref.WeakKeyDictionary[Any, Link] = weakref.WeakKeyDictionary()


def in_a_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def link_to_world() -> Link:
    world = dist.group.WORLD
    if world not in _links:
        member = Member.current()
        team = _make_team(member, world) if member else None
        if team is None:
            raise Refused(
                "instep.Job needs instep's guard, which this process group lacks. Start the script with "
                "`instep run` in place of torchrun, or its launcher with `instep watch`, or use instep.spawn"
            )
        _links[world] = Link(team)
    return _links[world]


def _make_team(member: Member, world: Any) -> Team | None:
    held = []

    def connect() -> int:
        """To this rank's counterparts, by a Gloo of their own, whatever the world's backend is."""
        host, place = divmod(world.rank(), member.ranks_per_host)
        store = _torch.part_of_store(f"instep/job/{place}")
        gloo = dist.ProcessGroupGloo(store, host, world.size() // member.ranks_per_host, _TIME_TO_CONNECT)
        held.append(group_around(dist.distributed_c10d, gloo))
        return handle_of(held[0])

    return member.make_team(handle_of(world), connect)


def tell(event: str, text: str, **details: object) -> None:
    """Shows the user a line, unless it is empty, and adds it to the run's events and Python's log."""
    encoded = text.encode(errors="backslashreplace")
    if member := Member.current():
        member.note(event, encoded, json.dumps(details))
    elif text:
        print(f"instep: {printable(encoded)}", file=sys.stderr, flush=True)
    _logging.log(event, printable(encoded), details)
