"""What a run's ranks are doing, from the files that its hosts write."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from instep.report._history import damage_reported, read_history, read_hosts

STALE_AFTER = 10  # seconds; the files are written every second
LONG_WAIT = 1
_TIME_TO_CHANGE = 2
# The others lose at least this share of their time to a rank that is named.
_LEAST_LOST_SHARE = 0.15


def read_status(run_dir: Path) -> dict[str, Any]:
    """As `instep status --json` prints it."""
    return next(follow_status(run_dir))


def follow_status(run_dir: Path) -> Iterator[dict[str, Any]]:
    """Each is read anew. A host's clock may differ from ours, so a file that is seen to change is fresh."""
    written: dict[Path, tuple[float, float]] = {}  # each file's own time, and that moment on our clock
    patient_until = time.monotonic() + _TIME_TO_CHANGE
    while True:
        with damage_reported(run_dir):
            hosts, now = read_hosts(run_dir), time.monotonic()
            if next(iter(hosts.values())):
                for path, host in hosts.items():
                    stamp, at = written.get(path) or (host["time"], now - max(time.time() - host["time"], 0))
                    written[path] = host["time"], at if host["time"] == stamp else now
                    host["age"] = now - written[path][1]
                status = _merged(list(hosts.values()))
            else:
                status = _without_surveys(run_dir)
        seems_silent = status["state"] == "stale" or any(rank["stale"] for rank in status["ranks"])
        if seems_silent and status["state"] != "ended" and now < patient_until:
            time.sleep(_TIME_TO_CHANGE / 10)
        else:
            yield status


def _merged(hosts: list[dict[str, Any]]) -> dict[str, Any]:
    first = hosts[0]
    generation = max(host.get("generation", 0) for host in hosts)
    present = [host for host in hosts if host.get("generation", 0) == generation]
    going = [host for host in present if host["status"] is None]
    age = min(host["age"] for host in going or present)
    # A host that has left the job has a status too, but the job goes on without it.
    status = first["status"] if going or first["status"] is not None else present[0]["status"]
    state = "ended" if status is not None else "stale" if age > STALE_AFTER else "running"
    ranks = []
    for host in present:
        stale = host["status"] is None and host["age"] > STALE_AFTER
        ranks += [rank | {"host": host.get("host") or None, "stale": stale} for rank in host["ranks"]]
    ranks.sort(key=lambda rank: rank["rank"])
    return {
        "format": 1,
        "run": first["run"],
        "state": state,
        "status": status,
        "verdict": first["verdict"],
        "age": round(age, 3),
        "seconds": round(first["time"] - first["started"], 3),
        "world_size": max(host.get("world_size", 0) for host in present),
        "totals": first["totals"],
        "waited_for": _waited_for(ranks) if state == "running" else None,
        "ranks": ranks,
    }


def _waited_for(ranks: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Those that hold up a long wait now; or else those that the others have lately waited for."""
    seen = [rank for rank in ranks if not rank["stale"]]
    if long := [rank for rank in seen if rank["state"] == "peers" and rank["waited"] >= LONG_WAIT]:
        waiting = {rank["rank"] for rank in seen if rank["state"] == "peers"}
        # Across hosts it is unknown whom a call lacks.
        lacking = {peer for rank in long for peer in rank["awaits"]} or {rank["rank"] for rank in ranks}
        seconds = max(rank["waited"] for rank in long)
        return {"ranks": sorted(lacking - waiting), "seconds": seconds, "share": None}
    shares = {rank["rank"]: rank["shares"]["peers"] for rank in seen if rank["steps_per_second"]}
    usual = statistics.median_high(shares.values()) if shares else 0
    if slow := [rank for rank, share in shares.items() if usual - share >= _LEAST_LOST_SHARE]:
        return {"ranks": slow, "seconds": None, "share": usual}
    return None


def _without_surveys(run_dir: Path) -> dict[str, Any]:
    """For a run whose supervisor has yet to start, or one of version 0.1."""
    history = read_history(run_dir)
    age = max(time.time() - history.last_seen, 0)
    return {
        "format": 1,
        "run": history.id,
        "state": "unknown" if history.status is None else "ended",
        "status": history.status,
        "verdict": history.verdict["summary"] if history.verdict and history.status else None,
        "age": round(age, 3),
        "seconds": round(history.last_seen - history.started, 3),
        "world_size": 0,
        "totals": vars(history.totals),
        "waited_for": None,
        "ranks": [],
    }
