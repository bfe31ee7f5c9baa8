"""Shows a run's verdict with its tracebacks, its stacks and where its logs are."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from instep._core import printable
from instep.launch._messages import LaunchError
from instep.report._reporter import EVENTS_FILE, EVIDENCE_FILE, VERDICT_FILE


def explain(run_dir: Path) -> int:
    try:
        text = "\n".join(_account(run_dir))
    except (ValueError, LookupError, TypeError) as error:
        raise LaunchError(f"the files in {run_dir} are damaged ({error!r})") from None
    for line in text.split("\n"):
        print(printable(os.fsencode(line)).encode(errors="replace").decode())
    return 0


def _account(run_dir: Path) -> Iterator[str]:
    if not (run_dir / VERDICT_FILE).exists():
        yield f"This run has no verdict. {_state_of(run_dir)}"
    elif not (run_dir / EVIDENCE_FILE).exists():
        yield "instep: " + json.loads((run_dir / VERDICT_FILE).read_bytes())["summary"]
    else:
        evidence = json.loads((run_dir / EVIDENCE_FILE).read_bytes())
        yield evidence["text"]
        for rank in evidence["ranks"]:
            yield from _rank_account(rank)
    if (run_dir / VERDICT_FILE).exists() and _last_event(run_dir).get("status") == 0:
        yield "The job went on after this verdict, and ended with status 0."
    yield f"Run directory: {run_dir}"
    for log in sorted(run_dir.glob("logs/**/*.log")):
        yield f"  {log.relative_to(run_dir)}"


def _rank_account(rank: dict[str, Any]) -> Iterator[str]:
    host = f" on {rank['host']}" if rank.get("host") else ""
    name = f"rank {rank['rank']}{host} (pid {rank['pid']})"
    if rank["traceback"]:
        yield f"{name} raised:\n{rank['traceback']}"
    for kind, threads in (("thread", rank["threads"]), ("child process", rank["children"])):
        for thread in filter(lambda thread: thread["frames"], threads):
            which = "main thread" if thread["id"] == rank["pid"] else f"{kind} {thread['id']}"
            yield f"{name}, {which}, most recent call last:"
            for frame in reversed(thread["frames"]):
                yield f'  File "{frame["file"]}", line {frame["line"]}, in {frame["function"]}'
                if frame["text"]:
                    yield f"    {frame['text']}"
            yield ""


def _last_event(run_dir: Path) -> dict[str, Any]:
    path = run_dir / EVENTS_FILE
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # the last may be half written
    return dict(json.loads(lines[-1])) if lines else {}


def _state_of(run_dir: Path) -> str:
    last = _last_event(run_dir)
    if last.get("event") == "ended":
        return f"It ended with status {last['status']}."
    return "It is still running, or its supervisor was killed."
