"""Turns the supervisor's surveys into status.json and timeline.jsonl."""

import dataclasses
import json
import threading
import time
from collections import deque
from typing import Any

from instep.report._disk import Disk, shorten
from instep.report._history import STATUS_FILE, TIMELINE_FILE, Span
from instep.report._tally import Tally
from instep.report._timeline import MOST_SLICES, Slice, coarsen

_WINDOW = 10  # surveys, over which shares and rates are taken
# A rank that has not stepped for this many seconds, and for this many usual steps, has no rate.
_STANDSTILL = 5
_STEPS_IN_STANDSTILL = 3
_SHOWN = ("rank", "pid", "state", "what", "awaits", "counts", "step", "memory", "on_device")


class Watcher:
    def __init__(self, run_id: str, disk: Disk) -> None:
        self._disk = disk
        self._started = self._surveyed_at = time.time()
        self.tally = Tally(self._started)
        self.verdict: str | None = None  # the summary of one that stands
        self._convicted: set[int] = set()  # the pids of its ranks
        self._status: dict[str, Any] = {"format": 1, "run": run_id, "started": self._started, "ranks": []}
        self._windows: dict[int, _Window] = {}
        self._last_ranks: list[dict[str, Any]] = []
        self._slices: list[Slice] = []
        self._written = 0  # slices; negative if the file must be made again
        # While the disk is stuck, surveys must not fill its queue and crowd out a verdict.
        self._writing = threading.Lock()

    def add(self, survey: dict[str, Any]) -> None:
        now, ranks = time.time(), survey.pop("ranks")
        self.tally.note_survey(ranks, now)
        # A watched command may go on with other ranks.
        stepping = {it["pid"] for it in ranks if it["steps"] and it["state"] != "ended"}
        if stepping and self._convicted and stepping.isdisjoint(self._convicted):
            self.verdict = None
        spans = {it["rank"]: _span_of(it, self._surveyed_at, now) for it in ranks}
        if ran := {it["rank"]: spans[it["rank"]] for it in ranks if it["length"]}:
            self._slices.append(Slice(self._surveyed_at, now, ran))
        if len(self._slices) > MOST_SLICES:
            self._slices, self._written = coarsen(self._slices), -1
        self._surveyed_at = now
        self._windows = {it["pid"]: self._windows.get(it["pid"]) or _Window() for it in ranks}
        rows = [self._windows[it["pid"]].row(it, spans[it["rank"]]) for it in ranks]
        self._status |= survey | {"ranks": rows}
        self._last_ranks = rows or self._last_ranks
        if self._writing.acquire(blocking=False):
            self._write(None)
            if not self._disk.submit(self._writing.release):
                self._writing.release()

    def note_verdict(self, summary: str, pids: set[int]) -> None:
        self.verdict, self._convicted = summary, pids

    def end(self, status: int) -> None:
        self.tally.note_end(time.time(), in_verdict=bool(status and self.verdict))
        self._status["ranks"] = self._last_ranks
        self._write(status)

    def _write(self, status: int | None) -> None:
        fields = self._status | {"time": time.time(), "status": status, "verdict": self.verdict}
        fields["totals"] = dataclasses.asdict(self.tally.totals)
        self._disk.replace(STATUS_FILE, lambda: json.dumps(fields) + "\n")
        if self._written < 0:
            slices = list(self._slices)
            self._disk.replace(TIMELINE_FILE, lambda: "".join(map(Slice.line, slices)))
        elif fresh := self._slices[self._written :]:
            self._disk.append(TIMELINE_FILE, "".join(map(Slice.line, fresh)))
        self._written = len(self._slices)


class _Window:
    """One process's last seconds."""

    def __init__(self) -> None:
        self._times: deque[tuple[float, float, float]] = deque(maxlen=_WINDOW)
        self._steps: deque[tuple[int, float]] = deque(maxlen=_WINDOW)

    def row(self, survey: dict[str, Any], span: Span) -> dict[str, Any]:
        if survey["length"]:
            self._times.append((span.computing, span.peers, span.data))
        if span.timed:
            self._steps.append((span.timed, span.stepping))
        times = list(map(sum, zip(*self._times, strict=True)))
        shares = [round(part / sum(times), 4) for part in times] if times else (None, None, None)
        return {name: survey[name] for name in _SHOWN} | {
            "file": shorten(survey["file"]) or None,
            "line": survey["line"] or None,
            "waited": round(survey["waited"], 3),
            "steps_per_second": self._rate(survey["idle"]),
            "shares": dict(zip(("computing", "peers", "data"), shares, strict=True)),
        }

    def _rate(self, idle: float | None) -> float | None:
        if not self._steps or idle is None:
            return None
        steps, seconds = map(sum, zip(*self._steps, strict=True))
        standing = idle > max(_STANDSTILL, _STEPS_IN_STANDSTILL * seconds / steps)
        return 0.0 if standing else float(f"{steps / seconds:.4g}")


def _span_of(survey: dict[str, Any], start: float, end: float) -> Span:
    steps, timed, stepping = survey["steps"], survey["timed"], survey["stepping"]
    peers, data = survey["peers"], survey["data"]
    computing = max(survey["length"] - peers - data, 0)
    slowest = stepping / timed if timed else 0
    return Span(
        start, end, survey["step"], steps, stepping, timed, slowest, computing, peers, data, survey["memory"]
    )
