"""Keeps the saved source of old runs from filling the disk."""

import contextlib
import fcntl
import shutil
from pathlib import Path

from instep.launch._folders import runs_folder
from instep.launch._messages import LaunchError
from instep.launch._runs import RECORD, STATE

BUDGET = 2**30
# Runs of this size are pruned whole before they pass the budget.
_SMALL = BUDGET // 512


def prune_older_than(archive: Path) -> None:
    """Spares live runs, runs that hold state, and every directory that the user chose."""
    try:
        run = archive.parent.parent
        if archive.stat().st_size <= _SMALL or not run.parent.samefile(runs_folder()):
            return
        runs = [other for other in run.parent.iterdir() if not other.is_symlink()]
    except (OSError, LaunchError):
        return
    saved = []
    for other in runs:
        with contextlib.suppress(OSError):
            saved.append(((other / archive.relative_to(run)).stat(), other))
    sizes = {}  # by inode, since runs may share an archive
    for facts, other in sorted(saved, key=lambda item: item[0].st_mtime, reverse=True):
        sizes[facts.st_ino] = facts.st_size
        if sum(sizes.values()) > BUDGET and other != run and not (other / STATE).exists():
            with contextlib.suppress(OSError), (other / RECORD).open("r+") as record:
                fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails for a live run
                shutil.rmtree(other / archive.parent.name)
