"""The record of what ranks import, up to their first optimizer step. Ranks append a line for each import."""

import os
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType

from instep.rank import _imports
from instep.source._libraries import is_library
from instep.warm import differences, without_late_variables

# In a module's place.
STALE = "!stale"  # the record no longer fits, and a new one may
UNUSABLE = "!unusable"  # no warm parent can follow it

# These take longest, so they are recorded even when they are part of an import that cannot be done ahead.
_SLOW = ("torch", "torch._dynamo")
_MOST_BYTES = 16 * 2**20

# What the warm parent of this process has read already.
known: set[str] = set()


def start(path: str) -> None:
    pid, at_start = os.getpid(), without_late_variables(os.environ)

    def note(module: str) -> None:
        if os.getpid() != pid or module in known:
            return
        enclosing = _enclosing_imports(sys._getframe(1))
        if module in _SLOW or not any(enclosing):
            container = ["", *enclosing][-1]
            changes = differences(at_start, without_late_variables(os.environ))
            append(path, module, container, changes, [entry for entry in sys.path if type(entry) is str])

    def stop_at_first_step(torch: ModuleType) -> None:
        def stop(*_: object) -> None:
            if not torch.compiler.is_compiling():
                if note in _imports.observers:
                    _imports.observers.remove(note)
                # torch is iterating over its hooks, and tolerates only the loss of the last.
                if next(reversed(handle.hooks_dict_ref()), None) == handle.id:
                    handle.remove()

        handle = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(stop)

    _imports.observers.append(note)
    _imports.after_import("torch", stop_at_first_step)


def append(path: str, *fields: object) -> None:
    try:
        record = os.open(path, os.O_WRONLY | os.O_APPEND)
        try:
            if os.fstat(record).st_size < _MOST_BYTES:
                os.write(record, f"{fields!a}\n".encode())
        finally:
            os.close(record)
    except OSError:
        pass  # later ranks start cold


def has_mark(path: str, mark: str) -> bool:
    with open(path, "rb") as record:
        return f"({mark!a},)\n".encode() in record.read()


def _enclosing_imports(frame: FrameType | None) -> Iterator[str]:
    """The installed modules that are being imported, from the innermost."""
    while frame is not None:
        if frame.f_code.co_name == "<module>" and is_library(frame.f_code.co_filename):
            name = frame.f_globals.get("__name__", "__main__")
            yield from () if name == "__main__" else (name,)
        frame = frame.f_back
