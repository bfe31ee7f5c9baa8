"""Reads a run's events."""

import json


def events_of(run_dir, kind):
    lines = (run_dir / "events.jsonl").read_text().split("\n")[:-1]
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def starts_of(run_dir):
    return [event["how"] for event in events_of(run_dir, "launched")]
