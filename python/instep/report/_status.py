"""What a run's ranks are doing, from the files that its hosts write."""

import statistics
import time
from pathlib import Path
from typing import Any

from instep.report._history import damage_reported, read_history, read_hosts

STALE_AFTER = 10  # seconds; the files are written every second
LONG_WAIT = 1
# The others lose at least this share of their time to a rank that is named.
_LEAST_LOST_SHARE = 0.15


def read_status(run_dir: Path) -> dict[str, Any]:
    """As `instep status --json` prints it."""
    with damage_reported(run_dir):
        hosts = list(read_hosts(run_dir).values())
        return _merged(hosts, time.time()) if hosts[0] else _without_surveys(run_dir)


def _merged(hosts: list[dict[str, Any]], now: float) -> dict[str, Any]:
    first = hosts[0]
    generation = max(host.get("generation", 0) for host in hosts)
    present = [host for host in hosts if host.get("generation", 0) == generation]
    going = [host for host in present if host["status"] is None]
    age = max(now - max(host["time"] for host in going or present), 0)
    # A host that has left the job has a status too, but the job goes on without it.
    status = first["status"] if going or first["status"] is not None else present[0]["status"]
    state = "ended" if status is not None else "stale" if age > STALE_AFTER else "running"
    ranks = []
    for host in present:
        stale = host["status"] is None and now - host["time"] > STALE_AFTER
        ranks += [rank | {"host": host.get("host") or None, "stale": stale} for rank in host["ranks"]]
    ranks.sort(key=lambda rank: rank["rank"])
    return {
        "format": 1,
        "run": first["run"],
        "state": state,
        "status": status,
        "verdict": first["verdict"],
        "age": round(age, 3),
        "seconds": round(max(host["time"] for host in hosts) - first["started"], 3),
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
