"""A mailbox for ranks on several hosts. It lies in the store, which outlives their group."""

import contextlib
import os
import time

import torch.distributed as dist

from instep._core import JobCall, Member
from instep.job import _torch
from instep.job._team import Link
from instep.resuming.sharded._mailbox import Absent

_PART_BYTES = 4 << 20  # the store takes no value over 8 MiB
_LONGEST_SLEEP = 0.05
# Rank 0 cannot see a rank of another host end. One that has begun posts its message, or has a verdict.
_SECONDS_TO_BEGIN = 60
_SECONDS_AFTER_VERDICT = 10


class StoreMailbox:
    """All ranks make one together. See `Mailbox`."""

    def __init__(self, link: Link) -> None:
        name = link.team.exchange(JobCall.START, os.urandom(8))[0].hex()
        # A connection of its own, since the program may wait on the group's.
        self._store = _torch.part_of_store(f"instep/mailbox/{name}").clone()
        self._rank, self._size = link.rank, link.size
        self._last_verdict = _last_verdict()

    def begin(self, number: int) -> None:
        self._store.set(f"{number}/{self._rank}/begun", "")

    def post(self, number: int, message: bytes) -> None:
        box, starts = f"{number}/{self._rank}", range(0, len(message), _PART_BYTES)
        with contextlib.suppress(dist.DistError):  # the coordinator is lost, and rank 0 with it
            for part, start in enumerate(starts):
                self._store.set(f"{box}/{part}", message[start : start + _PART_BYTES])
            self._store.set(f"{box}/parts", str(len(starts)))
            # Setting waits for no answer, and the process may be about to end.
            self._store.check([f"{box}/parts"])

    def await_beginning(self, number: int, seconds: float) -> None:
        deadline = time.monotonic() + min(seconds, _SECONDS_TO_BEGIN)
        for rank in range(self._size):
            self._await(f"{number}/{rank}/begun", deadline, f"rank {rank} has not come to the script's end")

    def collect(self, number: int) -> list[bytes]:
        messages = []
        for rank in range(self._size):
            self._await(f"{number}/{rank}/parts", float("inf"), f"rank {rank} has not given its part")
            self._store.delete_key(f"{number}/{rank}/begun")
            parts = range(int(self._take(f"{number}/{rank}/parts")))
            messages.append(b"".join(self._take(f"{number}/{rank}/{part}") for part in parts))
        return messages

    def _take(self, key: str) -> bytes:
        value: bytes = self._store.get(key)
        self._store.delete_key(key)
        return value

    def _await(self, key: str, deadline: float, absence: str) -> None:
        sleep = 0.001
        while not self._store.check([key]):
            if _last_verdict() != self._last_verdict:
                deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_VERDICT)
            if time.monotonic() > deadline:
                raise Absent(absence)
            time.sleep(sleep := min(1.5 * sleep, _LONGEST_SLEEP))


def _last_verdict() -> object:
    member = Member.current()
    return member and member.ended_world
