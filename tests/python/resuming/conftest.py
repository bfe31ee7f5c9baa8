import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

import instep


@dataclass
class Run:
    results: list | None  # of each rank, unless the job failed
    verdict: dict | None
    directory: Path

    def events(self, kind):
        events = map(json.loads, (self.directory / "events.jsonl").read_text().splitlines())
        return [event for event in events if event["event"] == kind]


@pytest.fixture(scope="package")
def environment(tmp_path_factory, guard):
    """The same for all calls, so that they share one warm parent."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("PYTHONPATH", str(Path(__file__).parent.parent), prepend=os.pathsep)
        yield


@pytest.fixture
def launch(environment, tmp_path):
    """`launch(function, ranks, **options)` spawns, and returns a `Run`."""
    numbers = itertools.count()

    def run(function, ranks=2, run_dir=None, **options):
        run_dir = run_dir or tmp_path / f"run{next(numbers)}"
        try:
            return Run(
                instep.spawn(function, nprocs=ranks, run_dir=run_dir, no_freeze=True, **options),
                None,
                run_dir,
            )
        except instep.JobFailed as failure:
            return Run(None, failure.verdict or {}, run_dir)

    return run
