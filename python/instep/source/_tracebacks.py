"""Makes tracebacks, warnings and `inspect` show the frozen text."""

import contextlib
import linecache
import sys
import threading
from types import TracebackType
from typing import Any

from instep._core import Snapshot
from instep.source import _current
from instep.source._libraries import is_library
from instep.source._reader import lines_of

_stock_updatecache = linecache.updatecache
_stock_excepthook = sys.__excepthook__
_stock_thread_hook = threading.__excepthook__


def hook() -> None:
    linecache.updatecache = _updatecache
    if sys.version_info < (3, 13):  # these hooks open the live files themselves
        if sys.excepthook is _stock_excepthook:
            sys.excepthook = _excepthook
        if threading.excepthook is _stock_thread_hook:
            threading.excepthook = _thread_hook
        sys.__excepthook__ = _excepthook  # type: ignore[misc, unused-ignore]
        threading.__excepthook__ = _thread_hook  # type: ignore[misc, unused-ignore]


def reset() -> None:
    for file in [file for file in linecache.cache if file.startswith("/") and not is_library(file)]:
        del linecache.cache[file]


def _updatecache(filename: str, module_globals: dict[str, Any] | None = None) -> list[str]:
    text = _current.ask(Snapshot.read, filename)
    if text is None:
        return _stock_updatecache(filename, module_globals)
    lines = list(lines_of(text))
    linecache.cache[filename] = (len(text), None, lines, filename)  # with no date, it never goes stale
    return lines


def _runs_edited_file() -> bool:
    with contextlib.suppress(OSError):
        return _current.snapshot is not None and _current.snapshot.runs_edited_file()
    return False


def _excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if sys.stderr is None or not _runs_edited_file():
        _stock_excepthook(kind, error, trace)
        return
    import traceback

    traceback.print_exception(kind, error, trace)


def _thread_hook(failure: threading.ExceptHookArgs) -> None:
    if sys.stderr is None or failure.thread is None or not _runs_edited_file():
        _stock_thread_hook(failure)
    elif failure.exc_type is not SystemExit:
        import traceback

        lines = traceback.format_exception(failure.exc_type, failure.exc_value, failure.exc_traceback)
        print(
            f"Exception in thread {failure.thread.name}:\n",
            *lines,
            sep="",
            end="",
            file=sys.stderr,
            flush=True,
        )
