"""Makes run directories, and finds them again.

The runs folder has an entry for each id: the run's directory, or a link to one chosen by --run-dir.
Hosts that are given one directory each have their own in it, under hosts/, and share its state/.
"""

import contextlib
import fcntl
import itertools
import json
import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from instep.launch._folders import runs_folder
from instep.launch._messages import LaunchError, UsageError, say

RECORD = "instep-run.json"
STATE = "state"  # training state that nobody has resumed; a run that has it is never pruned
HOSTS = "hosts"
_RESULTS = ("verdict.json", "evidence.json", "events.jsonl", "status.json", "timeline.jsonl")
_VERDICT_LOGS = ("logs/*rank-*-after-verdict.log", "logs/rank-*-follow-on.log")


@dataclass(frozen=True)
class Run:
    id: str
    directory: Path
    started: float
    enclosing: Path | None = None  # the directory that the hosts were given

    @property
    def shared(self) -> Path:
        return self.enclosing or self.directory


@contextlib.contextmanager
def new_run(chosen: Path | None, host: str | None = None) -> Iterator[Run]:
    """Makes a run. No other run can take its directory until the block ends.

    `host` is this host's name, if the job has others.
    """
    with contextlib.ExitStack() as held:
        try:
            run_id = _unused_id()
            directory = chosen or runs_folder() / run_id
            _make_private(directory, exist_ok=chosen is not None)
            record: IO[str] = held.enter_context((directory / RECORD).open("a+"))
            if not _claim(record, fcntl.LOCK_SH if chosen and host else fcntl.LOCK_EX):
                raise LaunchError(f"a live run is using {directory}; give this one another --run-dir")
            if chosen and host:
                directory, record = _claim_host_directory(chosen, host, held)
            run = Run(run_id, directory, time.time(), chosen if host else None)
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
            latest = max(runs, key=lambda run: run.started).directory
            return _latest_in(latest.parent.parent) if latest.parent.name == HOSTS else latest
        raise LaunchError(f"there is no run in {runs_folder()} yet; start one with `instep run`")
    if any(os.path.isfile(Path(name, file)) for file in (RECORD, *_RESULTS)):
        return _latest_in(Path(name).absolute())
    runs = _runs(name)
    if len(runs) == 1:
        return runs[0].directory
    if runs:
        ids = ", ".join(sorted(run.id for run in runs)[:8]) + (", ..." if len(runs) > 8 else "")
        raise UsageError(f"{name!r} starts the ids of {len(runs)} runs ({ids}); give more of the id")
    raise UsageError(f"{name!r} is no run id and no run directory; the ids are listed in {runs_folder()}")


def _latest_in(directory: Path) -> Path:
    """Among hosts, that of the one that wrote last, since one that was lost has no verdict."""

    def last_active(run: Run) -> float:
        with contextlib.suppress(OSError):
            return max(run.started, (run.directory / "events.jsonl").stat().st_mtime)
        return run.started

    runs = filter(None, map(_read, [directory, *directory.glob(f"{HOSTS}/*")]))
    latest = max(runs, key=last_active, default=None)
    return latest.directory if latest and latest.directory != directory.resolve() else directory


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


def _claim(record: IO[str], how: int) -> bool:
    try:
        fcntl.flock(record, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # some cluster file systems have no locks
    return True


def _claim_host_directory(shared: Path, host: str, held: contextlib.ExitStack) -> tuple[Path, IO[str]]:
    """Several hosts on one machine may have one name."""
    numbers = itertools.count(2)
    directory = shared / HOSTS / host
    while True:
        _make_private(directory, exist_ok=True)
        record = held.enter_context((directory / RECORD).open("a+"))
        if _claim(record, fcntl.LOCK_EX):
            return directory, record
        directory = shared / HOSTS / f"{host}+{next(numbers)}"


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
