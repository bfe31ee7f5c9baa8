"""Passes events to the logger "instep"."""

import logging
import sys
from typing import Any

from instep.launch._messages import plain

_NAME = "instep"
_TROUBLES = ("warning", "notice", "restarting", "skip", "steps_lost", "dropped_messages")
_LOADER_TROUBLES = ("sample_skipped", "worker_replaced", "data_wait")
_LEVELS = {"verdict": logging.ERROR} | dict.fromkeys(_TROUBLES + _LOADER_TROUBLES, logging.WARNING)


def log(event: str, text: str, details: dict[str, Any]) -> None:
    """`text` is printed anyway, so the root logger's handlers for the terminal do not get it."""
    level, handlers = _LEVELS.get(event, logging.INFO), _handlers(printed=bool(text))
    if not handlers or not (logger := logging.getLogger(_NAME)).isEnabledFor(level):
        return
    text = text or " ".join([event, *(f"{name}={value}" for name, value in details.items())])
    extra = {"event": event, "details": details}
    record = logger.makeRecord(
        _NAME, level, __file__, 0, plain(text).removeprefix("warning: "), (), None, extra=extra
    )
    for handler in handlers if logger.filter(record) else ():
        if level >= handler.level:
            try:
                handler.handle(record)
            except Exception:  # a handler's fault is no fault of the job
                handler.handleError(record)


def has_listener() -> bool:
    return bool(_handlers(printed=True))


def _handlers(*, printed: bool) -> list[logging.Handler]:
    # It does not make the logger, which a later `dictConfig` would then disable.
    logger = logging.root.manager.loggerDict.get(_NAME)
    inherited = logging.root.handlers if getattr(logger, "propagate", True) else []
    return [*getattr(logger, "handlers", ()), *(it for it in inherited if not (printed and _prints(it)))]


def _prints(handler: logging.Handler) -> bool:
    rich_console = getattr(handler, "console", None)
    stream = getattr(handler, "stream", None) or getattr(rich_console, "file", None)
    return stream is not None and stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
