"""Reads lines of the frozen source."""

import contextlib
import functools
import io
import linecache
import tokenize
from collections.abc import Mapping

from instep._core import read_frozen
from instep.source import VARIABLE
from instep.source._libraries import is_library


def source_line(variables: Mapping[str, str], file: str, line: int) -> str:
    """The line, stripped, as a process with these variables runs it. Empty if there is none."""
    lines = None
    launched, _, folder = variables.get(VARIABLE, "").partition(":")
    if folder and not is_library(file):
        with contextlib.suppress(OSError):
            if (text := read_frozen(folder, int(launched), file)) is not None:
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
