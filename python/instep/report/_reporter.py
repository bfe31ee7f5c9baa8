"""Prints the supervisor's events, and keeps them in the run directory."""

import contextlib
import functools
import json
import os
import shlex
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from instep._core import Event, EventKind, Program, Supervisor, survey_of
from instep.launch._messages import plain
from instep.launch._plan import Plan
from instep.launch._pruning import prune_old_runs
from instep.launch._runs import STATE
from instep.report._bulletin import Bulletin
from instep.report._disk import Disk, SourceLines, shorten
from instep.report._state import discard_state, note_finish, save_copies
from instep.report._trimming import MOST_BYTES, trim_events
from instep.report._watcher import Watcher
from instep.source._reader import source_line

VERDICT_FILE = "verdict.json"
EVIDENCE_FILE = "evidence.json"
EVENTS_FILE = "events.jsonl"

_ALERT_LIMIT = timedelta(seconds=30)
_REGROUPED = "all ranks have made a new group, and go on"

# Is given each event that is for a log: its name, its text and its details.
OnEvent = Callable[[str, str, dict[str, Any]], None]


@dataclass(frozen=True)
class Verdict:
    fields: dict[str, Any]  # as in verdict.json
    text: bytes
    traceback: str  # of the first culprit that raised


@dataclass(frozen=True)
class Outcome:
    status: int
    verdict: Verdict | None  # the one that the job ended in


