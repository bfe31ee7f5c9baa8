"""The tests' end of `server.py`."""

import json
import os
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing.connection import Client
from pathlib import Path

import cloudpickle
import pytest

import harness

BACKENDS = ("shared_memory", "gloo", "nccl_like")
_SECONDS = 100


@dataclass
class Outcome:
    results: list  # what each rank returned; None where it did not
    events: list[dict]

    def of(self, kind):
        return [event for event in self.events if event["event"] == kind]

    @property
    def verdict(self):
        return self.of("verdict")[0]


class Worlds:
    def __init__(self, folder: Path, backend: str):
        self.backend, self._folder = backend, folder
        tests = Path(__file__).parent.parent
        address = f"\0instep-tests-{os.getpid()}-{backend}"
        self._running = harness.start_instep(
            folder,
            *("watch", "--no-freeze", "--transport", "gloo" if backend == "gloo" else "auto"),
            *(sys.executable, "-m", "job.server", address[1:], backend if backend == "nccl_like" else "gloo"),
            env={"PYTHONPATH": tests, "OMP_NUM_THREADS": "1"},
        )
        self._running.wait_for("listening", timeout=_SECONDS)
        self._server = Client(address)
        self._events_read = 0

    def close(self):
        with self._running:
            self._server.send(None)
            self._running.wait()

    def __call__(self, size, body) -> Outcome:
        """Runs `body(rank)` on each rank. They must all return, with no verdict."""
        outcome, statuses = self._run(size, body)
        assert not any(statuses) and not outcome.of("verdict"), self._transcript()
        return outcome

    def failing(self, size, body) -> Outcome:
        """They must end in one verdict."""
        outcome, statuses = self._run(size, body)
        assert any(statuses), self._transcript()
        harness.eventually(lambda: self._read_events(outcome.events) or outcome.of("verdict"), timeout=10)
        assert len(outcome.of("verdict")) == 1, self._transcript()
        return outcome

    def _run(self, size, body):
        folder = tempfile.mkdtemp(dir=self._folder)
        self._shown = len(self._running.stderr)
        self._server.send((folder, size, cloudpickle.dumps(body), _SECONDS))
        hung, statuses = self._server.recv()
        events = []
        harness.eventually(
            lambda: self._read_events(events) or any(it.get("folder") == folder for it in events)
        )
        if hung:
            pytest.fail(f"the ranks did not end{self._transcript()}")
        paths = [Path(folder, f"result{rank}") for rank in range(size)]
        results = [cloudpickle.loads(path.read_bytes()) if path.exists() else None for path in paths]
        return Outcome(results, events), statuses

    def _read_events(self, events):
        with (self._running.run_dir / "events.jsonl").open("rb") as file:
            file.seek(self._events_read)
            whole = file.read().rpartition(b"\n")[0]
        self._events_read += len(whole) + bool(whole)
        events += map(json.loads, whole.splitlines())

    def _transcript(self):
        return f"\n{self._running.stderr[self._shown :][-8000:]}"
