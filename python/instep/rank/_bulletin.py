"""Passes the supervisor's verdicts, restarts and warnings to this rank's log.

A thread reads them, since the main one may hang. It starts only once the program has a handler for them.
"""

import atexit
import contextlib
import json
import os
import threading
import time

from instep.rank import _ending, _link, _updates
from instep.rank._boot import BULLETIN_VARIABLE
from instep.report import _logging

_INTERVAL = 0.05
_PATIENCE = 1  # seconds for an event that is about to be posted
_CAUSES_OF_A_START = ("restarting", "generation")


class _Reader:
    def __init__(self) -> None:
        self._began = time.time()
        self._offset = 0
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._seen: set[str] = set()

    def start_if_heard(self) -> None:
        if self._thread is None and _logging.has_listener():
            self._thread = threading.Thread(target=self._follow, name=_ending.OWN_THREAD, daemon=True)
            self._thread.start()

    def catch_up(self, awaited: str | None) -> None:
        deadline = time.monotonic() + _PATIENCE
        # A handler that is stuck must not hold the program.
        while _logging.has_listener() and self._lock.acquire(timeout=_PATIENCE):
            try:
                self._read()
            finally:
                self._lock.release()
            if awaited is None or awaited in self._seen or time.monotonic() > deadline:
                return
            time.sleep(_INTERVAL / 10)

    def forget(self, event: str) -> None:
        self._seen.discard(event)

    def _follow(self) -> None:
        while True:
            self.catch_up(None)
            time.sleep(_INTERVAL)

    def _read(self) -> None:
        for line in self._new_lines():
            with contextlib.suppress(Exception):  # a handler's fault is no fault of the job
                at, event, text, details = json.loads(line)
                # Under `watch`, what is older is about other ranks.
                if at >= self._began or event in _CAUSES_OF_A_START:
                    self._seen.add(event)
                    _logging.log(event, text, details)

    def _new_lines(self) -> list[bytes]:
        try:
            size = os.stat(path := os.environ[BULLETIN_VARIABLE]).st_size
            if size == self._offset:
                return []
            with open(path, "rb") as file:
                file.seek(self._offset if size > self._offset else 0)
                *lines, rest = file.read().split(b"\n")
                self._offset = file.tell() - len(rest)
                return lines
        except (OSError, KeyError):
            return []


_readers: dict[int, _Reader] = {}  # by pid, since a forked child has no thread


def listen() -> None:
    """A script may set up its log after it has made its group, so this looks again at its next update."""
    if BULLETIN_VARIABLE not in os.environ:
        return
    if os.getpid() not in _readers:
        _readers[os.getpid()] = _Reader()
        atexit.register(_at_exit)  # ahead of `logging`, which closes the handlers
        _link.before_exit.append(_at_exit)  # for a process of multiprocessing
    _readers[os.getpid()].start_if_heard()
    _updates.add(_look_again)


def await_event(event: str) -> None:
    """Returns once the log has the event, which this rank has just caused."""
    if reader := _readers.get(os.getpid()):
        reader.catch_up(event)
        reader.forget(event)


def _look_again(_optimizer: object) -> None:
    _updates.remove(_look_again)
    if reader := _readers.get(os.getpid()):
        reader.start_if_heard()


def _at_exit(*_: object) -> None:
    if reader := _readers.get(os.getpid()):
        reader.catch_up("verdict" if _link.has_failed() else None)
