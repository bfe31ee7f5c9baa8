"""Keeps timeline.jsonl, whose older lines grow coarser so that its size has a bound."""

import json
from typing import NamedTuple

from instep.report._history import Span

MOST_SLICES = 1000
_RECENT = 200  # slices that stay as they are
_PARTS = 250  # no slice is merged into one that is longer than this part of the run


class Slice(NamedTuple):
    start: float
    end: float
    spans: dict[int, Span]

    def line(self) -> str:
        ranks = {rank: [round(number, 5) for number in span[2:]] for rank, span in self.spans.items()}
        fields = {"start": round(self.start, 3), "end": round(self.end, 3), "ranks": ranks}
        return json.dumps(fields, separators=(",", ":")) + "\n"


def coarsen(slices: list[Slice]) -> list[Slice]:
    """Any two old neighbours that remain are longer than one part together, so about 700 slices do."""
    old, recent = slices[:-_RECENT], slices[-_RECENT:]
    longest = (max(it.end for it in slices) - min(it.start for it in slices)) / _PARTS
    merged: list[Slice] = []
    for later in old:
        if merged and later.end - merged[-1].start <= longest:
            merged[-1] = _merge(merged[-1], later)
        else:
            merged.append(later)
    return merged + recent


def _merge(earlier: Slice, later: Slice) -> Slice:
    spans = earlier.spans | later.spans
    for rank in earlier.spans.keys() & later.spans.keys():
        first, second = earlier.spans[rank], later.spans[rank]
        spans[rank] = Span(
            first.start,
            second.end,
            second.step,
            first.steps + second.steps,
            first.stepping + second.stepping,
            first.timed + second.timed,
            max(first.slowest, second.slowest),
            first.computing + second.computing,
            first.peers + second.peers,
            first.data + second.data,
            max(first.memory, second.memory),
        )
    return Slice(earlier.start, later.end, spans)
