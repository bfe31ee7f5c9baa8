"""How soon ranks train: at a first launch, after a kill, and at a later call of `instep.spawn`."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from commands import output_of
from report import Speedup

TITLE = "Starting DDP ranks"
_SCRIPT = Path(__file__).with_name("starting_ranks.py")
_INSTEP = ["-m", "instep", "run"]
_TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


def _figure(launcher: list[str], name: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        output_of(
            [sys.executable, *launcher, _SCRIPT, results, name],
            {"XDG_STATE_HOME": folder, "OMP_NUM_THREADS": "1"},
        )
        return json.loads(results.read_text())


def _first_step(launcher: list[str], ranks: int) -> float:
    began = time.time()
    return _figure([*launcher, "--nproc-per-node", str(ranks)], "launch") - began


def _restart() -> float:
    return _figure([*_INSTEP, "--nproc-per-node", "2", "--max-restarts", "1"], "restart")


def measure(launches: int) -> list[Speedup]:
    contests: list[tuple[Speedup, Callable[[], float], Callable[[], float]]] = [
        (
            Speedup("a later call that spawns two ranks for one step", "mp.spawn", [], [], 10),
            lambda: _figure([], "mp.spawn"),
            lambda: _figure([], "instep.spawn"),
        ),
        (
            Speedup("from a kill to the first step after the restart, two ranks", "a cold start", [], [], 7),
            lambda: _first_step(_INSTEP, 2),
            _restart,
        ),
        (
            Speedup("from the command to the first step, four ranks", "torchrun", [], [], 1),
            lambda: _first_step(_TORCHRUN, 4),
            lambda: _first_step(_INSTEP, 4),
        ),
    ]
    output_of([sys.executable, "-m", "instep", "build"])
    for launch in range(launches):
        print(f"starting: launch {launch + 1} of {launches}", file=sys.stderr, flush=True)
        for row, theirs, ours in contests:
            for samples, contender in [(row.theirs, theirs), (row.ours, ours)][:: -1 if launch % 2 else 1]:
                samples.append(contender())
    return [row for row, _, _ in contests]
