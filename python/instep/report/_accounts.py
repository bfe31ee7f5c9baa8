"""What the page and the trace both say of a run's events."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from instep.launch._messages import plain
from instep.report._history import Event, History

_LONGEST_TEXT = 2000


class Moment(NamedTuple):
    time: float
    kind: str  # verdict, restart, warning, skip, checkpoint or note
    text: str


_KINDS = {
    "verdict": "verdict",
    "restarting": "restart",
    "warning": "warning",
    "notice": "warning",
    "steps_lost": "warning",
    "skip": "skip",
    "checkpoint": "checkpoint",
}


def command_of(history: History) -> str:
    return plain(shlex.join(["instep", *history.arguments]))


def end_of(history: History) -> float:
    return max([history.last_seen, *(span.end for spans in history.spans.values() for span in spans[-1:])])


def moments_of(history: History) -> Iterator[Moment]:
    for event in history.events:
        if text := _text_of(event):
            cut = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
            yield Moment(event.time, _KINDS.get(event.name, "note"), plain(cut))


def _text_of(event: Event) -> str:
    fields = event.fields
    match event.name:
        case "restarting":
            return f"starting again: {fields.get('reason', '')}"
        case "checkpoint":
            return f"checkpoint at step {fields.get('step')}"
        case "regrouped":
            return "all ranks have made a new group, and go on"
        case "ended":
            return f"ended with status {fields.get('status')}"
    text = str(fields.get("summary") or fields.get("text") or "").removeprefix("warning: ")
    if "summary" in fields:
        # The culprit's line, or else the first that is known.
        ranks = sorted(fields.get("ranks", []), key=lambda it: it["rank"] not in fields.get("culprits", []))
        text += next((f" ({it['file']}:{it['line']})" for it in ranks if it["file"]), "")
    return text
