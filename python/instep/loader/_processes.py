"""Starts a loader's workers, and ends them without keeping the program waiting."""

import contextlib
import multiprocessing
import os
import pickle
import time
from multiprocessing import reduction, util
from multiprocessing.process import BaseProcess
from typing import Any

from instep._core import Crew
from instep.loader import _worker
from instep.loader._worker import Brief

_LONGEST_WAIT = 0.1
# A dismissed worker ends itself sooner, unless it has been stopped.
_LONGEST_STAY = 3.0

# Workers that have been told to end, and when.
_leaving: dict[BaseProcess, float] = {}
os.register_at_fork(after_in_child=_leaving.clear)


class Processes:
    """They end when it is collected, or the program ends."""

    def __init__(self, crew: Crew, context: Any) -> None:
        self._crew = crew
        self._context = context or multiprocessing.get_context()
        self.by_number: dict[int, BaseProcess] = {}
        # Unlike `atexit`, this also runs where the rank is a child of multiprocessing.
        self.end = util.Finalize(self, _end, (crew, self.by_number), exitpriority=10)

    def start(self, brief: Brief) -> None:
        _sweep()
        with _Luggage(self._crew.hire(brief.number), brief) as luggage:
            name = f"instep-loader-{brief.number}"
            process = self._context.Process(target=_run, args=(luggage,), name=name, daemon=True)
            process.start()
        self.by_number[brief.number] = process
        self._crew.started(brief.number)

    def pid(self, number: int) -> int:
        return self.by_number[number].pid or 0

    def status(self, number: int) -> int | None:
        """None while it runs, and negative for a signal."""
        status = self.by_number[number].exitcode
        try:
            if status is None:
                os.kill(self.pid(number), 0)
        except ProcessLookupError:
            # The program has reaped it, or a fork server has and is about to say so.
            self.by_number[number].join(_LONGEST_WAIT)
            return self.by_number[number].exitcode or 0
        return status

    def kill(self, number: int) -> None:
        process = self.by_number.pop(number)
        process.kill()
        _see_off([process])


def _end(crew: Crew, by_number: dict[int, BaseProcess]) -> None:
    crew.dismiss()
    _see_off(list(by_number.values()))
    for number, process in by_number.items():
        if process in _leaving:
            crew.abandon(number)
    by_number.clear()
    crew.close()
    if util.is_exiting():
        _kill_leaving()


def _see_off(processes: list[BaseProcess]) -> None:
    now, first = time.monotonic(), not _leaving
    for process in processes:
        process.join(max(0, now + _LONGEST_WAIT - time.monotonic()))
        _leaving[process] = now
        # multiprocessing would wait for it at exit, and one that is stuck in the kernel may never end.
        multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]
    _sweep()
    if first and _leaving:
        util.Finalize(None, _kill_leaving, exitpriority=5)


def _sweep() -> None:
    for process, since in _leaving.copy().items():
        # The collector may run this again in the middle.
        with contextlib.suppress(ValueError):
            if process.exitcode is not None:
                _leaving.pop(process, None)
                process.close()
            elif time.monotonic() - since > _LONGEST_STAY:
                process.kill()
                if time.monotonic() - since > 2 * _LONGEST_STAY and not _exists(process):
                    _leaving.pop(process, None)


def _exists(process: BaseProcess) -> bool:
    return os.path.exists(f"/proc/{process.pid}")


def _kill_leaving() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    processes = list(_leaving)
    _leaving.clear()
    for process in processes:
        process.kill()
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))


class _Luggage(contextlib.ExitStack[None]):
    """A forked worker has it as it is. For others the brief travels in a file, not through multiprocessing's
    pipe, where the rank would wait for each worker's imports, and for ever if one died."""

    def __init__(self, descriptors: list[int], brief: Brief) -> None:
        super().__init__()
        self._descriptors, self._brief = descriptors, brief

    def __reduce__(self) -> Any:
        file = self.enter_context(open(os.memfd_create("instep-brief"), "wb"))  # noqa: SIM115
        reduction.dump(self._brief, file)
        file.flush()
        return _Shipped, ([reduction.DupFd(it) for it in (*self._descriptors, file.fileno())],)

    def open(self) -> Any:
        return self._descriptors, lambda: self._brief


class _Shipped:
    def __init__(self, handles: list[Any]) -> None:
        *self._descriptors, self._file = (handle.detach() for handle in handles)

    def open(self) -> Any:
        return self._descriptors, self._read_brief

    def _read_brief(self) -> Any:
        with open(self._file, "rb") as file:
            file.seek(0)
            return pickle.load(file)


def _run(luggage: _Luggage | _Shipped) -> None:
    descriptors, read_brief = luggage.open()
    _worker.work(descriptors, read_brief, forked=isinstance(luggage, _Luggage))
