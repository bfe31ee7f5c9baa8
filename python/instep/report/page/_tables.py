"""The page's figures and tables."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from instep.report._accounts import Moment
from instep.report._history import Event, History, Span
from instep.report._wording import duration, name_ranks
from instep.report.page._charts import ACTIVITIES, step_time
from instep.report.page._columns import clock
from instep.report.page._markup import Markup, join, table, tag

_CAUSES = {
    "start": "before the first step",
    "restart": "restarts",
    "skip": "skipped steps",
    "redo": "steps done again",
    "failure": "from the last step to the failed end",
}
_ROWS_IN_SIGHT = 12
_MOST_ROWS = 1000


def figures(history: History) -> Markup:
    totals = history.totals
    spans = [span for spans in history.spans.values() for span in spans]
    values = {
        "steps": f"{totals.step:,}",
        "mean step time": _mean_step_time(spans),
        "skips": f"{totals.skips:,}",
        "restarts": f"{totals.restarts:,}",
        "time lost": duration(totals.seconds_lost),
    }
    return tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in values.items()))


def losses(history: History, seconds: float) -> Markup:
    causes = [(_CAUSES.get(cause, cause), "lost", lost) for cause, lost in history.totals.lost.items()]
    for key in ("peers", "data") if history.spans else ():
        total = sum(getattr(span, key) for spans in history.spans.values() for span in spans)
        causes.append((f"{ACTIVITIES[key]}, mean of the ranks", key, total / len(history.spans)))
    causes = [cause for cause in causes if cause[2] > 0]
    if not causes:
        return tag("p", "None was recorded.")
    most = max(lost for _, _, lost in causes)
    rows = (
        (
            name,
            duration(lost),
            f"{lost / seconds:.1%}",
            tag("i", class_=key, style=f"width:{lost / most:.1%}"),
        )
        for name, key, lost in causes
    )
    return table(("cause", "time", "of the run", ""), rows, "losses")


def ranks(history: History) -> Markup:
    def share(rank: int, key: str) -> float:
        spans = history.spans[rank]
        total = sum(it.computing + it.peers + it.data for it in spans)
        return float(sum(getattr(it, key) for it in spans)) / (total or 1)

    def row(rank: int) -> list[str]:
        spans = history.spans[rank]
        return [
            f"{rank} on {history.hosts[rank]}" if rank in history.hosts else str(rank),
            f"{spans[-1].step:,}",
            _mean_step_time(spans),
            *(f"{share(rank, key):.0%}" for key in ACTIVITIES),
            f"{max(it.memory for it in spans) / 2**20:,.0f} MiB",
        ]

    head = ("rank", "last step", "step time", *ACTIVITIES.values(), "most memory")
    everyone = table(head, map(row, history.spans), "ranks")
    if len(history.spans) <= _ROWS_IN_SIGHT:
        return everyone
    awaited = sorted(history.spans, key=lambda rank: share(rank, "peers"))[:5]
    return join(
        [
            tag(
                "p", "These wait least for their peers. One that waits far less than the rest holds them up."
            ),
            table(head, map(row, awaited), "ranks"),
            tag("details", tag("summary", f"All {len(history.spans):,} ranks"), everyone),
        ]
    )


def skips(history: History) -> Markup | None:
    by_cause: dict[str, list[Event]] = defaultdict(list)
    for event in history.events:
        if event.name == "skip":
            # What follows the type often differs in its numbers alone.
            by_cause[str(event.fields.get("cause")).partition(":")[0]].append(event)
    rows = [
        (
            f"{len(events):,}",
            name_ranks(sorted({int(it.fields["rank"]) for it in events})),
            clock(events[-1].time - history.started),
            str(events[-1].fields.get("text"))[:400],
        )
        for events in sorted(by_cause.values(), key=len, reverse=True)
    ]
    return _folded(("count", "on", "last at", "the last of them"), rows, "skips") if rows else None


def events(history: History, moments: Iterable[Moment]) -> Markup:
    rows = []
    listed = (it for it in moments if it.kind not in ("skip", "checkpoint"))
    for (kind, text), (*earlier, last) in itertools.groupby(listed, lambda it: (it.kind, it.text)):
        repeats = f" ({len(earlier) + 1:,} times)" if earlier else ""
        rows.append(
            (clock(last.time - history.started), tag("span", tag("b", class_=kind), kind), text + repeats)
        )
    parts = [_folded(("at", "", "the latest first"), rows[::-1], "events")]
    dropped: Counter[str] = Counter()
    for event in history.events:
        dropped.update(event.fields.get("counts", {}) if event.name == "trimmed" else {})
    if dropped:
        parts.append(tag("p", f"{dropped.total():,} older events were not kept. The totals count them."))
    return join(parts)


def _folded(head: Sequence[str], rows: Sequence[Sequence[object]], kind: str) -> Markup:
    first, rest = rows[:_ROWS_IN_SIGHT], rows[_ROWS_IN_SIGHT:_MOST_ROWS]
    parts = [table(head, first, kind)]
    if rest:
        beyond = f", of {len(rows):,} in all; --trace has every one" if len(rows) > _MOST_ROWS else ""
        parts.append(tag("details", tag("summary", f"{len(rest):,} more{beyond}"), table(head, rest, kind)))
    return join(parts)


def _mean_step_time(spans: Sequence[Span]) -> str:
    timed = sum(span.timed for span in spans)
    return step_time(sum(span.stepping for span in spans) / timed) if timed else "none"
