"""Keeps signal handlers from breaking off the hand-over of a process that is ending anyway.

A launcher sends SIGTERM to the survivors of a failure, and torch raises for loader workers that have had it.
"""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_SIGNALS = signal.valid_signals()


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Handlers still run, but what they raise is dropped. A second Ctrl-C gets through, for a stuck disk."""
    is_over = was_interrupted = False

    def handle(handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
        nonlocal was_interrupted
        try:
            handler(number, frame)
        except BaseException:
            if is_over or (was_interrupted and number == signal.SIGINT):
                raise
            was_interrupted |= number == signal.SIGINT

    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, functools.partial(handle, handler))
    try:
        yield
    finally:
        is_over = True  # to put the handlers back would undo `die_on_sigterm`
