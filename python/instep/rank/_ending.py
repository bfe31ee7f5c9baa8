"""Lets a process whose main function has returned leave behind what would hold it for ever.

The supervisor sends SIGURG to a main thread that then waits with no timeout. The handler names what it waits
for, and gives up the wait if the supervisor says so. Python's shutdown goes on, so the status is true.
"""

import contextlib
import functools
import gc
import io
import os
import signal
import stat
import sys
import threading
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from instep._core import Member
from instep.rank._imports import after_import

OWN_THREAD = "instep log"  # it holds nothing up

_returned_in = 0  # a pid, since a forked child has its own ending
_left_threads_in = 0


class _Abandoned(BaseException):
    """Ends a wait in the main thread."""


def install() -> None:
    stock = threading._shutdown  # type: ignore[attr-defined]

    @functools.wraps(stock)
    def wait_for_threads() -> None:
        note_return()
        if _left_threads_in != os.getpid():
            with contextlib.suppress(_Abandoned):
                stock()

    threading._shutdown = wait_for_threads  # type: ignore[attr-defined]
    after_import("multiprocessing.util", _cover_wait_for_children)


def _cover_wait_for_children(util: ModuleType) -> None:
    """A process of multiprocessing calls this first, as soon as its target has returned."""
    stock = util._exit_function

    @functools.wraps(stock)
    def wait_for_children(*args: Any, **kwargs: Any) -> None:
        note_return()
        with contextlib.suppress(_Abandoned):
            stock(*args, **kwargs)

    util._exit_function = wait_for_children  # type: ignore[attr-defined]


def note_return() -> None:
    global _returned_in
    member = Member.current()
    if member is not None and _returned_in != os.getpid():
        _returned_in = os.getpid()
        with contextlib.suppress(ValueError, RuntimeError):  # not the main thread, or no supervisor
            signal.signal(signal.SIGURG, _name_holders)
            member.note_return()


def _name_holders(_number: int, frame: FrameType | None) -> None:
    global _left_threads_in
    joining_threads = _is_in(frame, "threading", "_shutdown")
    joining_child = frame is not None and frame.f_globals.get("__name__") == "multiprocessing.popen_fork"
    # An exit handler may be waiting for any thread, such as a daemon that uploads.
    everyone = not (joining_threads or joining_child)
    threads = [
        thread
        for thread in threading.enumerate()
        if thread is not threading.current_thread()
        and thread.name != OWN_THREAD
        and (everyone or not thread.daemon)
    ]
    process = sys.modules.get("multiprocessing.process")
    alive = process.active_children() if process else []
    children = [child for child in alive if not (joining_threads and child.daemon)]
    if everyone and frame is not None and frame.f_globals.get("__name__") == "subprocess":
        return
    names = [f"thread {thread.name!r}" for thread in threads] + [
        f"process {child.name!r}" for child in children
    ]
    member = Member.current()
    ids = [thread.native_id or 0 for thread in threads], [child.pid for child in children]
    if member is None or not member.may_leave(*ids, [name.encode(errors="replace") for name in names]):
        return
    flush_files()
    for child in children:
        child.kill()
    _left_threads_in = os.getpid()
    if not joining_child:
        sys.unraisablehook = functools.partial(_unless_abandoned, sys.unraisablehook)
        raise _Abandoned


def _is_in(frame: FrameType | None, module: str, function: str) -> bool:
    while frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) != (module, function):
        frame = frame.f_back
    return frame is not None


def _unless_abandoned(previous: Callable[[Any], object], unraisable: Any) -> None:
    if unraisable.exc_type is not _Abandoned:
        previous(unraisable)


def flush_files() -> None:
    """Python flushes a file when it frees it, and it never frees what a blocked thread refers to."""
    streams = [
        item
        for item in gc.get_objects()
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    ]
    for stream in (*streams, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            # A pipe's reader may have gone to sleep.
            if stream.fileno() in (1, 2) or stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
                stream.flush()
