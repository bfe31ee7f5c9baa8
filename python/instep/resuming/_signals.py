"""Lets a Job that is told to end finish its step and save."""

import os
import signal
import threading
from types import FrameType
from typing import NoReturn

from instep.resuming import _donor

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)

received = 0


def install() -> None:
    """The program's own handlers stay."""
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) == _usual_handler(number):
                signal.signal(number, _handle)


def exit_by(number: int) -> NoReturn:
    _donor.note_signal()
    raise SystemExit(128 + number)


def _usual_handler(number: int) -> "signal._HANDLER":
    return signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL


def _handle(number: int, frame: FrameType | None) -> None:
    global received
    custodies = _donor.unsealed()
    if any(it.awaits_point for it in custodies) and not (received == number == signal.SIGINT):
        received = received or number
        # Loader workers have had the signal too, and torch would raise for them in the middle of the step.
        if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch."):
            signal.signal(signal.SIGCHLD, lambda *_: None)
        _donor.note_signal()
    elif number == signal.SIGINT:
        raise KeyboardInterrupt
    elif custodies or _donor.is_saving_shards():
        exit_by(number)
    else:
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)


def _forget() -> None:
    global received
    received = 0
    for number in _SIGNALS:
        if signal.getsignal(number) is _handle:
            signal.signal(number, _usual_handler(number))


os.register_at_fork(after_in_child=_forget)
