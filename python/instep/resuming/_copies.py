"""Puts a checkpoint into memory that the supervisor owns, or on disk where that has no room or no use."""

import contextlib
import os
from typing import TYPE_CHECKING

from instep import _core
from instep.job._copies import size_of
from instep.launch._memory import free_bytes
from instep.rank import _boot
from instep.resuming import _folder
from instep.resuming._checkpoint import Checkpoint

if TYPE_CHECKING:
    from instep.resuming._custody import Custody

# A copy up to this size stays after it has been restored, for when no rank is left to give a newer one.
KEPT_BYTES = 256 << 20
_SPARE_BYTES = 256 << 20
# A sweep in one script would otherwise fill the memory with its finished Jobs.
_MOST_FOR_EARLIER_JOBS = 1 << 30

_given: dict[bytes, int] = {}


def give(custody: "Custody", checkpoint: Checkpoint, reach: int) -> bool:
    member, size = custody.member, size_of(checkpoint)
    others = sum(other for key, other in _given.items() if key != custody.key)
    if (
        member
        and os.environ.get(_boot.COPIES_VARIABLE)
        and others < _MOST_FOR_EARLIER_JOBS
        and has_room(size)
    ):
        with contextlib.suppress(OSError), os.fdopen(os.memfd_create("instep-copy"), "w+b") as memory:
            _folder.dump(checkpoint, memory)
            deposit(custody, checkpoint, reach, memory.fileno())
            return True
    custody.saver.wait()
    if not custody.saver.write(checkpoint):
        return False
    if member:
        _core.deposit(member, custody.key, b"", reach, -1)
    return True


def deposit(custody: "Custody", checkpoint: Checkpoint, reach: int, memory: int) -> None:
    """`memory` holds the checkpoint."""
    assert custody.member is not None
    _given[custody.key] = os.fstat(memory).st_size
    path = custody.saver.folder.path / _folder.file_for_copy(checkpoint)
    _core.deposit(custody.member, custody.key, os.fsencode(path), reach, memory)


def has_room(size: int) -> bool:
    return size + _SPARE_BYTES < free_bytes()
