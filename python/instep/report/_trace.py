"""A run in the Trace Event Format, which Perfetto opens. The job and each rank are a process there."""

import json
from collections.abc import Iterator
from typing import Any

from instep.launch._messages import plain
from instep.report._accounts import Moment, command_of, end_of, moments_of
from instep.report._history import History, Span

Entry = dict[str, Any]

_JOB = 1  # its pid; the ranks' follow it


def trace_of(history: History) -> str:
    entries = ",\n".join(json.dumps(it, separators=(",", ":"), allow_nan=False) for it in _entries(history))
    return f'{{"displayTimeUnit":"ms","traceEvents":[\n{entries}\n]}}\n'


def _entries(history: History) -> Iterator[Entry]:
    def at(time: float) -> int:
        return max(0, round((time - history.started) * 1e6))

    yield from _names(_JOB, f"job {plain(history.id)}", "attempts")
    launches = [event for event in history.events if event.name == "launched"]
    ends = [*(event.time for event in launches[1:]), end_of(history)]
    for launch, end in zip(launches, ends, strict=False):
        name = f"attempt {plain(launch.fields.get('attempt'))}"
        yield _slice(_JOB, name, at(launch.time), at(end), {"command": command_of(history)})
    for moment in moments_of(history):
        yield _instant(moment, at(moment.time))
    for rank, spans in history.spans.items():
        host = f" on {plain(history.hosts[rank])}" if rank in history.hosts else ""
        pid, reached = _JOB + 1 + rank, 0
        yield from _names(pid, f"rank {rank}{host}", "steps")
        for span, following in zip(spans, [*spans[1:], None], strict=True):
            start = max(at(span.start), reached)  # Perfetto drops slices that overlap
            reached = max(at(span.end), start)
            yield _slice(pid, "steps" if span.steps else "no step", start, reached, _details(span))
            yield from _counters(pid, start, span)
            if following is None or at(following.start) > reached:
                yield from _counters(pid, reached, Span(0, 0, span.step, 0, 0, 0, 0, 0, 0, 0, 0))


def _names(pid: int, process: str, thread: str) -> Iterator[Entry]:
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}}
    yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
    yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": pid, "args": {"name": thread}}


def _slice(pid: int, name: str, start: int, end: int, details: Entry) -> Entry:
    return {"ph": "X", "name": name, "pid": pid, "tid": pid, "ts": start, "dur": end - start, "args": details}


def _instant(moment: Moment, at: int) -> Entry:
    return {"ph": "i", "s": "p", "name": moment.kind, "pid": _JOB, "ts": at, "args": {"text": moment.text}}


def _details(span: Span) -> Entry:
    return {"steps": span.steps, "last step": span.step, "slowest step (s)": span.slowest}


def _counters(pid: int, at: int, span: Span) -> Iterator[Entry]:
    """Perfetto names a track by the entry's name and the value's, joined."""
    total = span.computing + span.peers + span.data or 1
    shares = {"computing": span.computing, "waiting for peers": span.peers, "waiting for data": span.data}
    counters = {
        "% of time": {name: round(100 * seconds / total, 1) for name, seconds in shares.items()},
        "memory": {"(MiB)": span.memory >> 20},
    }
    if span.timed:
        counters["step time"] = {"(ms)": round(1000 * span.stepping / span.timed, 3)}
    for name, values in counters.items():
        yield {"ph": "C", "name": name, "pid": pid, "ts": at, "args": values}
