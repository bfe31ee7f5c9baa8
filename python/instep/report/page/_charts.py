"""Draws the ranks' timeline and the step times, on one axis of time."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from instep.report._accounts import Moment
from instep.report._history import History
from instep.report._wording import name_ranks
from instep.report.page._columns import Column, Window, clock
from instep.report.page._markup import Markup, tag

_LEFT, _WIDTH, _RIGHT = 72, 840, 44
_MOST_ROWS = 128
_LANE = 14  # for one kind of event
_LINE = 12  # of text
_STEPS_HEIGHT = 130
_LANES = ("verdict", "restart", "warning", "skip", "checkpoint")
ACTIVITIES = {"computing": "computing", "peers": "waiting for peers", "data": "waiting for data"}


def timeline(history: History, moments: Sequence[Moment], window: Window) -> Markup:
    shown = [it for it in moments if window.start <= it.time <= window.end]
    lanes = [kind for kind in _LANES if any(it.kind == kind for it in shown)]
    parts = [
        mark
        for number, kind in enumerate(lanes)
        for mark in _lane(kind, [it for it in shown if it.kind == kind], window, number * _LANE)
    ]
    top = len(lanes) * _LANE + 4
    ranks = list(history.spans)
    each = math.ceil(len(ranks) / _MOST_ROWS) or 1
    rows = [ranks[first : first + each] for first in range(0, len(ranks), each)]
    pitch = min(max(512 // max(len(rows), 1), 5), 30)
    labelled = 2 ** max(math.ceil(math.log2(_LINE / pitch)), 0)
    for number, row in enumerate(rows):
        if number % labelled == 0:
            parts.append(_label(f"rank {row[0]}", top + pitch / 2))
        parts.append(_row(history, row, window, top, pitch - (2 if pitch > _LINE else 1)))
        top += pitch
    return _chart("What each rank did over time", window, top, parts)


def step_times(history: History, window: Window) -> Markup | None:
    columns = window.columns(itertools.chain(*history.spans.values()))
    means = [it.stepping / it.timed if it.timed > 0 and it.stepping > 0 else None for it in columns]
    if not any(means):
        return None
    slowest = [mean and max(mean, it.slowest) for mean, it in zip(means, columns, strict=True)]
    levels = _levels(min(filter(None, means)), max(filter(None, slowest)))

    def height(seconds: float) -> float:
        share = math.log(seconds / levels[0]) / math.log(levels[-1] / levels[0])
        return 8 + (1 - share) * _STEPS_HEIGHT

    parts = []
    for level in levels:
        parts.append(tag("path", d=f"M{_LEFT} {height(level):.1f}h{_WIDTH}", class_="grid"))
        parts.append(_label(step_time(level), height(level)))
    for kind, values in (("slowest", slowest), ("mean", means)):
        parts.append(tag("path", d=_line([it and height(it) for it in values]), class_=kind))
    return _chart("Step times", window, _STEPS_HEIGHT + 8, parts)


def step_time(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{float(f'{seconds:.3g}'):g} s"


def _levels(least: float, most: float) -> list[float]:
    """Round numbers for a logarithmic axis, from below `least` to above `most`."""
    decades = range(math.floor(math.log10(least)) - 1, math.ceil(math.log10(most)) + 2)
    factors = (1, 2, 5) if most / least < 50 else (1,)
    levels = [factor * 10.0**decade for decade in decades for factor in factors]
    low, high = max(it for it in levels if it < least), min(it for it in levels if it > most)
    return [it for it in levels if low <= it <= high]


def _chart(title: str, window: Window, height: int, parts: list[Markup]) -> Markup:
    axis = []
    for time, label in window.ticks():
        x = _x(window, time)
        axis.append(tag("path", d=f"M{x:.1f} 0v{height + 4}", class_="grid"))
        axis.append(tag("text", label, x=x, y=height + 16, text_anchor="middle"))
    box = f"0 0 {_LEFT + _WIDTH + _RIGHT} {height + 20}"
    return tag("div", tag("svg", *axis, *parts, viewBox=box, role="img", aria_label=title), class_="wide")


def _x(window: Window, time: float) -> float:
    return _LEFT + _WIDTH * float(window.share(time))


def _label(text: str, middle: float) -> Markup:
    return tag("text", text, x=_LEFT - 8, y=middle + 4, text_anchor="end")


def _lane(kind: str, moments: list[Moment], window: Window, top: int) -> Iterator[Markup]:
    """Events that would cover each other share a mark."""
    yield _label(kind, top + _LANE / 2)
    places = defaultdict(list)
    for moment in moments:
        places[_x(window, moment.time) // 5].append(moment)
    for first, *others in places.values():
        more = f"\nand {len(others):,} more" if others else ""
        title = tag("title", f"{clock(first.time - window.origin)}  {first.text}{more}")
        yield tag("rect", title, x=_x(window, first.time) - 2, y=top + 2, width=4, height=10, class_=kind)


def _row(history: History, ranks: list[int], window: Window, top: int, height: int) -> Markup:
    columns = window.columns(span for rank in ranks for span in history.spans[rank])
    # Each layer covers the lower part of the one before it.
    layers = {
        "data": [it.running for it in columns],
        "peers": [it.computing + it.peers for it in columns],
        "computing": [it.computing for it in columns],
    }
    full = [max(it.running, window.width * len(ranks)) for it in columns]
    paths = []
    for kind, seconds in layers.items():
        heights = [round(height * part / whole, 1) for part, whole in zip(seconds, full, strict=True)]
        paths.append(tag("path", d=_area(heights, top + height), class_=kind))
    ground = tag("rect", x=_LEFT, y=top, width=_WIDTH, height=height, class_="idle")
    return tag("g", tag("title", _describe(history, ranks, columns)), ground, *paths, class_="rank")


def _describe(history: History, ranks: list[int], columns: list[Column]) -> str:
    total = sum(it.running for it in columns) or 1
    shares = (
        f"{sum(getattr(it, key) for it in columns) / total:.0%} {ACTIVITIES[key]}" for key in ACTIVITIES
    )
    host = f" on {history.hosts[ranks[0]]}" if len(ranks) == 1 and ranks[0] in history.hosts else ""
    return f"{name_ranks(ranks)}{host}: {', '.join(shares)}"


def _area(heights: list[float], bottom: int) -> str:
    width = _WIDTH / len(heights)
    runs = (f"V{bottom - it:g}h{width * len(list(run)):g}" for it, run in itertools.groupby(heights))
    return f"M{_LEFT} {bottom}{''.join(runs)}V{bottom}z"


def _line(heights: Sequence[float | None]) -> str:
    """It breaks off where no step ended."""
    width, commands = _WIDTH / len(heights), []
    for index, (before, height) in enumerate(itertools.pairwise([None, *heights])):
        if height is not None:
            start = f"M{_LEFT + index * width:g} " if before is None else "V"
            commands.append(f"{start}{height:.1f}h{width:g}")
    return "".join(commands)
