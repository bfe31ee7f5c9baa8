"""The frozen source that this process runs on."""

import os
from collections.abc import Callable, Mapping
from typing import TypeVar

from instep._core import Snapshot
from instep.launch._messages import say
from instep.source import VARIABLE
from instep.source._libraries import is_library

T = TypeVar("T")

snapshot: Snapshot | None = None


def open_snapshot(variable: str) -> Snapshot:
    launched, _, folder = variable.partition(":")
    return Snapshot(folder, int(launched))


def use(variables: Mapping[str, str]) -> None:
    global snapshot
    snapshot = None
    if variable := variables.get(VARIABLE):
        try:
            snapshot = open_snapshot(variable)
        except OSError as error:
            _give_up(error)
        else:
            snapshot.watch_writes()


def ask(question: Callable[[Snapshot, str], T], path: object) -> T | None:
    """None where only the live file can count."""
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if snapshot is None or not isinstance(name, str) or is_library(name):
        return None
    try:
        return question(snapshot, name)
    except OSError as error:
        _give_up(error)
        return None


def _give_up(error: OSError) -> None:
    """A deleted run directory is no reason to stop training."""
    global snapshot
    snapshot = None
    say(f"cannot read the frozen source ({error.strerror}), so process {os.getpid()} imports the live files")
