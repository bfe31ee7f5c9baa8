"""A cache whose entries are folders that are made once and appear whole."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from instep.launch._interrupts import uninterrupted


@contextlib.contextmanager
def locked(entry: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Lets one process at a time make `entry`. The kernel drops the lock when its holder dies."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with entry.with_name(f"{entry.name}.lock").open("a") as lock:
        # Some cluster file systems have no locks. There each launch compiles, and the first one wins.
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in entry.parent.glob(f"{entry.name}.making-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        yield


@contextlib.contextmanager
def workshop_for(entry: Path) -> Iterator[Path]:
    """A scratch folder on the entry's file system."""
    folder = entry.with_name(f"{entry.name}.making-{os.urandom(4).hex()}")
    try:
        folder.mkdir()
        yield folder
    finally:
        with uninterrupted():
            shutil.rmtree(folder, ignore_errors=True)


def publish(made: Path, entry: Path) -> None:
    files = list(made.iterdir())
    for file in files:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())  # or a power cut could leave an empty library under a good name
    try:
        made.rename(entry)
    except OSError:
        if not entry.is_dir():
            raise
        # Another launch was first, or a cleaner of old files took part of the entry.
        for file in files:
            if not (entry / file.name).exists():
                file.rename(entry / file.name)
