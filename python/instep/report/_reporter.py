"""Prints the supervisor's events, and keeps them in the run directory."""

import json
import os
import shlex
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from instep._core import Event, EventKind, Program, Supervisor
from instep.launch._plan import Plan
from instep.source._reader import source_line

VERDICT_FILE = "verdict.json"
EVIDENCE_FILE = "evidence.json"
EVENTS_FILE = "events.jsonl"

_ALERT_LIMIT = timedelta(seconds=30)


class Reporter:
    def __init__(self, plan: Plan, supervisor: Supervisor) -> None:
        self._plan = plan
        self._supervisor = supervisor
        self._verdict_text = b""
        self._disk_failed = False

    def follow(self) -> int:
        """Returns the exit status, once the job has ended."""
        self._log("started", run=self._plan.run_id, mode=self._plan.mode, processes=len(self._plan.commands))
        while (event := self._supervisor.next_event()).kind != EventKind.ended:
            if event.dropped_before:
                self._log("dropped", events=event.dropped_before)
            try:
                self._report(event)
            except Exception as error:  # a fault in a report is no reason to stop the job
                self._say(f"cannot report a {event.kind.name}: {error!r}")
        # Under `watch` the command has printed its own account of the failure since.
        if self._plan.mode == "watch" and event.text == "verdict":
            self._supervisor.say(b"\n" + self._verdict_text)
        self._log("ended", status=event.number)
        return event.number

    def _report(self, event: Event) -> None:
        match event.kind:
            case EventKind.verdict:
                self._report_verdict(event)
            case EventKind.notice | EventKind.warning:
                self._supervisor.say(event.format(self._source_line, b""))
                about = event.about
                self._log(event.kind.name, summary=about["summary"], hint=about["hint"], ranks=about["ranks"])
            case EventKind.message:
                self._say(event.text)
                self._log("message", text=event.text)
            case EventKind.regrouped:
                self._say("all ranks have made a new group, and go on")
                self._log("regrouped")
            case EventKind.echo:
                self._write(Path("logs", f"rank-{event.number}-follow-on.log"), event.text, append=True)
            case EventKind.rank_ended:
                self._log("rank_ended", rank=event.number, how=event.text)

    def _report_verdict(self, event: Event) -> None:
        footer = f"Stacks and logs: instep explain {self._plan.run_id}"
        self._verdict_text = event.format(self._source_line, footer.encode())
        self._supervisor.say(self._verdict_text)
        verdict = {"format": 1} | event.about
        for rank in (details := event.details):
            for thread in rank["threads"] + rank["children"]:
                for frame in thread["frames"]:
                    frame["text"] = source_line(self._plan.source, frame["file"], frame["line"])
        evidence = {"format": 1, "text": os.fsdecode(event.format(self._source_line, b"")), "ranks": details}
        self._write(Path(EVIDENCE_FILE), json.dumps(evidence) + "\n")
        self._write(Path(VERDICT_FILE), json.dumps(verdict, indent=2) + "\n")
        self._log("verdict", **event.about)
        if command := self._plan.policy.on_verdict:
            path = shlex.quote(str(self._plan.run_dir.absolute() / VERDICT_FILE))
            argv = [b"/bin/sh", b"-c", os.fsencode(f"{command} {path}")]
            environment = [b"=".join(entry) for entry in os.environb.items() if entry[0] != b"INSTEP_RUN_DIR"]
            environment.append(f"INSTEP_RUN_ID={self._plan.run_id}".encode())
            self._supervisor.alert(Program(argv, environment, -1), _ALERT_LIMIT)

    def _source_line(self, file: str, line: int) -> tuple[bytes, bytes]:
        """The file's name, shortened if it is below the working directory, and the line."""
        try:
            shown = str(Path(file).relative_to(Path.cwd()))
        except (ValueError, OSError):
            shown = file
        return os.fsencode(shown), source_line(self._plan.source, file, line).encode(errors="replace")

    def _say(self, text: str) -> None:
        self._supervisor.say(os.fsencode(f"instep: {text}\n"))

    def _log(self, event: str, /, **fields: Any) -> None:
        line = json.dumps({"time": time.time(), "event": event} | fields)
        self._write(Path(EVENTS_FILE), line + "\n", append=True)

    def _write(self, name: Path, text: str, *, append: bool = False) -> None:
        """A full disk is no reason to stop training. A file that is replaced is never seen in part."""
        path = self._plan.run_dir / name
        target = path if append else path.with_name(path.name + ".part")
        try:
            path.parent.mkdir(exist_ok=True)
            with target.open("a" if append else "w", encoding="utf-8", errors="surrogateescape") as file:
                file.write(text)
            if not append:
                target.replace(path)
        except OSError as error:
            if not self._disk_failed:
                self._say(f"cannot write {path}: {error.strerror}")
            self._disk_failed = True
