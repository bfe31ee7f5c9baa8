"""Lets the tests of a module share one `instep watch`, in which each has a world of two ranks."""

import json
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

import harness
from verdicts import marked_lines

# What each script starts with. It also has `rank`, and `place` for init_process_group.
PRELUDE = """
import datetime, os, sys, threading, time, torch, torch.distributed as dist

def shorten_default_timeout(seconds):
    c10d = dist.distributed_c10d
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = datetime.timedelta(seconds=seconds)

def work_for(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass
"""


def program(text):
    """Gives a test its script. It may use `PRELUDE`, and what the module's `start` has defined."""
    return pytest.mark.program(text)


@dataclass(frozen=True)
class Outcome:
    script: Path
    statuses: list[int]
    output: str  # of both ranks
    verdict: Any
    notices: list[Any]

    def check_verdict(self, kind, culprits):
        assert self.verdict, self.output
        assert (self.verdict["kind"], self.verdict["culprits"]) == (kind, culprits), self
        for rank, line in marked_lines(self.script).items():
            found = self.verdict["ranks"][rank]
            assert (found["file"], found["line"]) == (str(self.script), line), self

    def check_healthy(self):
        assert (self.statuses, self.verdict) == ([0, 0], None), self


def run_worlds(folder, tests, start, *, imports="torch", at_once=6):
    """Runs the scripts of `tests`, each after the text `start`. Returns an Outcome for each test's name."""
    scripts = {}
    for test in tests:
        text = PRELUDE + textwrap.dedent(start) + textwrap.dedent(test.get_closest_marker("program").args[0])
        scripts[test.name] = harness.write_script(folder, text, f"{test.originalname}/train.py")
    here = Path(__file__).parent
    command = (sys.executable, here / "forked_worlds.py", at_once, imports, *scripts.values())
    result = harness.run_instep(folder, "watch", *command, env={"OMP_NUM_THREADS": "1"}, timeout=540)
    events = [json.loads(line) for line in (result.run_dir / "events.jsonl").read_text().splitlines()]

    def about(path, kind):
        return [
            event
            for event in events
            if event["event"] == kind and any(rank["file"] == str(path) for rank in event["ranks"])
        ]

    verdicts = {name: about(path, "verdict") for name, path in scripts.items()}
    all_verdicts = [event for event in events if event["event"] == "verdict"]
    assert sum(map(len, verdicts.values())) == len(all_verdicts), f"a verdict has no line:\n{result.stderr}"
    return {
        name: Outcome(
            path,
            json.loads(path.with_name("statuses").read_text()),
            path.with_name("output").read_text(),
            verdicts[name][0] if verdicts[name] else None,
            about(path, "notice"),
        )
        for name, path in scripts.items()
    }


def selected(request, **parameters):
    """The tests with a script that pytest will run in the module, with these parameters."""
    return [
        item
        for item in request.session.items
        if item.module is request.module
        and item.get_closest_marker("program")
        and parameters.items() <= (item.callspec.params if parameters else {}).items()
    ]
