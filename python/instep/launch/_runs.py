"""Makes run directories, and finds them again.

The runs folder has an entry for each id: the run's directory, or a link to one chosen by --run-dir.
"""

import contextlib
import fcntl
import json
import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from instep.launch._folders import runs_folder
from instep.launch._messages import LaunchError, UsageError, say

RECORD = "instep-run.json"
STATE = "state"  # training state that nobody has resumed; a run that has it is never pruned
_RESULTS = ("verdict.json", "evidence.json", "events.jsonl")
_VERDICT_LOGS = ("logs/rank-*-after-verdict.log", "logs/rank-*-follow-on.log")


@dataclass(frozen=True)
class Run:
    id: str
    directory: Path
    started: float


@contextlib.contextmanager
def new_run(chosen: Path | None) -> Iterator[Run]:
    """Makes a run. No other run can take its directory until the block ends."""
    with contextlib.ExitStack() as held:
        try:
            run_id = _unused_id()
            run = Run(run_id, chosen or runs_folder() / run_id, time.time())
            _make_private(run.directory, exist_ok=chosen is not None)
            record = held.enter_context((run.directory / RECORD).open("a"))
            _claim(record.fileno(), run.directory)
            _set_earlier_run_aside(run)
            record.truncate(0)
            facts = {"id": run.id, "started": run.started, "pid": os.getpid(), "arguments": sys.argv[1:]}
            print(json.dumps(facts), file=record, flush=True)
        except OSError as error:
            place = chosen or runs_folder()
            raise LaunchError(
                f"cannot keep the run in {place}: {error.strerror}; choose another place with --run-dir"
            ) from None
        if chosen:
            _link(run.id, run.directory)
        yield run


def find_run(name: str | None) -> Path:
    """The directory of the run with this id, directory or prefix of an id; by default the latest."""
    if name is None:
        if runs := _runs(""):
            return max(runs, key=lambda run: run.started).directory
        raise LaunchError(f"there is no run in {runs_folder()} yet; start one with `instep run`")
    if any(os.path.isfile(Path(name, file)) for file in (RECORD, *_RESULTS)):
        return Path(name).absolute()
    runs = _runs(name)
    if len(runs) == 1:
        return runs[0].directory
    if runs:
        ids = ", ".join(sorted(run.id for run in runs)[:8]) + (", ..." if len(runs) > 8 else "")
        raise UsageError(f"{name!r} starts the ids of {len(runs)} runs ({ids}); give more of the id")
    raise UsageError(f"{name!r} is no run id and no run directory; the ids are listed in {runs_folder()}")


def _runs(prefix: str) -> list[Run]:
    folder = runs_folder()
    names = os.listdir(folder) if folder.is_dir() else []
    found = ((name, _read(folder / name)) for name in names if name.startswith(prefix))
    # A link's directory may have been deleted since, and made again for another run.
    return [run for name, run in found if run and run.id == name]


def _read(directory: Path) -> Run | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        facts = json.loads((directory / RECORD).read_text())
        if re.fullmatch("[0-9a-f]+", facts["id"]):
            return Run(facts["id"], directory.resolve(), float(facts["started"]))
    return None


def _unused_id() -> str:
    while True:
        run_id = os.urandom(4).hex()
        with contextlib.suppress(LaunchError):  # a run with --run-dir needs no home
            if os.path.lexists(runs_folder() / run_id):
                continue
        return run_id


def _make_private(directory: Path, *, exist_ok: bool) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=exist_ok)
    facts = directory.stat()
    # A directory that is shared, or has other files in it, keeps the mode that its owner chose.
    if facts.st_uid == os.geteuid() and not facts.st_mode & stat.S_ISVTX and not os.listdir(directory):
        with contextlib.suppress(OSError):  # some file systems have no modes
            directory.chmod(0o700)


def _claim(record: int, directory: Path) -> None:
    try:
        fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise LaunchError(f"a live run is using {directory}; give this one another --run-dir") from None
    except OSError:
        pass  # some cluster file systems have no locks


def _set_earlier_run_aside(run: Run) -> None:
    """Moves old results to earlier/ID, where they do not look current and can still be explained."""
    earlier = _read(run.directory)
    results = [run.directory / name for name in _RESULTS if os.path.lexists(run.directory / name)]
    if not earlier and not results:
        return
    aside = run.directory / "earlier" / (earlier.id if earlier else f"before-{run.id}")
    aside.mkdir(mode=0o700, parents=True, exist_ok=True)
    for path in results:
        path.rename(aside / path.name)
    if earlier:
        # Only what instep named, since the user may keep logs here too.
        patterns = (*_VERDICT_LOGS, f"logs/*_{earlier.id}")
        for log in [log for pattern in patterns for log in run.directory.glob(pattern)]:
            (aside / "logs").mkdir(exist_ok=True)
            log.rename(aside / "logs" / log.name)
        # Copied, because the lock is on this file.
        (aside / RECORD).write_bytes((run.directory / RECORD).read_bytes())
        _link(earlier.id, aside)
    else:
        say(f"moved {' and '.join(path.name for path in results)} to {aside}")


def _link(run_id: str, directory: Path) -> None:
    try:
        link = runs_folder() / run_id
        link.parent.mkdir(parents=True, exist_ok=True)
        if link.is_symlink():
            link.unlink()
        link.symlink_to(directory)
    except (OSError, LaunchError) as error:
        say(f"run {run_id} will not be found by its id ({error}); use `instep explain {directory}`")
