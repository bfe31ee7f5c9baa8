"""Connects this process to its supervisor, and tells it how the program ends."""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import FrameType, ModuleType, TracebackType
from typing import Any, NoReturn

from instep._core import Member
from instep.rank import _lines
from instep.rank._boot import SUPERVISOR_VARIABLE, TORCH_VARIABLE
from instep.rank._imports import after_import

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__))

# Each is told whether an exception ends the process. Its groups are still open.
before_exit: list[Callable[[bool], None]] = []
os.register_at_fork(after_in_child=before_exit.clear)

_hooked = False
_reported_by = 0  # a pid, since a forked child has its own ending


def connect() -> Member | None:
    """None if the supervisor cannot be reached, as from another network namespace."""
    if SUPERVISOR_VARIABLE not in os.environ:
        return None
    libraries = [os.path.dirname(os.__file__), _OWN_FOLDER]
    libraries.append(os.environ.get(TORCH_VARIABLE) or libraries[0])
    others = [*(folder + os.sep for folder in libraries), *_lines.files_of_others()]
    try:
        member = Member.connect(os.environ[SUPERVISOR_VARIABLE], list(map(os.fsencode, others)))
    except RuntimeError:
        return None
    hook()
    return member


def hook() -> None:
    global _hooked
    if not _hooked:
        _hooked = True
        sys.excepthook = functools.partial(_on_exception, sys.excepthook)
        # Registered early, so it runs after the program's own handlers, which may still communicate.
        atexit.register(_on_exit)
        after_import("threading", _watch_ending)


def _watch_ending(_threading: ModuleType) -> None:
    from instep.rank import _ending

    _ending.install()


def without_launcher(traceback: TracebackType | None) -> TracebackType | None:
    """From the first frame that is not instep's, as if Python had run the program itself."""
    rest = traceback
    while rest is not None and _is_launcher(rest.tb_frame):
        rest = rest.tb_next
    return rest or traceback


def _is_launcher(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OWN_FOLDER + os.sep)


def report(error: BaseException) -> bool:
    """Returns whether a verdict will stand for the traceback."""
    global _reported_by
    member = Member.current()
    if member is None or _reported_by == os.getpid():
        return False
    _reported_by = os.getpid()
    # Nothing that goes wrong here may hide the program's own error.
    with contextlib.suppress(Exception):
        from instep.rank import _errors

        return _errors.report(member, error)
    return False


def watch_exits() -> None:
    """Covers the endings that `sys.excepthook` does not see."""
    import threading
    from multiprocessing.process import BaseProcess

    # These run before Python waits for the program's threads, which may be for ever.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(_report_unhandled)  # type: ignore[attr-defined]
    bootstrap = BaseProcess._bootstrap  # type: ignore[attr-defined]
    stock_start, stock_exit = BaseProcess.start, sys.exit

    # Under Lightning's ddp_spawn, the line that starts a rank is often the only one of the user's.
    @functools.wraps(stock_start)
    def note_line_and_start(process: BaseProcess) -> None:
        vars(process)["_instep_line"] = _lines.here()
        stock_start(process)

    @functools.wraps(bootstrap)
    def bootstrap_and_report(process: BaseProcess, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(_run_and_report, process.run)
        vars(process)["run"] = functools.partial(_lines.call_from, vars(process).get("_instep_line"), run)
        try:
            return bootstrap(process, *args, **kwargs)
        finally:
            _on_exit()  # a forked child skips atexit

    @functools.wraps(stock_exit)
    def exit_and_note(status: Any = None, /) -> NoReturn:
        if member := Member.current():
            member.note_exit_call()
        stock_exit(status)

    BaseProcess._bootstrap = bootstrap_and_report  # type: ignore[attr-defined]
    BaseProcess.start = note_line_and_start  # type: ignore[assignment, method-assign]
    sys.exit = exit_and_note


def has_failed() -> bool:
    """Whether an exception ends this process."""
    return _reported_by == os.getpid()


def unwinding() -> bool:
    error = sys.exception()
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def _run_and_report(run: Callable[[], None]) -> None:
    try:
        run()
    except SystemExit as exiting:
        # mp.spawn hands the exception to the parent, and exits.
        if exiting.code and exiting.__context__ is not None:
            report(exiting.__context__)
        raise
    except BaseException as error:
        report(error)
        raise


def _on_exception(
    previous: Callable[[type[BaseException], BaseException, TracebackType | None], Any],
    kind: type[BaseException],
    error: BaseException,
    traceback: TracebackType | None,
) -> None:
    if not (_is_fatal(error) and report(error)):
        previous(kind, error, traceback)


def _is_fatal(error: BaseException) -> bool:
    """Prompts, test runners and GUI loops also show exceptions this way, and then go on."""
    caller = error.__traceback__.tb_frame.f_back if error.__traceback__ else None
    while caller is not None and _is_launcher(caller):
        caller = caller.f_back
    return caller is None and error is getattr(sys, "last_value", None) and not hasattr(sys, "ps1")


def _report_unhandled() -> None:
    """For programs that replace `sys.excepthook`."""
    error = getattr(sys, "last_value", None)
    if error is not None and _is_fatal(error):
        report(error)


def _on_exit() -> None:
    if member := Member.current():
        _report_unhandled()
        with contextlib.ExitStack() as ending:  # each runs, even if a signal has broken off the one before
            for action in (member.exit, *before_exit):
                ending.callback(action, has_failed())
            before_exit.clear()
