"""What freezing the source adds to a launch."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from commands import output_of
from report import Ceiling

TITLE = "Frozen source: time added to `instep run`, against `--no-freeze`"
_MODULE = "def double(value):\n    return 2 * value  # a line of usual length\n\n\n" * 150  # 10 kB
_PAIRS = 5


def _fill(folder: Path, subfolders: int, files: int, suffix: str, text: str) -> None:
    for outer in range(subfolders):
        subfolder = folder / f"part{outer}"
        subfolder.mkdir(parents=True)
        for inner in range(files):
            (subfolder / f"file{inner}{suffix}").write_text(text)


def _seconds_to_run(script: Path, state: Path, *flags: str) -> float:
    started = time.perf_counter()
    output_of([sys.executable, "-m", "instep", "run", *flags, script], {"XDG_STATE_HOME": str(state)})
    return time.perf_counter() - started


def _added_by_freezing(what: str, project: Path, launches: int, target: float) -> Ceiling:
    script, state = project / "train.py", project.parent / "state"
    script.touch()
    _seconds_to_run(script, state)  # the guard may have to be compiled
    row = Ceiling(what, "ms", [], target)
    for _ in range(launches):
        pairs = [
            (_seconds_to_run(script, state), _seconds_to_run(script, state, "--no-freeze"))
            for _ in range(_PAIRS)
        ]
        row.ours.append(1000 * statistics.median(frozen - live for frozen, live in pairs))
    return row


def measure(launches: int) -> list[Ceiling]:
    with tempfile.TemporaryDirectory() as scratch:
        code, data = Path(scratch, "code"), Path(scratch, "data")
        _fill(code, 100, 20, ".py", _MODULE)
        _fill(data / "images", 200, 500, ".jpg", "")
        _fill(data / "venv/lib", 100, 20, ".py", "")
        (data / "venv/pyvenv.cfg").touch()
        return [
            _added_by_freezing("2,000 files of 10 kB", code, launches, 300),
            _added_by_freezing("100,000 images and an environment beside the script", data, launches, 100),
        ]
