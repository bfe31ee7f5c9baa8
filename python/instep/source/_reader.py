"""Reads lines of the frozen source."""

import contextlib
import functools
import io
import linecache
import tokenize
from collections.abc import Mapping

from instep._core import Snapshot
from instep.source import VARIABLE
from instep.source._current import open_snapshot


def source_line(variables: Mapping[str, str], file: str, line: int) -> str:
    """The line, stripped, as a process with these variables runs it. Empty if there is none."""
    lines = None
    if variable := variables.get(VARIABLE):
        with contextlib.suppress(OSError):
            if (text := _snapshot(variable).read(file)) is not None:
                lines = lines_of(text)
    if lines is None:
        linecache.checkcache(file)
        lines = linecache.getlines(file)
    return lines[line - 1].strip() if 1 <= line <= len(lines) else ""


@functools.lru_cache(maxsize=8)
def lines_of(text: bytes) -> list[str]:
    """Numbered as the compiler numbers them, for which a form feed ends no line."""
    text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(text).readline)
        decoded = text.decode(encoding, "replace")
    except (SyntaxError, LookupError, UnicodeError):
        decoded = text.decode("utf-8-sig", "replace")
    return [line + "\n" for line in decoded.removesuffix("\n").split("\n")] if decoded else []


@functools.lru_cache(maxsize=1)
def _snapshot(variable: str) -> Snapshot:
    return open_snapshot(variable)
