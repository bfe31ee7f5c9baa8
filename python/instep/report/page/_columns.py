"""Spreads spans of any length over the equal columns of a chart."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from instep.report._history import Span

_MOST_COLUMNS = 280
_SECOND_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_MOST_TICKS = 8


@dataclass
class Column:
    computing: float = 0
    peers: float = 0
    data: float = 0
    stepping: float = 0
    timed: float = 0
    slowest: float = 0

    @property
    def running(self) -> float:
        return self.computing + self.peers + self.data


@dataclass(frozen=True)
class Window:
    origin: float  # the run's start, from which times are told
    start: float
    end: float

    @property
    def width(self) -> float:
        """Of one column, in seconds."""
        return (self.end - self.start) / _MOST_COLUMNS

    def share(self, time: float) -> float:
        return min(max((time - self.start) / (self.end - self.start), 0), 1)

    def columns(self, spans: Iterable[Span]) -> list[Column]:
        columns = [Column() for _ in range(_MOST_COLUMNS)]
        for span in spans:
            for index, part in self._overlaps(span):
                column = columns[index]
                column.computing += part * span.computing
                column.peers += part * span.peers
                column.data += part * span.data
                column.stepping += part * span.stepping
                column.timed += part * span.timed
                column.slowest = max(column.slowest, span.slowest)
        return columns

    def ticks(self) -> Iterator[tuple[float, str]]:
        least = (self.end - self.start) / _MOST_TICKS
        step = next((it for it in _SECOND_STEPS if it >= least), 86400 * math.ceil(least / 86400))
        first, last = (self.start - self.origin) / step, (self.end - self.origin) / step
        for number in range(math.ceil(first), math.floor(last) + 1):
            label = f"{number * step // 86400} d" if step >= 86400 else clock(number * step)
            yield self.origin + number * step, label

    def _overlaps(self, span: Span) -> Iterator[tuple[int, float]]:
        """The columns that it reaches into, each with the part of it that lies there."""
        first, last = (span.start - self.start) / self.width, (span.end - self.start) / self.width
        if last > first:
            for index in range(max(math.floor(first), 0), min(math.ceil(last), _MOST_COLUMNS)):
                yield index, (min(last, index + 1) - max(first, index)) / (last - first)


def clock(seconds: float) -> str:
    """Such as "0:07", "1:02:03" or "3 d 1:02:03"."""
    minutes, second = divmod(max(round(seconds), 0), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if not hours:
        return f"{minute}:{second:02}"
    return f"{days} d " * (days > 0) + f"{hour}:{minute:02}:{second:02}"
