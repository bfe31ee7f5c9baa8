"""Tells an exception of the rank's own from the echo of another rank's fault."""

import ast
import linecache
import os
import re
import traceback
from collections.abc import Iterator

from instep._core import ECHO_PREFIX, Cause, Member
from instep.rank import _lines
from instep.rank._hints import hint_for

_LOST_PEER = re.compile(
    r"gloo/transport.*(Connection closed|Connection reset|Broken pipe|Read error|Timed out|timeout)"
    r"|remote process exited|ncclRemoteError",
    re.DOTALL,
)
_LOST_STORE = re.compile("Failed to recv|Connection reset|Broken pipe|Connection was likely closed")


def report(member: Member, error: BaseException) -> bool:
    cause, first = _first_cause(error)
    stack = _lines.encode(traceback.walk_tb(first.__traceback__))[::-1]
    # A traceback ends where the error was caught, as in mp.spawn, and the user's line may lie beyond.
    if first.__traceback__ and (caller := first.__traceback__.tb_frame.f_back):
        stack += _lines.encode(traceback.walk_stack(caller))
    if isinstance(first, SyntaxError) and first.filename and not stack:
        stack = [(os.fsencode(first.filename), b"", first.lineno or 0)]
    return member.report(
        cause,
        _encode(type(first).__name__),
        _encode(_message(first)),
        _encode("".join(traceback.format_exception(error))),
        _encode(hint_for(first)),
        stack,
    )


def is_timeout(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and re.search("(?i)timed out|timeout", _message(error)) is not None


def _is_echo(error: BaseException) -> bool:
    if any(str(note).startswith(ECHO_PREFIX) for note in getattr(error, "__notes__", ())):
        return True  # another rank raised it, in job.once or job.evaluate
    if not isinstance(error, RuntimeError):
        return False
    text = _message(error)
    if type(error).__name__ in ("DistStoreError", "DistNetworkError"):
        making_group = any(
            frame.f_code.co_name in ("init_process_group", "_new_process_group_helper")
            for frame, _ in traceback.walk_tb(error.__traceback__)
        )
        return making_group and (is_timeout(error) or _LOST_STORE.search(text) is not None)
    return ECHO_PREFIX in text or _LOST_PEER.search(text) is not None


def _first_cause(error: BaseException) -> tuple[Cause, BaseException]:
    echoes = [link for link in _chain(error) if _is_echo(link)]
    if not echoes:
        return Cause.OWN, error
    earlier = echoes[-1].__context__
    if isinstance(earlier, Exception) and not _was_handled(earlier, echoes[-1]):
        return Cause.OWN_BEFORE_ECHO, earlier
    return Cause.ECHO, echoes[-1]


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _was_handled(earlier: BaseException, echo: BaseException) -> bool:
    """Whether the failed call was made in an `except` block that would have gone on, not in a clean-up."""
    if earlier.__traceback__ is None:
        return True
    catcher = earlier.__traceback__.tb_frame
    lines = [line for frame, line in traceback.walk_tb(echo.__traceback__) if frame is catcher]
    source = "".join(linecache.getlines(catcher.f_code.co_filename))
    if not source:
        return True
    return any(
        isinstance(node, ast.ExceptHandler)
        and any(node.lineno <= line <= (node.end_lineno or 0) for line in lines)
        and not isinstance(node.body[-1], ast.Raise)
        for node in ast.walk(ast.parse(source))
    )


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
