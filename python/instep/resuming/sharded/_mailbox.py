"""Lets each rank tell rank 0 how its part of a checkpoint went, with no collective, no disk and no wait."""

import os
import struct
import time
import weakref

import torch.distributed as dist

from instep._core import ECHO_PREFIX, JobCall
from instep.job._team import Link

# A rank may be one checkpoint ahead of rank 0, so there are two slots. Each has a mark, which is one byte so
# that it cannot be read half written, and the offset and length of its message.
_SLOT = struct.Struct("<BQQ")
_MESSAGES_START = 2 * _SLOT.size
_LONGEST_SLEEP = 0.05


class Absent(Exception):
    """The message says which rank, and why."""


class Mailbox:
    """All ranks make one together."""

    def __init__(self, link: Link) -> None:
        self._own = os.memfd_create("instep-mailbox")
        self._open = [self._own]
        self._last = range(_MESSAGES_START, _MESSAGES_START)
        weakref.finalize(self, _close_all, self._open).atexit = False
        self._paths = link.team.exchange(JobCall.START, b"/proc/%d/fd/%d" % (os.getpid(), self._own))
        # Rank 0 holds all open, so that a message outlives its sender.
        for rank in range(1, link.size) if link.rank == 0 else ():
            try:
                self._open.append(os.open(self._paths[rank], os.O_RDONLY))
            except (FileNotFoundError, ProcessLookupError):
                raise dist.DistBackendError(f"{ECHO_PREFIX}rank {rank} has ended") from None

    def begin(self, number: int) -> None:
        os.pwrite(self._own, _mark(number, whole=False), _slot(number))

    def post(self, number: int, message: bytes) -> None:
        fits_before = _MESSAGES_START + len(message) <= self._last.start
        offset = _MESSAGES_START if fits_before else self._last.stop
        self._last = range(offset, offset + len(message))
        os.pwrite(self._own, message, offset)
        os.pwrite(self._own, _SLOT.pack(0, offset, len(message))[1:], _slot(number) + 1)
        os.pwrite(self._own, _mark(number, whole=True), _slot(number))

    def await_beginning(self, number: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for rank in range(len(self._open)):
            self._await(rank, number, deadline, whole=False)

    def collect(self, number: int) -> list[bytes]:
        """It waits for each rank as long as that lives."""
        messages = []
        for rank, box in enumerate(self._open):
            self._await(rank, number, float("inf"), whole=True)
            _, offset, length = _SLOT.unpack(os.pread(box, _SLOT.size, _slot(number)))
            messages.append(os.pread(box, length, offset))
        return messages

    def _await(self, rank: int, number: int, deadline: float, *, whole: bool) -> None:
        marks, sleep = (_mark(number, whole=True), _mark(number, whole=whole)), 0.001
        while True:
            lives = os.path.exists(self._paths[rank])  # read first, since a rank may post and end at once
            if os.pread(self._open[rank], 1, _slot(number)) in marks:
                return
            if not lives:
                raise Absent(f"rank {rank} has ended without its part")
            if time.monotonic() > deadline:
                raise Absent(f"rank {rank} has not come to the script's end")
            time.sleep(sleep := min(1.5 * sleep, _LONGEST_SLEEP))


def _slot(number: int) -> int:
    return number % 2 * _SLOT.size


def _mark(number: int, *, whole: bool) -> bytes:
    return bytes([2 + number % 100 * 2 + whole])


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
