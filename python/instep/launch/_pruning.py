"""Deletes the oldest run directories."""

import contextlib
import fcntl
import os
import re
import shutil
from pathlib import Path

from instep.launch._folders import runs_folder
from instep.launch._messages import LaunchError
from instep.launch._runs import RECORD, STATE

_KEPT = 500
_MOST_AT_ONCE = 20
_NAME = re.compile(r"(slurm-\d+-)?[0-9a-f]{8}")


def prune_old_runs(kept: int = _KEPT) -> None:
    """Spares live runs, runs that hold state, and every directory that the user chose."""
    try:
        entries = [entry for entry in os.scandir(runs_folder()) if _NAME.fullmatch(entry.name)]
    except (OSError, LaunchError):
        return
    if len(entries) <= kept:
        return
    entries.sort(key=_age_order)
    pruned = 0
    for entry in entries[: len(entries) - kept]:
        with contextlib.suppress(OSError):
            pruned += _prune(Path(entry))
        if pruned == _MOST_AT_ONCE:
            break


def _age_order(entry: os.DirEntry[str]) -> float:
    try:
        return entry.stat(follow_symlinks=False).st_mtime
    except OSError:
        return 0


def _prune(run: Path) -> bool:
    if run.is_symlink() and not run.exists():
        run.unlink()
        return True
    with (run / RECORD).open("r+") as record:
        fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails for a live run, or where that is unknown
        if os.path.lexists(run / STATE):
            return False
        if run.is_symlink():
            run.unlink()
        else:
            shutil.rmtree(run)
    return True
