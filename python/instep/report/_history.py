"""Reads a run directory into typed data, with the other hosts' directories if they share one."""

import contextlib
import errno
import functools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from instep.launch._messages import LaunchError, say
from instep.launch._runs import HOSTS, RECORD

STATUS_FILE = "status.json"
TIMELINE_FILE = "timeline.jsonl"

# Every host has these.
_JOB_EVENTS = {"started", "launched", "restarting", "regrouped", "verdict", "notice", "generation", "ended"}
_JOB_EVENTS |= {"resumed", "saved", "job_ended"}


class Span(NamedTuple):
    """What one rank did between two times."""

    start: float
    end: float
    step: int  # at the end
    steps: int  # that ended in it
    stepping: float  # seconds that those took; a rank's first step is not timed
    timed: int  # how many of them were timed
    slowest: float  # the highest mean step time in any one second of it
    computing: float  # these three are seconds, and add up to the time for which the rank ran
    peers: float
    data: float
    memory: int  # the most resident bytes


@dataclass(frozen=True)
class Event:
    time: float
    name: str
    host: str  # empty in a job on one host
    fields: dict[str, Any]


@dataclass
class Totals:
    step: int = 0
    skips: int = 0  # lost steps
    restarts: int = 0
    # Seconds by cause: start (before the first step), restart, skip, redo (committed steps that were lost),
    # failure (from the last step to an end in a verdict).
    lost: dict[str, float] = field(default_factory=dict)

    @property
    def seconds_lost(self) -> float:
        """Through faults, which the start is not."""
        return sum(seconds for cause, seconds in self.lost.items() if cause != "start")


@dataclass(frozen=True)
class History:
    id: str
    directory: Path
    arguments: list[str]
    started: float
    last_seen: float
    status: int | None  # None if it still runs, or its supervisor was killed
    hosts: dict[int, str]  # by rank; empty in a job on one host
    spans: dict[int, list[Span]]  # by rank, the oldest first; empty for a run of version 0.1
    on_device: bool  # its ranks' short waits for peers were out of sight
    events: list[Event]
    totals: Totals
    verdict: dict[str, Any] | None  # the last one, as in verdict.json
    verdict_text: str  # as it was printed


def read_history(run_dir: Path) -> History:
    with damage_reported(run_dir):
        return _history(run_dir)


@contextlib.contextmanager
def damage_reported(run_dir: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise LaunchError(f"the files in {run_dir} are damaged ({error!r})") from None


def read_hosts(run_dir: Path) -> dict[Path, dict[str, Any]]:
    """Each host's status.json, which may be empty. The host of rank 0 comes first, if it is there."""
    found = {run_dir: _object(run_dir / STATUS_FILE)}
    if run_dir.parent.name == HOSTS and (job := found[run_dir].get("job")):
        for other in sorted(set(run_dir.parent.iterdir()) - {run_dir}):
            # A host of an earlier launch may have left its directory here.
            with contextlib.suppress(OSError, ValueError):
                if (status := _object(other / STATUS_FILE)).get("job") == job:
                    found[other] = status
    return dict(sorted(found.items(), key=lambda it: it[1].get("run") != it[1].get("job")))


def _history(run_dir: Path) -> History:
    statuses = read_hosts(run_dir)
    first, status = next(iter(statuses.items()))
    record = _object(first / RECORD)
    events = []
    spans: dict[int, list[Span]] = {}
    for directory, own in statuses.items():
        for fields in _lines(directory / "events.jsonl"):
            event = Event(float(fields.pop("time")), str(fields.pop("event")), own.get("host", ""), fields)
            if directory == first or not (event.name in _JOB_EVENTS or "summary" in fields):
                events.append(event)
        for line in _lines(directory / TIMELINE_FILE):
            for rank, numbers in line["ranks"].items():
                span = Span(*map(_number, (line["start"], line["end"], *numbers)))
                spans.setdefault(int(rank), []).append(span)
    events.sort(key=lambda event: event.time)
    started = float(record.get("started", events[0].time if events else 0))
    verdict = _object(first / "verdict.json") or None
    by_generation = sorted(statuses.values(), key=lambda own: own.get("generation", 0))
    return History(
        id=str(record.get("id", "")),
        directory=run_dir,
        arguments=list(map(str, record.get("arguments", []))),
        started=started,
        last_seen=max(started, status.get("time", 0), *(event.time for event in events[-1:])),
        status=next((int(event.fields["status"]) for event in events if event.name == "ended"), None),
        hosts={it["rank"]: own["host"] for own in by_generation if own.get("host") for it in own["ranks"]},
        spans={rank: sorted(spans[rank]) for rank in sorted(spans)},
        on_device=any(rank.get("on_device") for rank in status.get("ranks", ())),
        events=events,
        totals=Totals(**status["totals"]) if status else _totals_from(events, spans),
        verdict=verdict,
        verdict_text=str(_object(first / "evidence.json").get("text", verdict["summary"]) if verdict else ""),
    )


def _totals_from(events: list[Event], spans: dict[int, list[Span]]) -> Totals:
    """For a run that kept none. A restart counts only from the failure to the next launch."""
    counts = Counter(event.name for event in events)
    lost, failed_at = 0.0, None
    for event in events:
        if event.name in ("verdict", "restarting") and failed_at is None:
            failed_at = event.time
        elif event.name in ("launched", "regrouped") and failed_at is not None:
            lost, failed_at = lost + (event.time - failed_at) * (event.name == "launched"), None
    steps = [int(event.fields.get("step") or 0) for event in events] + [
        own[-1].step for own in spans.values()
    ]
    return Totals(
        max(steps, default=0), counts["skip"], counts["restarting"], {"restart": lost} if lost else {}
    )


def _number(value: object) -> Any:
    if not isinstance(value, int | float) or not abs(value) < 2**63:
        raise ValueError(f"{value!r} is no number")
    return value


def _object(path: Path, tries: int = 3) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (json.JSONDecodeError, UnicodeDecodeError):  # as after a host's crash
        _say_once(f"{path} is damaged, and is left out")
        return {}
    except OSError as error:
        if error.errno != errno.ESTALE or tries == 1:  # on NFS, its host has just replaced it
            raise
        return _object(path, tries - 1)


_say_once = functools.cache(say)


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    """A line may be half written, or have been cut short by a full disk."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                yield dict(json.loads(line))
