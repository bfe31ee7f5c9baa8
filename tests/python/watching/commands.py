"""Asks for a run's status as a user in another terminal would."""

import json

import harness


def status_of(tmp_path, run, *, env=None):
    result = harness.run_instep(tmp_path, "status", run, "--json", env=env)
    assert (result.status, result.stderr) == (0, "")
    return json.loads(result.stdout)


def text_of(tmp_path, run, *, env=None):
    result = harness.run_instep(tmp_path, "status", run, env={"COLUMNS": None} | (env or {}))
    assert (result.status, result.stderr) == (0, "")
    return result.stdout


def events_of(run_dir, name):
    events = map(json.loads, (run_dir / "events.jsonl").read_text().splitlines())
    return [event for event in events if event["event"] == name]
