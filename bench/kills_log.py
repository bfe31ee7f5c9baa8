"""The ranks' notes of the steps that they finish, and what those say that a kill cost."""

import os
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

RANKS = 2
# A recovery lasts until this many new steps are made, so that slow first steps count against it.
SETTLING_STEPS = 50
_RECORD = struct.Struct("d4q")


class Step(NamedTuple):
    time: float
    rank: int
    pid: int
    number: int
    batches: int  # fewer than RANKS where a survivor went on alone


class Kill(NamedTuple):
    time: float
    rank: int
    pid: int


@dataclass(frozen=True)
class Cost:
    calm_rate: float  # steps a second
    counted_share: float
    seconds_lost: float
    steps_lost: int


def writer(folder: Path, rank: int) -> Callable[[int, int], object]:
    """Unbuffered, since a kill would take the buffer with it."""
    file = os.open(folder / f"rank{rank}.steps", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    pid = os.getpid()
    return lambda number, batches: os.write(file, _RECORD.pack(time.monotonic(), rank, pid, number, batches))


def read(folder: Path) -> list[Step]:
    steps: list[Step] = []
    for file in folder.glob("rank*.steps"):
        data = file.read_bytes()
        steps += map(Step._make, _RECORD.iter_unpack(data[: len(data) - len(data) % _RECORD.size]))
    return sorted(steps)


def _new(steps: list[Step]) -> list[Step]:
    """Each step where it was first finished. Making it again is no progress."""
    first: dict[int, Step] = {}
    for step in steps:
        first.setdefault(step.number, step)
    return list(first.values())


def _repeated(steps: list[Step], rank: int) -> list[Step]:
    own = [step for step in steps if step.rank == rank]
    new = set(_new(own))
    return [step for step in own if step not in new]


def settled_at(steps: list[Step], kill: Kill | None) -> float | None:
    """When all ranks had together made SETTLING_STEPS new steps, since the start or since `kill`."""
    if kill is not None:
        successors = (s for s in steps if s.time > kill.time and s.rank == kill.rank and s.pid != kill.pid)
        since = next((step.time for step in successors), float("inf"))
    else:
        since = float("-inf")
    times = [step.time for step in _new(steps) if step.time >= since and step.batches == RANKS]
    return times[SETTLING_STEPS - 1] if len(times) >= SETTLING_STEPS else None


def cost(steps: list[Step], kill: Kill, end: float, calm_seconds: float) -> Cost:
    """The job has settled at least `calm_seconds` before `end`, and nothing disturbs it until then."""
    settled = settled_at(steps, kill)
    assert settled is not None and settled <= end - calm_seconds
    new = _new(steps)

    def progress(start: float, stop: float) -> float:
        return sum(step.batches for step in new if start < step.time <= stop) / RANKS

    calm_rate = progress(end - calm_seconds, end) / calm_seconds
    return Cost(
        calm_rate=calm_rate,
        counted_share=progress(kill.time, end) / (end - kill.time) / calm_rate,
        seconds_lost=settled - kill.time - progress(kill.time, settled) / calm_rate,
        steps_lost=max(
            sum(kill.time < step.time <= end for step in _repeated(steps, rank)) for rank in range(RANKS)
        ),
    )