class Reporter:
    def __init__(
        self,
        plan: Plan,
        supervisor: Supervisor,
        bulletin: Bulletin,
        on_launch: Callable[[list[int]], None],
        on_event: OnEvent,
    ) -> None:
        self._plan = plan
        self._supervisor = supervisor
        self._bulletin = bulletin
        self._on_launch = on_launch
        self._on_event = on_event
        # Not a method, since a cycle would keep the supervisor's threads and descriptors after its job.
        self._say = functools.partial(_say, supervisor)
        self._disk = Disk(plan.run_dir, self._say)
        self._lines = SourceLines(plan.source)
        self._watcher = Watcher(plan.run_id, self._disk)
        self._logged_bytes = 0  # since the size of the events' file was last looked at
        self._verdict: Verdict | None = None
        self._state_folders: set[Path] = set()
        self._launch = ""  # of a job on several hosts that keeps state in the run directory
        self._alerts_due: list[Program] = []

    def follow(self) -> Outcome:
        """Returns once the job has ended, and its files are written."""
        self._log("started", run=self._plan.run_id, mode=self._plan.mode, processes=len(self._plan.commands))
        self._disk.submit(prune_old_runs)
        while True:
            event = self._supervisor.next_event()
            if event.dropped_before:
                self._log("dropped", events=event.dropped_before)
            if event.kind == EventKind.ended:
                return self._conclude(event)
            try:
                self._report(event)
            except Exception as error:  # a fault in a report is no reason to stop the job
                self._say(f"cannot report a {event.kind.name}: {error!r}")

    def _conclude(self, ended: Event) -> Outcome:
        verdict = self._verdict if ended.text == "verdict" else None
        # Under `watch` the command has printed its own account of the failure since.
        if self._plan.mode == "watch" and verdict:
            self._supervisor.say(b"\n" + verdict.text)
        self._supervisor.settle_output()
        if dropped := self._supervisor.dropped_bytes():
            self._log("dropped", output_bytes=dropped)
        copies = self._supervisor.take_copies()
        if ended.number == 0:
            if self._launch:
                self._disk.submit(functools.partial(note_finish, self._launch, self._plan.shared_dir))
            discard_state(copies, self._state_folders, self._plan.shared_dir, self._disk)
        else:
            # A verdict has said so already, and stays the last word.
            save_copies(copies, self._disk, (lambda _: None) if verdict else self._tell_saved)
        self._watcher.end(ended.number)
        self._log("ended", status=ended.number)
        self._disk.close()
        self._alert()  # if the disk is stuck, the user needs it all the more
        return Outcome(ended.number, verdict)

    def _tell_saved(self, path: str) -> None:
        in_run = Path(path).is_relative_to(self._plan.shared_dir.absolute() / STATE)
        flag = f" with --run-dir {shlex.quote(str(self._plan.shared_dir))}" if in_run else ""
        print(f"instep: saved {plain(path)}. To go on from it, run again{plain(flag)}.", file=sys.stderr)

    def _report(self, event: Event) -> None:
        match event.kind:
            case EventKind.verdict:
                self._report_verdict(event)
            case EventKind.notice | EventKind.warning:
                self._supervisor.say(text := event.format(self._lookup_for(event), b""))
                about = {key: event.about[key] for key in ("summary", "hint", "ranks")}
                self._announce(event.kind.name, os.fsdecode(text), **about)
            case EventKind.message:
                self._say(event.text)
                self._announce("message", event.text, text=event.text)
            case EventKind.regrouped:
                self._say(_REGROUPED)
                self._announce("regrouped", _REGROUPED)
                self._watcher.verdict = None
            case EventKind.echo:
                self._disk.append(f"logs/rank-{event.number}-follow-on.log", event.text)
            case EventKind.survey:
                self._watcher.add(survey_of(event))
            case EventKind.note if event.name == "step_lost":
                self._watcher.tally.note_skip(json.loads(event.fields)["seconds"])
            case EventKind.note if event.name == "job_ended":
                self._sum_up(event)
            case EventKind.note if event.name == "state_folder":
                fields = json.loads(event.fields)
                self._state_folders.add(Path(fields["path"]))
                self._launch = fields["launch"]
            case EventKind.note:
                if event.text:
                    self._say(event.text)
                fields = json.loads(event.fields or "{}")
                if event.name in ("checkpoint", "resumed") and fields["path"]:
                    self._state_folders.add(Path(fields["path"]).parent)
                if event.name == "steps_lost":
                    self._watcher.tally.note_lost_commits(fields["steps"])
                self._log(event.name, text=event.text, **fields)
                # A note from Python has fields, and is in its rank's log already.
                (self._on_event if event.fields else self._post)(event.name, event.text, fields)
            case EventKind.hosts_note:
                fields = {"text": event.text} | json.loads(event.fields or "{}")
                self._log(event.name, **fields)
                if event.text:
                    self._say(event.text)
                    self._post(event.name, event.text, fields)
            case EventKind.rank_ended:
                self._log("rank_ended", rank=event.number, how=event.text)
            case EventKind.restarting:
                self._say(words := f"starting again: {event.text}")
                # A rank that was killed has no verdict in its log.
                words += f" ({self._watcher.verdict})" if self._watcher.verdict else ""
                self._announce("restarting", words, attempt=event.number, reason=event.text)
                self._watcher.tally.note_restart(time.time())
                self._watcher.verdict = None
                self._disk.submit(functools.partial(self._plan.prepare_attempt, event.number))
            case EventKind.launched:
                pids = [rank["pid"] for rank in event.details]
                self._log("launched", attempt=event.number, how=event.text, pids=pids)
                self._on_launch(pids)

    def _sum_up(self, event: Event) -> None:
        losses, numbers = self._watcher.tally.sum_up(time.time())
        text = f"{event.text}: {losses}"
        if self._watcher.verdict is None:  # which stays the last word
            self._say(text)
        self._announce(event.name, text, text=text, **json.loads(event.fields), **numbers)

    def _report_verdict(self, event: Event) -> None:
        lookup, about, details = self._lookup_for(event), event.about, event.details
        footer = f"Stacks and logs: instep explain {self._plan.run_id}"
        culprits = (rank["traceback"] for rank in details if rank["rank"] in about["culprits"])
        fields = {"format": 1} | about
        self._verdict = Verdict(
            fields, event.format(lookup, footer.encode()), next(filter(None, culprits), "")
        )
        self._supervisor.say(self._verdict.text)
        text = os.fsdecode(event.format(lookup, b""))
        self._disk.replace(EVIDENCE_FILE, lambda: self._evidence(text, details))
        self._disk.replace(VERDICT_FILE, lambda: json.dumps(fields, indent=2) + "\n")
        self._announce("verdict", os.fsdecode(self._verdict.text), **about)
        self._watcher.note_verdict(about["summary"], {rank["pid"] for rank in details})
        if command := self._plan.policy.on_verdict:
            path = shlex.quote(str(self._plan.run_dir / VERDICT_FILE))
            argv = [b"/bin/sh", b"-c", os.fsencode(f"{command} {path}")]
            environment = [b"=".join(entry) for entry in os.environb.items() if entry[0] != b"INSTEP_RUN_DIR"]
            environment.append(f"INSTEP_RUN_ID={self._plan.run_id}".encode())
            self._alerts_due.append(Program(argv, environment, -1))
            self._disk.submit(self._alert)

    def _alert(self) -> None:
        if self._alerts_due:
            self._supervisor.alert(self._alerts_due.pop(0), _ALERT_LIMIT)

    def _evidence(self, text: str, details: list[dict[str, Any]]) -> str:
        line_at = functools.cache(functools.partial(source_line, self._plan.source))
        for rank in details:
            for thread in rank["threads"] + rank["children"]:
                for frame in thread["frames"]:
                    frame["text"] = line_at(frame["file"], frame["line"])
        return json.dumps({"format": 1, "text": text, "ranks": details}) + "\n"

    def _lookup_for(self, event: Event) -> Callable[[str, int], tuple[bytes, bytes]]:
        lines = self._lines.read(
            {(rank["file"], rank["line"]) for rank in event.about["ranks"] if rank["file"]}
        )
        return lambda file, line: (
            os.fsencode(shorten(file)),
            lines.get((file, line), "").encode(errors="replace"),
        )

    def _announce(self, event: str, printed: str, /, **fields: Any) -> None:
        """For an event of the supervisor's own, which no rank knows of."""
        self._log(event, **fields)
        self._post(event, printed.removeprefix("instep: ").rstrip(), fields)

    def _post(self, event: str, text: str, fields: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # `ulimit -f` holds for memory too
            self._bulletin.post(event, text, fields)
        self._on_event(event, text, fields)

    def _log(self, event: str, /, **fields: Any) -> None:
        line = json.dumps({"time": time.time(), "event": event} | fields) + "\n"
        self._disk.append(EVENTS_FILE, line)
        self._logged_bytes += len(line)
        if self._logged_bytes > MOST_BYTES // 8:
            self._logged_bytes = 0
            self._disk.submit(functools.partial(trim_events, self._plan.run_dir / EVENTS_FILE))


def _say(supervisor: Supervisor, text: str) -> None:
    supervisor.say(os.fsencode(f"instep: {plain(text)}\n"))
