"""Passes a rank's events to the logger "instep"."""

import logging
import sys

_LOGGER = logging.getLogger("instep")
_TROUBLES = {"warning", "skip", "steps_lost", "sample_skipped", "worker_replaced", "data_wait"}


def log(event: str, text: str, details: dict[str, object]) -> None:
    """`text` is printed anyway, so the root logger's handlers for the terminal do not get it."""
    level = logging.WARNING if event in _TROUBLES else logging.INFO
    if not _LOGGER.isEnabledFor(level):
        return
    message = text or " ".join([event, *(f"{name}={value}" for name, value in details.items())])
    extra = {"event": event, "details": details}
    record = _LOGGER.makeRecord(_LOGGER.name, level, __file__, 0, message, (), None, extra=extra)
    if not _LOGGER.filter(record):
        return
    inherited = logging.root.handlers if _LOGGER.propagate else []
    for handler in (*_LOGGER.handlers, *(it for it in inherited if not (text and _prints(it)))):
        if level >= handler.level:
            handler.handle(record)


def _prints(handler: logging.Handler) -> bool:
    terminal = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return isinstance(handler, logging.StreamHandler) and handler.stream in terminal
