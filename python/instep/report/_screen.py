"""Lays a run's status out as lines of text."""

import os
from collections.abc import Iterator
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from instep._core import printable
from instep.report._history import Totals
from instep.report._status import LONG_WAIT
from instep.report._wording import counted, duration, losses, name_ranks, unseen_waits

Status = dict[str, Any]
Rank = dict[str, Any]

_HEADINGS = ("rank", "step", "step/s", "comp", "peer", "data", "mem")
_LEAST_DOING = 12


def draw(status: Status, width: int, height: int | None = None) -> list[Text]:
    """Past `height`, the ranks that look like the rest are left out."""
    lines = [part for line, style in _headlines(status) for part in _wrapped(line, style, width)]
    if not (ranks := status["ranks"]):
        return lines
    awaited = set((status["waited_for"] or {}).get("ranks", ()))
    hosts = _hosts(ranks)
    room = len(ranks) if height is None else max(height - len(lines) - 2, 2)
    if len(ranks) + len(hosts) > room and height is not None:
        hosts = []
    shown = ranks if len(ranks) <= room else _most_telling(ranks, awaited, room - 1)
    lines += [Text(), *_table(shown, awaited, width, named_hosts=bool(hosts))]
    if len(shown) < len(ranks):
        lines.append(Text(f"and {len(ranks) - len(shown)} more ranks; `instep status` lists all", "dim"))
    return lines


def _wrapped(line: str, style: str, width: int) -> Iterator[Text]:
    """By cells, of which a character may take two."""
    text = Text(_safe(line))
    for number, part in enumerate(
        [text] if text.cell_len <= width else text.wrap(Console(), max(width - 2, 2))
    ):
        yield Text("  " * (number > 0) + part.plain.rstrip(), style)


def _headlines(status: Status) -> Iterator[tuple[str, str]]:
    run, age, length = f"Run {status['run']}", duration(status["age"]), duration(status["seconds"])
    ranks, totals = status["ranks"], Totals(**status["totals"])
    if status["state"] == "ended":
        yield f"{run} ended {age} ago with status {status['status']}, after {length}.", "bold"
    elif status["state"] == "running":
        hosts = f" on {counted(len(_hosts(ranks)), 'host')}" if _hosts(ranks) else ""
        what = f"{counted(len(ranks), 'rank')}{hosts}" if ranks else "no rank is running yet"
        yield f"{run} has run for {length}: {what}.", "bold"
    elif status["state"] == "stale":
        yield f"{run} has written nothing for {age}: it was killed or suspended, or its disk is stuck.", "red"
    else:
        yield f"{run} has written no status: it is starting, or is of an older instep.", "bold"
    if totals.step or totals.restarts:
        counts = next((f" ({rank['counts']})" for rank in ranks if rank["counts"]), "")
        yield (
            f"Step {totals.step:,}{counts}: {losses(totals.skips, totals.restarts, totals.seconds_lost)}.",
            "",
        )
    if status["verdict"]:
        yield f"Verdict: {status['verdict']}", "red"
        yield f"Stacks and logs: instep explain {status['run']}", ""
    if status["state"] == "running" and (stale := [rank["rank"] for rank in ranks if rank["stale"]]):
        yield f"No news of {name_ranks(stale)}, whose host has stopped writing.", "red"
    if 0 < len(ranks) < status["world_size"]:
        others = "have yet to join, or their hosts do not share this directory"
        yield f"The job has {status['world_size']} ranks. The others {others}.", ""
    if waited := status["waited_for"]:
        yield _sentence_for(waited, whole=len(ranks) == status["world_size"]), "yellow"
    if any(rank.get("on_device") for rank in ranks):
        yield unseen_waits(several_hosts=bool(_hosts(ranks))), "dim"


def _sentence_for(waited: dict[str, Any], *, whole: bool) -> str:
    if waited["share"] is not None:
        return f"The others wait for {name_ranks(waited['ranks'])}, {waited['share']:.0%} of their time."
    if waited["ranks"]:
        return f"The others have waited {duration(waited['seconds'])} for {name_ranks(waited['ranks'])}."
    whom = "each other" if whole else "ranks that are not shown"
    return f"These ranks have waited {duration(waited['seconds'])} for {whom}."


def _hosts(ranks: list[Rank]) -> list[str]:
    return list(dict.fromkeys(rank["host"] for rank in ranks if rank["host"]))


def _most_telling(ranks: list[Rank], awaited: set[int], count: int) -> list[Rank]:
    def dullness(rank: Rank) -> tuple[bool, bool, int]:
        usual = rank["state"] in ("computing", "peers", "data") and not rank["stale"]
        return rank["rank"] not in awaited, usual, rank["rank"]

    return sorted(sorted(ranks, key=dullness)[:count], key=lambda rank: rank["rank"])


def _table(ranks: list[Rank], awaited: set[int], width: int, *, named_hosts: bool) -> Iterator[Text]:
    numbers = [_HEADINGS, *(_numbers(rank, rank["rank"] in awaited) for rank in ranks)]
    widths = [max(map(len, column)) for column in zip(*numbers, strict=True)]
    left = [" ".join(map(str.rjust, row, widths)) + "  " for row in numbers]
    doings, places = ["doing", *map(_doing, ranks)], ["line", *map(_place, ranks)]
    room, doing_width = width - len(left[0]) - 2, max(map(cell_len, doings))
    if max(map(cell_len, places)) > room - doing_width:
        places = list(map(os.path.basename, places))
    doing_width = min(doing_width, max(room - max(map(cell_len, places)), room // 2, _LEAST_DOING))
    places = [_last_cells(place, room - doing_width) for place in places]
    host = None
    for rank, start, doing, place in zip([None, *ranks], left, doings, places, strict=True):
        if rank and named_hosts and rank["host"] != host:
            host = rank["host"]
            yield Text(_safe(f"on {host}"), "dim")
        middle = Text(doing)
        middle.truncate(doing_width, overflow="ellipsis", pad=True)
        style = "bold" if rank is None else "yellow" if rank["rank"] in awaited else ""
        yield Text(f"{start}{middle.plain}  {place}".rstrip(), style)


def _numbers(rank: Rank, awaited: bool) -> tuple[str, ...]:
    rate, megabytes = rank["steps_per_second"], rank["memory"] / 2**20
    shares = [rank["shares"][name] for name in ("computing", "peers", "data")]
    return (
        f"{'*' * awaited}{rank['rank']:d}",
        f"{rank['step']:d}" if rank["counts"] else "-",
        "-" if rate is None else f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}",
        *("-" if share is None else f"{share:.0%}" for share in shares),
        "-" if not megabytes else f"{megabytes:.0f}M" if megabytes < 1000 else f"{megabytes / 1024:.1f}G",
    )


def _doing(rank: Rank) -> str:
    state, what = rank["state"], rank["what"]
    how = "" if state != "ended" or not what else "with " if what.startswith("status") else "by "
    text = {"peers": what, "data": "loading data"}.get(state, f"{state} {how}{what}".rstrip())
    text += f", {duration(rank['waited'])}" if rank["waited"] >= LONG_WAIT else ""
    return _safe(f"last seen: {text}" if rank["stale"] else text)


def _place(rank: Rank) -> str:
    return _safe(f"{rank['file']}:{rank['line']}") if rank["file"] else ""


def _last_cells(text: str, width: int) -> str:
    """The end of a place has its line's number."""
    if cell_len(text) <= width:
        return text
    while text and cell_len(text) >= width:
        text = text[1:]
    return f"…{text}"


def _safe(text: str) -> str:
    return printable(text.encode(errors="replace"))
