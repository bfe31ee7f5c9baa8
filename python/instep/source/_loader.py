"""Gives the frozen text to whatever reads a file in order to run it: importlib, runpy, pdb and profilers."""

import _io
import io
import linecache
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from typing import IO, Any

from instep._core import Snapshot
from instep.launch._messages import say
from instep.source._current import ask

_stock_open_code = _io.open_code
_stock_path_stats = SourceFileLoader.path_stats


def hook() -> None:
    _io.open_code = io.open_code = _open_code
    SourceFileLoader.path_stats = _path_stats  # type: ignore[method-assign, assignment]


def note_load(path: str) -> bool:
    """Returns whether the file, which is about to be run, is frozen."""
    frozen = ask(Snapshot.note_load, path)
    if frozen is False:
        linecache.cache.pop(path, None)  # it was frozen until the program rewrote it, perhaps
    if frozen and ask(Snapshot.claim_notice_of_edit, path) is True:
        say(f"{path!r} has been edited; this run keeps the text that it had at launch")
    return bool(frozen)


def _open_code(path: str) -> IO[bytes]:
    text = ask(Snapshot.read, path) if not str(path).endswith(".pyc") and note_load(path) else None
    return _stock_open_code(path) if text is None else io.BytesIO(text)


def _path_stats(loader: SourceFileLoader, path: str) -> Mapping[str, Any]:
    """After an OSError from here, importlib neither reads nor writes cached bytecode."""
    frozen = note_load(path)
    stats = _stock_path_stats(loader, path)
    if frozen and not ask(Snapshot.may_use_bytecode, path):
        raise OSError(f"the bytecode of {path} may not be that of its frozen text")
    return stats
