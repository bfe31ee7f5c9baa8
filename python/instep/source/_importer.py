"""Puts a process on the frozen source that its variables name."""

import os

from instep.source import VARIABLE

_hooked = False


def install() -> None:
    """May be called again, as in a forked child whose variables are not its parent's."""
    global _hooked
    if not _hooked and not os.environ.get(VARIABLE):
        return
    from instep.source import _current, _finder, _loader, _main, _tracebacks

    _current.use(os.environ)
    _finder.reset()
    _tracebacks.reset()
    if not _hooked:
        _hooked = True
        _finder.hook()
        _loader.hook()
        _tracebacks.hook()
        _main.intercept_edited_script()
